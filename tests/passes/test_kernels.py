"""The rewrites for onnxruntime's CPU kernels keep values, infinite slopes included."""

import numpy as np
import pytest

import gradir as gr
from gradir import nn
from gradir.ir import Trait, evaluate
from gradir.ops.elementwise import Elementwise
from gradir.ops.normalization import batch_norm
from gradir.passes import simplify
from gradir.passes.expansion import expand_for_onnx
from gradir.passes.kernels import choose_cpu_kernels
from tests.support.checks import assert_all_close, run_exported, with_gradients


def lowered(graph):
    result = choose_cpu_kernels(simplify(expand_for_onnx(graph)))
    assert str(choose_cpu_kernels(result)) == str(result)
    return result


def op_classes(graph):
    return {type(node.op).__name__ for node in graph.nodes}


@pytest.mark.parametrize("shape", [(7, 31, 20, 9), (4099, 8), (64, 64, 16)])
def test_normalising_channels_last_data_takes_the_fast_kernels(shape):
    rng = np.random.default_rng(0)
    x, gamma = gr.input("x", shape), gr.input("gamma", shape[-1:])
    y = batch_norm(nn.relu(x), range(len(shape) - 1), gamma, None, 1e-3)[0]
    graph = with_gradients(gamma - y / gamma[::-1], [x], rng)
    graph = graph.replace(outputs={name: graph.outputs[name] for name in ("y", "dx")})
    feeds = {"x": rng.normal(size=shape), "gamma": rng.uniform(1, 2, shape[-1])}
    feeds = {name: value.astype("float32") for name, value in feeds.items()}
    fast = lowered(graph)
    assert {"Step", "SumOfRows"} <= op_classes(fast)
    assert ("OverLongRows" in op_classes(fast)) == (shape[0] != 4099)  # a prime number of rows
    assert_all_close(run_exported(fast, feeds), evaluate(graph, feeds), 1e-4)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: gr.sqrt(nn.relu(x)), [0, 0, 0.25]),
        (lambda x: nn.relu(x) ** 0.5, [0, 0, 0.25]),
        (lambda x: gr.sqrt(gr.sum(nn.relu(x[:2]))) + x[2], [0, 0, 1]),
        (lambda x: gr.where(x > 0, gr.log(x), 0) + nn.relu(x), [0, 0, 1.25]),
        (lambda x: gr.where(nn.relu(x) > 0, gr.exp(-100 * x) + x, 0), [0, 0, 1]),
        (lambda x: gr.where(nn.relu(x) > 0, x / gr.constant([0.0, 0, 2]), 0), [0, 0, 0.5]),
    ],
)
def test_an_infinite_slope_that_is_not_selected_stays_out(function, expected):
    x = gr.input("x", (3,))
    (dx,) = gr.gradients(function(x), [x])
    found = run_exported(lowered(gr.Graph({"dx": dx})), {"x": np.float32([-1, 0, 4])})["dx"]
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("declared", [Trait.NONE, Trait.FINITE_AT_ZERO])
def test_an_op_may_have_a_pole_unless_it_declares_otherwise(declared):
    class Unknown(Elementwise):
        traits = Trait.ELEMENTWISE | declared

    x = gr.input("x", (3,))
    y = nn.relu(x)
    graph = gr.Graph({"dx": gr.gradients(y, x, Unknown()(y))})
    assert ("Step" in op_classes(lowered(graph))) == bool(declared)


def test_a_saved_relu_gradient_still_becomes_a_product(tmp_path):
    x, g = gr.input("x", (3,)), gr.input("g", (3,))
    gr.save(gr.Graph({"dx": gr.gradients(nn.relu(x), x, g)}), tmp_path / "m.onnx", device="cpu")
    assert "Step" in op_classes(lowered(gr.load(tmp_path / "m.onnx")))
