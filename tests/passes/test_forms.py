"""Every form of a convolution against the trio's NumPy evaluation."""

import numpy as np
import pytest

import gradir as gr
from gradir import nn
from gradir.ir import evaluate
from gradir.ops.convolution import Conv, Convolution
from gradir.ops.window import Window
from gradir.passes import choose_forms, simplify
from gradir.passes.forms import apply_forms
from gradir.passes.forms.algorithms import algorithm
from gradir.passes.forms.forms import Tiled, Unrolled
from gradir.passes.forms.grouping import group_by_convolution
from tests.support.checks import assert_all_close, assert_close, run_exported, with_gradients


@pytest.mark.parametrize("tile", [1, 2, 3, 4, 8, 16])
def test_algorithms_compute_the_correlation(tile):
    rng = np.random.default_rng(0)
    for kernel, stride in np.ndindex(8, 3):
        kernel, stride = kernel + 1, stride + 1
        reads, filters, writes = algorithm(tile, kernel, stride)
        x, w = rng.normal(size=reads.shape[1]), rng.normal(size=kernel)
        assert_close(writes @ ((filters @ w) * (reads @ x)), np.correlate(x, w)[::stride], 1e-12)


CASES = {
    "same": ((7, 10), (3, 3), (1, 1), ((1, 1), (1, 1))),
    "valid": ((9, 6), (3, 2), (1, 1), ((0, 0), (0, 0))),
    "smaller than a tile": ((1, 2), (3, 3), (1, 1), ((1, 1), (1, 1))),
    "strided": ((10, 9), (3, 3), (2, 2), ((0, 1), (1, 1))),
    "stride beyond the kernel": ((11, 8), (2, 1), (3, 2), ((0, 0), (0, 0))),
    "large kernel": ((12, 9), (7, 5), (1, 1), ((3, 3), (2, 2))),
    "large strided kernel": ((13, 12), (7, 7), (2, 2), ((3, 3), (2, 3))),
    "cropped and overpadded": ((9, 8), (3, 4), (1, 1), ((-1, 4), (5, -2))),
    "long axis": ((131, 5), (3, 3), (1, 1), ((1, 1), (1, 1))),
    "one row of taps": ((5, 9), (1, 3), (1, 1), ((0, 0), (1, 1))),
    "pointwise": ((5, 4), (1, 1), (1, 1), ((0, 0), (0, 0))),
    "strided pointwise": ((7, 6), (1, 1), (2, 2), ((0, 0), (0, 0))),
    "1-d": ((13,), (3,), (1,), ((1, 1),)),
    "3-d": ((4, 6, 5), (3, 2, 3), (1, 2, 1), ((1, 1), (0, 1), (1, 0))),
}


def window_of(case):
    _, kernel, strides, pads = CASES[case]
    return Window(kernel, strides, (1,) * len(kernel), pads)


def convolution(case, is_dynamic):
    size, kernel, *_ = CASES[case]
    rng = np.random.default_rng(0)
    shapes = {"x": (2, 3, *size), "w": (5, 3, *kernel)}
    feeds = {name: rng.normal(size=shape).astype("float32") for name, shape in shapes.items()}
    x = gr.input("x", ("n", 3, *"abc"[: len(size)]) if is_dynamic else shapes["x"])
    w = gr.input("w", shapes["w"])
    y = Conv(window_of(case), 1)(x, w)
    return simplify(with_gradients(y, [x, w], rng)), feeds


def in_form(graph, form):
    nodes = [node for node in graph.nodes if isinstance(node.op, Convolution)]
    return apply_forms(graph, dict.fromkeys(nodes, (form, "label")))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("form", "is_dynamic"),
    [
        (Tiled(2), False),
        (Tiled(4), False),
        (Tiled(8), False),
        (Unrolled(), False),
        (Tiled(4), True),
        (Unrolled(), True),
    ],
    ids=str,
)
def test_forms_keep_values_and_gradients(form, is_dynamic, case):
    graph, feeds = convolution(case, is_dynamic)
    rewritten = in_form(graph, form)
    assert not any(isinstance(node.op, Conv) for node in rewritten.nodes)
    found, expected = run_exported(rewritten, feeds), evaluate(graph, feeds)
    del found["objective"], expected["objective"]
    assert_all_close(found, expected, 1e-5)


def test_a_form_chosen_for_dynamic_sizes_can_be_specialised():
    graph, feeds = convolution("same", is_dynamic=True)
    found = gr.compile(in_form(graph, Tiled(4)), device="cpu").run(feeds)
    assert_close(found["dx"], evaluate(graph, feeds)["dx"])


def test_the_trio_shares_its_transforms():
    kinds = [node.op.kind for node in in_form(convolution("same", True)[0], Tiled(4)).nodes]
    assert [kinds.count(kind) for kind in ("TransformWindows", "TransformTiles")] == [2, 1]


def two_layers(channels, size, dtype="float32"):
    x = gr.input("x", (16, size, size, channels), dtype)
    w = gr.parameter("w", np.zeros((3, 3, channels, channels)), dtype)
    y = nn.conv2d(nn.relu(nn.conv2d(x, w, 1, "SAME")), w, 1, "SAME")
    return simplify(gr.training_step(gr.Graph({"loss": gr.sum(y * y)}), gr.optim.SGD(0.1)))


def test_wide_layers_get_winograd_with_a_transposition_only_at_the_input():
    optimized = gr.optimize(two_layers(64, 16), device="cpu")
    kinds = [node.op.kind for node in optimized.nodes]
    assert not any(isinstance(node.op, Convolution) for node in optimized.nodes)
    assert kinds.count("Transpose") == 1
    assert any(node.origin.region.startswith("Winograd F(4x4, 3x3)") for node in optimized.nodes)
    assert str(gr.optimize(optimized, device="cpu")) == str(optimized)


def test_float16_cuda_and_the_option_keep_the_direct_form():
    for graph in (
        choose_forms(two_layers(64, 16, "float16")),
        gr.optimize(two_layers(64, 16), device="cuda"),
        gr.optimize(two_layers(64, 16), device="cpu", forms="direct"),
    ):
        assert sum(isinstance(node.op, Convolution) for node in graph.nodes) == 5


def test_gradients_are_grouped_with_their_convolution_though_operands_are_shared():
    x, a, b = gr.input("x", (1, 6, 6, 2)), gr.input("a", (3, 3, 2, 2)), gr.input("b", (3, 3, 2, 2))
    left, right = (nn.conv2d(x, w, 1, "SAME") for w in (a, b))
    y = gr.sin(nn.conv2d(gr.sin(left), a, 1, "SAME")) * right
    graph = simplify(with_gradients(y, [x, a, b], np.random.default_rng(0)))
    groups = group_by_convolution(graph)
    assert [(len(group), len({n.origin.site for n in group})) for group in groups] == [(3, 1)] * 3


@pytest.mark.parametrize("rate", [1, 2])
def test_windows_may_be_longer_than_the_assumed_sizes(rate):
    rng = np.random.default_rng(0)
    y = gr.input("x", ("batch", 1, "samples"))
    for shape, stride, dilation in [((4, 1, 200), 10, 1), ((4, 4, 3), 1, rate)]:
        w = gr.parameter(f"w{stride}", rng.normal(size=shape), "float32")
        y = Conv(Window(shape[2:], (stride,), (dilation,), ((0, 0),)), 1)(y, w)
    graph, feeds = gr.Graph({"y": y}), {"x": rng.normal(size=(2, 1, 300)).astype("float32")}
    assert_all_close(evaluate(gr.optimize(graph), feeds), evaluate(graph, feeds), 1e-4)
