"""Masks and one-hot products stand in for indices on the CPU, with the same results."""

import numpy as np
import pytest

import gradir as gr
from gradir import nn
from gradir.ir import evaluate
from tests.support.checks import assert_all_close, run_exported, with_gradients


def optimized_kinds(graph, feeds):
    """Checks the values first."""
    fast = gr.optimize(graph, device="cpu")
    assert_all_close(run_exported(fast, feeds), evaluate(graph, feeds))
    return {node.op.kind for node in fast.nodes}


@pytest.mark.parametrize("data_format", [None, "NC..."])
@pytest.mark.parametrize(
    ("size", "kernel"), [((6, 4), 2), ((7, 8), (2, 3)), ((9,), 4), ((4, 2, 6), 2)], ids=str
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_pooling_and_unpooling_with_ties_need_no_indices(size, kernel, data_format, dynamic):
    rng = np.random.default_rng(0)
    shape = (8, 9, *size) if data_format else (8, *size, 9)
    x = gr.input("x", [f"n{a}" if dynamic and n != 9 else n for a, n in enumerate(shape)])
    y, argmax = nn.max_pool_with_argmax(x, kernel, kernel, "VALID", data_format)
    graph = with_gradients(
        nn.max_unpool(gr.sin(y), argmax, x.shape, data_format=data_format), [x], rng
    )
    graph = graph.replace(outputs={name: graph.outputs[name] for name in ("y", "dx")})
    kinds = optimized_kinds(graph, {"x": rng.integers(-2, 2, shape).astype("float32")})
    assert not kinds & {"ArgMaxPool", "MaxPool", "ScatterAdd", "TakeAlongAxis"}


def test_the_first_maximum_still_wins_when_the_optimised_graph_is_differentiated():
    x = gr.input("x", (8, 4, 6, 8))
    graph = gr.Graph({"y": nn.max_unpool(*nn.max_pool_with_argmax(x, 2, 2, "VALID"), x.shape)})
    fast = gr.optimize(graph, device="cpu")
    assert "MaxPool" not in {node.op.kind for node in fast.nodes}
    found, expected = (
        gr.Graph({"dx": gr.gradients(gr.sin(g.outputs["y"]), g.inputs["x"])}) for g in (fast, graph)
    )
    feeds = {"x": np.random.default_rng(0).integers(-2, 2, x.shape).astype("float32")}
    assert_all_close(run_exported(found, feeds), evaluate(expected, feeds))


@pytest.mark.parametrize("geometry", [(3, 2, "VALID"), (2, 2, "SAME")], ids=str)
def test_overlapping_and_padded_windows_keep_their_indices(geometry):
    x = gr.input("x", (8, 5, 7, 8))
    graph = gr.Graph({"dx": gr.gradients(nn.max_pool(x, *geometry), x)})
    feeds = {"x": np.random.default_rng(0).normal(size=x.shape).astype("float32")}
    assert "ArgMaxPool" in optimized_kinds(graph, feeds)


def test_an_infinite_slope_at_an_empty_cell_is_not_picked_up():
    x = gr.input("x", (8, 4, 2, 8))
    y = gr.sqrt(nn.max_unpool(*nn.max_pool_with_argmax(x, 2, 2, "VALID"), x.shape))
    graph = gr.Graph({"dx": gr.gradients(y, x)})
    feeds = {"x": np.random.default_rng(0).uniform(1, 2, x.shape).astype("float32")}
    assert np.isfinite(evaluate(graph, feeds)["dx"]).all()
    assert "TakeAlongAxis" in optimized_kinds(graph, feeds)


@pytest.mark.parametrize(("rows", "scatters"), [(5, False), (2000, True)])
def test_a_small_tables_gradient_is_a_product(rows, scatters):
    table, ids = gr.input("table", (rows, 16)), gr.input("ids", ("n", 3), "int64")
    graph = gr.Graph({"gradient": gr.gradients(gr.sin(gr.take(table, ids, 0)), table)})
    values = np.random.default_rng(0).normal(size=table.shape).astype("float32")
    feeds = {"table": values, "ids": np.array([[0, 4, 4], [-1, 2, 0]])}
    assert ("ScatterAdd" in optimized_kinds(graph, feeds)) == scatters
