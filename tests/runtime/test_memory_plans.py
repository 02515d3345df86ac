"""Memory plans under onnxruntime, whose optimiser and default order would undo them."""

import json
from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import gradir as gr
from gradir import models, nn, optim
from gradir.ir import transform
from gradir.ops.fence import Fence
from gradir.passes import peak_memory
from tests.support import deep_networks as nets
from tests.support.checks import assert_all_close, run_exported
from tests.support.deep_networks import batch, step_of

ROWS = 4096


def traced_run(step, folder, order=ort.ExecutionOrder.DEFAULT):
    """The kernels that a saved step ran, and the most bytes that were live in their order."""
    gr.save(step, folder / "step.onnx", device="cpu")
    options = ort.SessionOptions()
    options.execution_order, options.log_severity_level = order, 3
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "trace")
    options.optimized_model_filepath = str(folder / "optimized.onnx")
    session = ort.InferenceSession(folder / "step.onnx", options, ["CPUExecutionProvider"])
    session.run(None, batch(rows=ROWS) | {name: step.state[name] for name in step.updates})
    with open(session.end_profiling()) as trace:
        events = [event for event in json.load(trace) if event["name"].endswith("_kernel_time")]

    nodes = {node.name: node for node in onnx.load(folder / "optimized.onnx").graph.node}
    readers = Counter(value for node in nodes.values() for value in node.input)
    live, peak = {}, 0
    for event in events:
        node = nodes[event["name"].removesuffix("_kernel_time")]
        live[node.output[0]] = int(event["args"]["output_size"])
        peak = max(peak, sum(live.values()))
        readers.subtract(node.input)
        live = {value: size for value, size in live.items() if readers[value]}
    return Counter(event["args"]["op_name"] for event in events), peak


def without_fences(step):
    return transform(step, lambda node, new: new[:1] if isinstance(node.op, Fence) else None)


@pytest.mark.parametrize("order", [ort.ExecutionOrder.DEFAULT, ort.ExecutionOrder.PRIORITY_BASED])
def test_reversible_branches_run_again_and_no_earlier_than_needed(order, tmp_path):
    shallow, deep = (step_of(nets.coupled, n, rows=ROWS, memory="reversible") for n in (2, 8))
    _, shallow_peak = traced_run(shallow, tmp_path, order)
    kernels, deep_peak = traced_run(deep, tmp_path, order)
    assert kernels["Sin"] == 2 * (2 * 8)
    assert deep_peak < 1.2 * shallow_peak


@pytest.mark.parametrize("order", [ort.ExecutionOrder.DEFAULT, ort.ExecutionOrder.PRIORITY_BASED])
def test_checkpointed_segments_run_again_and_no_earlier_than_needed(order, tmp_path):
    step = gr.optimize(step_of(nets.residual, 16, rows=ROWS, memory="checkpoint"), device="cpu")
    kernels, peak = traced_run(step, tmp_path, order)
    assert kernels["Sin"] == sum(node.op.kind == "Sin" for node in step.nodes) > 16 + 8
    assert peak < 1.5 * peak_memory(step)


def test_without_fences_onnxruntime_undoes_both_plans(tmp_path):
    """If this fails, the tests above prove nothing, and fences may have become needless."""
    step = gr.optimize(step_of(nets.residual, 8, rows=ROWS, memory="checkpoint"), device="cpu")
    assert traced_run(without_fences(step), tmp_path)[0]["Sin"] == 8
    step = gr.optimize(step_of(nets.coupled, 8, rows=ROWS, memory="reversible"), device="cpu")
    assert traced_run(without_fences(step), tmp_path)[1] > 2 * peak_memory(step)


@pytest.mark.parametrize(
    ("memory", "precision", "tolerance"),
    [("reversible", "float32", 1e-4), ("160kB", "float32", 1e-6), ("reversible", "float16", 2e-2)],
)
def test_training_follows_the_stored_run(memory, precision, tolerance):
    states = []
    for mode in ("store", memory):
        step = step_of(nets.coupled, 2, rows="n", memory=mode, precision=precision)
        session = gr.compile(step, device="cpu")
        for _ in range(2):
            session.run(batch())
        velocities = [value for name, value in session.state.items() if "velocity" in name]
        states.append(np.concatenate([value.ravel() for value in velocities]))
    assert np.linalg.norm(states[1] - states[0]) < tolerance * np.linalg.norm(states[0])


