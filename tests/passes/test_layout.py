"""Transpositions cancel across the ops that do not care about the order of axes."""

import numpy as np
import pytest

import gradir as gr
from gradir import nn
from gradir.ir import evaluate
from gradir.ops.normalization import layer_norm
from gradir.passes import choose_layouts, simplify
from tests.support.checks import assert_all_close

INDIFFERENT = {
    "bias": lambda x: x + np.arange(4.0),
    "table of lower rank": lambda x: x * np.arange(20.0).reshape(5, 4),
    "statistics": lambda x: x - x.mean((0, 2), keepdims=True) * x.max(1, keepdims=True),
    "softmax": lambda x: nn.softmax(x, 1),
    "layer norm": lambda x: layer_norm(x, [3], None, None, 0.1),
    "slice and pad": lambda x: gr.pad(x[:, 1:, ::2], [(0, 0), (2, 0), (0, 1), (1, 1)]),
    "concatenate and flip": lambda x: gr.concatenate([x, gr.flip(x, 2)], 3),
    "selection": lambda x: gr.where(x > 0, x, gr.exp(x)),
}


def transposes(graph):
    return sum(node.op.kind == "Transpose" for node in graph.nodes)


def checked_layouts(graph):
    graph = simplify(graph)
    rng = np.random.default_rng(0)
    feeds = {name: rng.normal(size=x.shape) for name, x in graph.inputs.items()}
    moved = choose_layouts(graph)
    assert_all_close(evaluate(moved, feeds), evaluate(graph, feeds), 1e-12)
    assert choose_layouts(moved) is moved
    return moved


@pytest.mark.parametrize("name", INDIFFERENT)
def test_a_pair_of_transposes_cancels(name):
    x = gr.input("x", (2, 4, 3, 5), "float64")
    y = INDIFFERENT[name](x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    assert transposes(checked_layouts(gr.Graph({"y": y}))) == 0


def test_the_cheaper_side_is_transposed():
    a, b, c = (gr.input(name, (2, 3, 4), "float64") for name in "abc")
    assert transposes(checked_layouts(gr.Graph({"y": a.T * b.T + c.T}))) == 1
    alone = simplify(gr.Graph({"y": a * b + gr.input("d", (4, 3, 2), "float64").T}))
    assert choose_layouts(alone) is alone


def test_a_tensor_met_in_two_orders_keeps_its_transposition():
    x = gr.input("x", (3, 3, 2), "float64")
    z = gr.exp(x.transpose(0, 2, 1))
    assert transposes(checked_layouts(gr.Graph({"y": (z + z.T).transpose(0, 2, 1)}))) >= 1


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_model_mapped_over_batches_of_one_gets_the_plan_of_a_whole_batch(device):
    first, second = nn.Conv2d("first", 3, 4, 3, seed=0), nn.Conv2d("second", 8, 2, 3, seed=0)

    def model(x):
        y = nn.relu(first(x))
        y = gr.pad(gr.concatenate([y, gr.sin(y)], 3), [(0, 0), (1, 0), (0, 2), (0, 0)])
        return gr.tanh(second(y - y.max((1, 2), keepdims=True)))

    x = gr.input("x", (5, 6, 7, 3))
    whole, mapped = (gr.Graph({"y": f(x)}) for f in (model, gr.vmap(lambda x: model(x[None])[0])))
    ours, wanted = (gr.plan(g, device=device, kernels="generated") for g in (mapped, whole))
    assert (ours.launches, ours.bytes_moved) == (wanted.launches, wanted.bytes_moved)
    optimized = gr.optimize(mapped, device=device)
    assert str(gr.optimize(optimized, device=device)) == str(optimized)
    feeds = {"x": np.random.default_rng(0).normal(size=x.shape)}
    assert_all_close(evaluate(optimized, feeds), evaluate(whole, feeds))
