"""Quantised weights are never all floats at once."""

import numpy as np
import pytest
from onnx import ModelProto, numpy_helper

import gradir as gr
from gradir.onnx import export
from gradir.ops.quantization import Dequantize, Unpack, dequantize
from gradir.passes.footprint import peak_memory
from gradir.runtime.loading import optimized_by_onnxruntime
from tests.support.checks import assert_all_close
from tests.support.single_nodes import n_bits, normal, translated

WIDTH, LAYERS, ROWS = 128, 12, 8
ONE_MATRIX = WIDTH * WIDTH * 4


def network(bits, layers=LAYERS, floats=False):
    """A loss behind products with quantised weights, or with the floats that they stand for."""
    rng, shift = np.random.default_rng(0), gr.parameter("shift", np.zeros(WIDTH))
    h = gr.input("x", (ROWS, WIDTH)) + shift
    for layer in range(layers):
        codes = rng.integers(0, 1 << bits, (WIDTH, WIDTH // 32, 32), "uint8")
        scale = (rng.uniform(0.2, 0.5, (WIDTH, WIDTH // 32, 1)) / (1 << bits)).astype("f")
        zero = np.uint8(1 << bits - 1)
        stored = gr.state(
            f"codes{layer}",
            codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4,
            "uint8",
        )
        wide = stored if bits == 8 else Unpack(4)(stored)
        w = dequantize(wide, gr.state(f"scale{layer}", scale), gr.constant(zero, "uint8"))
        w = gr.constant((codes.astype("f") - zero) * scale) if floats else w
        h = gr.tanh(h @ w.reshape(WIDTH, WIDTH).T)
    loss = gr.sum(h * h)
    return gr.Graph({"loss": loss, "gradient": gr.gradients(loss, shift)})


@pytest.mark.parametrize("kernels", ["portable", "generated"])
@pytest.mark.parametrize("bits", [4, 8])
def test_values_and_gradients_are_those_of_the_float_weights(bits, kernels):
    feeds = {"x": np.random.default_rng(1).normal(size=(ROWS, WIDTH))}
    found = gr.compile(network(bits, 2), device="cpu", threads=1, kernels=kernels).run(feeds)
    assert_all_close(found, gr.ir.evaluate(network(bits, 2, floats=True), feeds))


@pytest.mark.parametrize("memory", ["store", "checkpoint", 7 * ONE_MATRIX])
@pytest.mark.parametrize(
    ("device", "kernels", "matrices"),
    [("cpu", "generated", 1), ("cpu", "portable", 7), ("cuda", "generated", 3)],
)
def test_the_backward_pass_keeps_no_floats(device, kernels, matrices, memory):
    loss = gr.Graph({"loss": network(4).outputs["loss"]})
    step = gr.training_step(loss, gr.optim.SGD(0.1), memory=memory)
    assert peak_memory(gr.plan(step, device=device, kernels=kernels).graph) < matrices * ONE_MATRIX


@pytest.mark.parametrize("bits", [4, 8])
def test_onnxruntime_folds_no_weight(bits):
    optimized = gr.optimize(graph := network(bits), device="cpu")
    model = ModelProto.FromString(
        optimized_by_onnxruntime(export(optimized).model.SerializeToString())
    )
    held = sum(numpy_helper.to_array(tensor).nbytes for tensor in model.graph.initializer)
    assert held < 1.05 * sum(array.nbytes for array in graph.state.values())
    assert sum(node.op_type == "Cast" for node in model.graph.node) >= 2 * LAYERS
    again = gr.optimize(optimized, device="cpu")
    assert [n.op for n in again.nodes if n.inputs] == [n.op for n in optimized.nodes if n.inputs]
    assert sum(isinstance(node.op, Dequantize) for node in again.nodes) == 2 * LAYERS


def test_a_plan_for_varying_lengths_inlines_the_weights_too():
    model, feeds = n_bits(40, "packed", width=24)
    graph = translated(model)
    y, x = graph.outputs["y0"], graph.inputs["x0"]
    both = gr.Graph({"y": y, "dx": gr.gradients(gr.sin(y), x)})
    session = gr.compile(both, device="cpu", threads=1, kernels="generated")
    for length in (9, 12, 17, 5, 30):
        feeds = {"x0": normal(3, length, 40)}
        assert_all_close(session.run(feeds), gr.ir.evaluate(both, feeds))
    plan = session.plan({"batch": 3, "length": 30})
    assert plan.launches == 4 and not plan.fallbacks, str(plan)
