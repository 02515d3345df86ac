"""Normalisations stay whole with their gradients, and the passes work on them so."""

import numpy as np
import pytest

import gradir as gr
from gradir import nn, optim
from gradir.ir import DTypeError, Role, ShapeError, evaluate
from gradir.ops.batch_norm import BatchNorm, BatchNormGradient
from gradir.ops.normalization import batch_norm, layer_norm, standardize
from gradir.passes import (
    choose_layouts,
    differentiate,
    mixed_precision,
    peak_memory,
    schedule,
    simplify,
)
from gradir.passes.expansion import expand_composites, expand_for_onnx
from gradir.passes.memory import plan_memory
from tests.support import deep_networks as nets
from tests.support.checks import assert_all_close, assert_close, run_exported, with_gradients

NORMS = {
    "BatchNorm": lambda x, gamma: batch_norm(x, [0], gamma, None, 1e-12)[0],
    "LayerNorm": lambda x, gamma: layer_norm(x, [1], gamma, None, 1e-12),
    "Standardize": lambda x, gamma: standardize(x, [1], 1e-12),
}


def nodes_of(graph, kind):
    return [node for node in graph.nodes if node.op.kind == kind]


def normalized(around=lambda norm, x: norm(x)):
    rng = np.random.default_rng(0)
    x, gamma = gr.input("x", (5, 4, 6, 3)), gr.input("gamma", (3,))
    y = around(lambda x: batch_norm(x, [0, 1, 2], gamma, gamma * 2, 0.1)[0].named("normal"), x)
    graph = with_gradients(y, [x, gamma], rng)
    graph = graph.replace(outputs={k: v for k, v in graph.outputs.items() if k != "objective"})
    return graph, {name: rng.normal(size=x.shape) for name, x in graph.inputs.items()}


def test_the_gradient_shares_the_centred_input_and_sums_twice():
    graph, feeds = normalized()
    expanded = expand_for_onnx(graph)
    assert_all_close(evaluate(expanded, feeds), evaluate(graph, feeds))
    assert [node.op.kind for node in expanded.consumers[expanded.inputs["x"]]] == ["Sum", "Sub"]
    roles = [node.origin.role for node in nodes_of(expanded, "Sum")]
    assert roles == [Role.FORWARD] * 2 + [Role.GRADIENT] * 2
    assert expanded.tensor("normal").origin == graph.tensor("normal").origin
    assert expand_for_onnx(expanded) is expanded


@pytest.mark.parametrize("selection", [BatchNormGradient, lambda node: len(node.inputs) == 5])
def test_only_the_selected_ops_are_expanded(selection):
    expanded = expand_composites(normalized()[0], selection)
    assert nodes_of(expanded, "BatchNorm") and not nodes_of(expanded, "BatchNormGradient")


def test_a_schedule_survives_the_expansion():
    def products(graph):
        return [node.origin for node in nodes_of(graph, "MatMul")]

    step = nets.step_of(nets.residual, 4)
    scheduled = schedule(step)
    assert products(expand_for_onnx(scheduled)) == products(scheduled) != products(step)


def test_bodies_are_expanded():
    graph, feeds = normalized(lambda norm, x: gr.cond(x.max() > 0, lambda: norm(x), lambda: x))
    expanded = expand_for_onnx(graph)
    assert "BatchNorm" in str(graph) and "BatchNorm" not in str(expanded)
    assert_all_close(evaluate(expanded, feeds), evaluate(graph, feeds))


def test_transpositions_cancel_across_the_norm_and_its_gradient():
    def around(norm, x):
        return gr.transpose(norm(gr.transpose(x, (2, 0, 1, 3))), (1, 2, 0, 3))

    graph, feeds = normalized(around)
    moved = choose_layouts(graph)
    assert nodes_of(moved, "BatchNormGradient") and not nodes_of(moved, "Transpose")
    assert_all_close(evaluate(moved, feeds), evaluate(graph, feeds))


def test_operands_that_do_not_fit_are_refused():
    x, row = gr.input("x", (4, 3), "float16"), gr.input("row", (1, 3))
    with pytest.raises(DTypeError, match="takes float32"):
        BatchNorm((0,), 0.1).apply(x, row.astype("float16"), row)
    with pytest.raises(ShapeError, match="does not fit the statistics"):
        BatchNorm((1,), 0.1).apply(x, row, row)