def test_a_saved_plan_serves_any_batch_size():
    stored = step_of(nets.coupled, 2, rows="n")
    planned = gr.optimize(step_of(nets.coupled, 2, rows="n", memory="reversible"), device="cpu")
    for rows in (5, 33):
        expected, actual = (run_exported(step, batch(rows=rows)) for step in (stored, planned))
        for name in expected:
            np.testing.assert_allclose(actual[name], expected[name], 1e-3, 1e-4, err_msg=name)


def test_a_fence_changes_no_bit():
    x, other = gr.input("x", (4,)), gr.input("other", (2,))
    feeds = {"x": np.array([-0.0, 0, np.inf, 1e-42], "f"), "other": np.array([np.nan, np.inf], "f")}
    y = run_exported(gr.Graph({"y": Fence()(x, other)}), feeds)["y"]
    assert y.tobytes() == feeds["x"].tobytes()


def test_a_loaded_step_keeps_its_fences(tmp_path):
    step = gr.optimize(step_of(nets.coupled, 3, memory="reversible"), device="cpu")
    gr.save(step, tmp_path / "step.onnx", device="cpu")
    loaded = gr.optimize(gr.load(tmp_path / "step.onnx"), device="cpu")
    before, after = (Counter(node.op.kind for node in graph.nodes) for graph in (step, loaded))
    assert (after["Fence"], after["Sin"]) == (before["Fence"], before["Sin"])
    assert peak_memory(loaded) < 1.2 * peak_memory(step)


def test_couplings_are_found_in_an_imported_model(tmp_path):
    gr.save(nets.loss_of(nets.coupled_by_differences, 4), tmp_path / "model.onnx")
    model = onnx.load(tmp_path / "model.onnx")
    for node in model.graph.node:
        del node.metadata_props[:]
    onnx.save(model, tmp_path / "model.onnx")
    graph = gr.load(tmp_path / "model.onnx")
    stored, inverted = (
        peak_memory(gr.optimize(gr.training_step(graph, optim.SGD(0.1), memory=memory)))
        for memory in ("store", "reversible")
    )
    assert inverted < stored / 2


@pytest.mark.parametrize("bottleneck", [False, True])
def test_a_revnet_gets_the_stored_gradients(bottleneck):
    """This has convolution forms, layouts, downsampling units, batch norm and dropout."""
    model = models.RevNet(
        units=[2, 2], widths=[8, 16], bottleneck=bottleneck, dropout_rate=0.2, dtype="float64"
    )
    feeds = {"x": np.random.default_rng(0).normal(size=(3, 8, 12, 3))}
    logits = model(gr.input("x", feeds["x"].shape, "float64"), training=True)
    graph = gr.Graph({"loss": nn.cross_entropy([1, 7, 4], logits)})
    stored, inverted = (
        gr.training_step(graph, optim.SGD(0.1, 0.9), memory=memory)
        for memory in ("store", "reversible")
    )
    planned = gr.optimize(inverted, device="cpu")
    assert_all_close(nets.evaluate_step(planned, feeds), nets.evaluate_step(stored, feeds), 1e-9)


@pytest.mark.parametrize("order", [ort.ExecutionOrder.DEFAULT, ort.ExecutionOrder.PRIORITY_BASED])
def test_a_budget_holds_for_the_layers_that_it_stores(order, tmp_path):
    """Each cosine needs only the forward pass, so all of them could be made at its end."""

    def sines(x, depth):
        for i in range(depth):
            x = gr.sin(nets.dense(f"layer{i}", x))
        return x

    step = gr.optimize(step_of(sines, 12, rows=ROWS, memory="1GiB"), device="cpu")
    assert sum(isinstance(node.op, Fence) for node in step.nodes) >= 12
    assert traced_run(step, tmp_path, order)[1] < 1.25 * peak_memory(step)
