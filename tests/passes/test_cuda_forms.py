"""The forms for CUDA: values on the CPU provider, kernels by table, choices by a stand-in timer."""

from dataclasses import replace

import numpy as np
import pytest

import gradir as gr
from gradir import nn
from gradir.ir import CUDA, evaluate
from gradir.onnx import export
from gradir.ops.convolution import Conv, Convolution
from gradir.passes import simplify
from gradir.passes.backends import CUDA_BACKEND
from gradir.passes.forms.forms import FilterProducts
from gradir.passes.pipeline import Options, optimize
from tests.passes.test_forms import CASES, in_form, window_of
from tests.support.checks import assert_all_close, run_exported
from tests.support.cuda_kernels import KERNELS, kernels_needed


def random_feeds(graph, sizes):
    rng = np.random.default_rng(0)
    types = {name: x.type.with_sizes(sizes) for name, x in graph.inputs.items()}
    return {name: rng.normal(size=type.shape).astype(type.dtype) for name, type in types.items()}


def kinds(graph):
    return [node.op.kind for node in graph.nodes]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("channels", "rate", "dtype", "is_dynamic"),
    [
        (2, 1, "float32", False),
        (40, 2, "float32", False),
        (3, 2, "float32", True),
        (2, 3, "float16", False),
        (40, 1, "float16", False),
    ],
)
def test_the_filter_gradient_by_products_has_the_same_value(
    case, channels, rate, dtype, is_dynamic
):
    window = window_of(case)
    size = tuple(n * rate for n in CASES[case][0])
    window = replace(
        window,
        dilations=(rate,) * len(size),
        pads=tuple((a * rate, b * rate) for a, b in window.pads),
    )
    sizes = dict(zip("nabc", (3, *size), strict=False))
    batch, *space = sizes if is_dynamic else sizes.values()
    x = gr.input("x", (batch, channels, *space), dtype)
    w = gr.parameter("w", np.zeros((channels + 1, channels, *window.kernel)), dtype)
    y = Conv(window, 1)(x, w)
    graph = simplify(gr.Graph({"dw": gr.gradients(y, w, gr.input("dy", y.shape, dtype))}))
    rewritten, feeds = in_form(graph, FilterProducts()), random_feeds(graph, sizes)
    assert "ConvFilterGradient" not in kinds(rewritten)
    tolerance = 1e-5 if dtype == "float32" else 2e-3
    assert_all_close(run_exported(rewritten, feeds), evaluate(graph, feeds), tolerance)
    assert kernels_needed(export(rewritten, CUDA).model) <= KERNELS


def gradients_of(layers, shape=(4, 12, 12, 8), dtype="float32"):
    y = x = gr.input("x", shape, dtype)
    filters = []
    for index, (kernel, stride, rate) in enumerate(layers):
        filters.append(gr.input(f"w{index}", (kernel, kernel, shape[-1], shape[-1]), dtype))
        y = gr.tanh(nn.conv2d(y, filters[-1] * 0.1, stride, "SAME", dilations=rate))
    found = gr.gradients(y, [x, *filters], gr.input("dy", y.shape, dtype))
    return gr.Graph({f"d{index}": gradient for index, gradient in enumerate(found)})


@pytest.mark.parametrize(("shape", "sums"), [(("n", 12, 12, 8), 2), (("n", 3, 3, 64), 0)])
def test_only_pointwise_filter_gradients_become_products_without_tuning(shape, sums):
    graph = gradients_of([(1, 1, 1), (3, 1, 1), (1, 2, 1)], shape)
    optimized, feeds = gr.optimize(graph, device="cuda"), random_feeds(graph, {"n": 2})
    counted = "Conv", "ConvInputGradient", "ConvFilterGradient", "MatMul", "Sum"
    assert [kinds(optimized).count(kind) for kind in counted] == [3, 3, 1, 2, sums]
    assert_all_close(run_exported(optimized, feeds), evaluate(graph, feeds))
    assert str(gr.optimize(optimized, device="cuda")) == str(optimized)
    assert "MatMul" not in kinds(gr.optimize(graph, device="cuda", forms="direct"))


def tuned(graph, seconds):
    """For a device on which each node takes the time that `seconds` gives it."""

    def timer(probe):
        return sum(seconds(node) for node in probe.nodes if node.inputs)

    return optimize(graph, Options(backend=CUDA_BACKEND, timer=timer))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("slow", ["ConvFilterGradient", "MatMul"])
def test_tuning_decides_on_products_for_strided_and_dilated_kernels(slow, dtype):
    graph = gradients_of([(3, 1, 1), (3, 2, 1), (3, 1, 2)], dtype=dtype)
    optimized = tuned(
        graph,
        lambda node: 100 if node.op.kind == slow else 1 - 0.99 * isinstance(node.op, Convolution),
    )
    assert slow not in kinds(optimized)
    assert kinds(optimized).count("Conv") == 3
    feeds, tolerance = random_feeds(graph, {}), 1e-5 if dtype == "float32" else 5e-3
    assert_all_close(run_exported(optimized, feeds), evaluate(graph, feeds), tolerance)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("depth", "conversion", "is_blocked"),
    [(1, 1, True), (1, 20, False), (4, 7, True), (1, 7, False)],
)
def test_tuning_weighs_plain_convolutions_and_their_conversions(
    depth, conversion, is_blocked, dtype
):
    def seconds(node):
        if isinstance(node.op, Convolution):
            return 20 if node.op.window.is_dilated else 10
        return {"SpaceToBatch": conversion, "MatMul": 1000}.get(node.op.kind, 0)

    graph = gradients_of([(3, 1, 2)] * depth, dtype=dtype)
    optimized = tuned(graph, seconds)
    windows = [node.op.window for node in optimized.nodes if isinstance(node.op, Convolution)]
    assert [window.is_dilated for window in windows] == [not is_blocked] * 3 * depth
    feeds, tolerance = random_feeds(graph, {}), 1e-5 if dtype == "float32" else 5e-3
    assert_all_close(run_exported(optimized, feeds), evaluate(graph, feeds), tolerance)