@pytest.mark.parametrize("memory", ["reversible", "checkpoint", "cheap"])
def test_a_whole_norm_is_recomputed_from_its_statistics(memory):
    stored = simplify(nets.step_of(nets.coupled, 4, "float64"))
    peak = peak_memory(plan_memory(stored, "1TiB"))
    planned = plan_memory(stored, int(peak * 0.9) if memory == "cheap" else memory)
    again = {node.op.kind for node in planned.nodes if node.origin.role is Role.RECOMPUTE}
    assert nodes_of(planned, "BatchNormGradient") and peak_memory(planned) <= 0.9 * peak
    assert "Sqrt" in again and not again & {"BatchNorm", "Sum"}
    assert ("MatMul" in again) == (memory != "cheap")
    found, expected = (nets.evaluate_step(g, nets.batch("float64")) for g in (planned, stored))
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=0, atol=1e-10, err_msg=name)


@pytest.mark.parametrize("kind", NORMS)
def test_halves_are_normalised_in_float32(kind):
    """The squares of these values overflow float16."""
    rng = np.random.default_rng(0)
    feeds = {"x": np.float16(rng.normal(size=(16, 8)) * 1000), "gamma": np.float32(rng.random(8))}

    def graph_in(dtype):
        x, gamma = gr.input("x", (16, 8), "float16"), gr.input("gamma", (8,))
        y = NORMS[kind](x.astype(dtype), gamma)
        (dx,) = gr.gradients(y, [x], np.cos(np.arange(128.0)).reshape(16, 8) * 100)
        return gr.Graph({"y": y, "dx": dx}, inputs=[x, gamma])

    found = run_exported(graph_in("float16"), feeds)
    assert found["y"].dtype == np.float16
    assert_all_close(found, evaluate(graph_in("float64"), feeds), 2e-3)


def between_products(kind, size=1.0):
    rng = np.random.default_rng(0)
    x, gamma = gr.input("x", (16, 8)), gr.parameter("gamma", np.float32(rng.uniform(1, 2, 8)))
    y = NORMS[kind](x @ (rng.normal(size=(8, 8)) * size), gamma) @ rng.normal(size=(8, 8))
    return gr.Graph({"loss": gr.sum(gr.sin(y * 0.1))}), {"x": rng.normal(size=(16, 8))}


@pytest.mark.parametrize("kind", NORMS)
def test_mixed_precision_puts_no_casts_around_a_norm(kind):
    mixed = mixed_precision(between_products(kind)[0])
    (node,) = nodes_of(mixed, kind)
    neighbours = [node.inputs[0].node, *mixed.consumers[node.outputs[0]]]
    assert [other.op.kind for other in neighbours] == ["MatMul", "MatMul"]
    assert {x.dtype.name for x in [*node.inputs[1:], *node.outputs[1:]]} == {"float32"}


@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize(("size", "weight"), [(3e-4, 1e4), (2e3, 1e-6)])
def test_adaptive_scaling_allows_for_what_a_norm_divides_by(kind, size, weight):
    graph, feeds = between_products(kind, size)
    graph = gr.Graph({"loss": graph.outputs["loss"] * weight})
    found, expected = (
        evaluate(differentiate(graph, "loss", "x", precision=precision), feeds)["x_grad"]
        for precision in ("float16", "float32")
    )
    assert_close(found, expected, 4e-3)


def test_a_residual_stream_stays_float32():
    a, b = gr.split(nn.Dense("first", 4, 8)(gr.input("x", (6, 4))), 2, 1)
    for index in range(3):
        a, b = b, a + nn.Dense(f"dense_{index}", 4, 4)(gr.tanh(b))
        a = a + nn.Dense(f"mix_{index}", 4, 4)(nn.BatchNorm(f"norm_{index}", 4)(b, training=True))
    step = gr.training_step(gr.Graph({"loss": gr.sum(a * b)}), optim.SGD(0.1), precision="float16")
    assert {node.inputs[0].dtype.name for node in nodes_of(step, "BatchNorm")} == {"float32"}
