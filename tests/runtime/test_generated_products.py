"""Generated products and convolutions, in every form and blocking, against NumPy in float64."""

import numpy as np
import pytest

import gradir as gr
from gradir import nn
from gradir.ir import evaluate
from gradir.ops.convolution import Conv
from gradir.ops.products import MatMul
from gradir.ops.window import Window
from gradir.passes.lowering import convolutions
from gradir.passes.lowering.blocking import Blocking
from gradir.passes.lowering.dense_forms import dense_forms
from gradir.runtime.cpu import products
from gradir.runtime.reference import in_float64
from tests.support.checks import assert_all_close
from tests.support.generated import any_vectors, compiled, exact_arrays, normal_feeds, side_by_side

__all__ = ["any_vectors", "exact_arrays"]

OTHER_FORMS = ("unrolled patches", "a product for each tap")


def with_fused_ends(multiply, a_shape, b_shape):
    """The product and both gradients, with ops before them, and ops and sums after."""
    a, b = gr.input("a", a_shape), gr.input("b", b_shape)
    y = multiply(a * 0.5 + 1, b)
    da, db = gr.gradients(y, [a, b], gr.input("g", y.shape) + 1)
    squares = gr.square(y).sum(range(y.ndim - 1))
    return gr.Graph({"y": y, "columns": squares, "total": gr.max(da), "da": da, "db": b - db})


def check(graphs, tolerance=2e-5, **options):
    graph = side_by_side(graphs)
    feeds = normal_feeds(graph)
    expected = evaluate(in_float64(graph), feeds)
    assert_all_close(compiled(graph, threads=2, **options).run(feeds), expected, tolerance)


def random_convolution(rng, depthwise=False):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    ndim = pick(1, 2, 2, 2, 2) if depthwise else pick(1, 2, 2, 2, 2, 3)
    groups = pick(3, 16, 21, 200) if depthwise else pick(1, 1, 1, 2, 3)
    kernel = tuple(pick(1, 2, 3, 3, 3, 5 if ndim < 3 else 2) for _ in range(ndim))
    strides, rates = zip(
        *(pick((1, 1), (1, 1), (2, 1), (3, 1), (1, 2), (1, 3), (2, 2)) for _ in kernel), strict=True
    )
    pads = tuple((pick(0, 1, 2, 4), pick(0, 1, 3)) for _ in kernel)
    size = [
        (k - 1) * d + pick(1, 4, 9 if ndim < 3 else 2) for k, d in zip(kernel, rates, strict=True)
    ]
    channels, filters = (
        (1, pick(1, 1, 2)) if depthwise else (pick(2, 3, 16, 19, 40), pick(1, 5, 16, 37))
    )
    op = Conv(Window(kernel, strides, rates, pads), groups)

    def convolve(x, w):
        y = op(gr.moveaxis(x, -1, 1), w.transpose(ndim + 1, ndim, *range(ndim)))
        return gr.moveaxis(y, 1, -1)

    shapes = (pick(1, 3), *size, channels * groups), (*kernel, channels, filters * groups)
    return with_fused_ends(convolve, *shapes)


def force_tile(monkeypatch, tile):
    """A name in place of a size picks that form, where it can be had."""

    def only(geometry, result, tiles):
        forms = list(dense_forms(geometry, result, () if isinstance(tile, str) else (tile,)))
        tiled = [form for form in forms if form.name not in OTHER_FORMS]
        return [form for form in forms if form.name == tile] or tiled[-1:]

    monkeypatch.setattr(convolutions, "dense_forms", only)


def force_random_blocking(monkeypatch, rng):
    def blocking(product):
        rows = min(rng.choice([16, 32] if product.left_is_transposed else [6, 13]), product.rows)
        depth, columns = min(16, product.depth), min(rng.choice([16, 32]), product.columns)
        parts = 2 if product.may_split_depth and product.depth > depth and rng.integers(2) else 1
        shared = rng.integers(2) and product.packs_left, rng.integers(2)
        return Blocking(0, int(rows), depth, int(columns), parts, *map(bool, shared))

    monkeypatch.setattr(products, "best_blocking", blocking)


@pytest.mark.parametrize("tile", ["unrolled patches", 1, 2, 3, 4, 8])
def test_random_convolutions_in_each_form(tile, monkeypatch):
    rng = np.random.default_rng(0 if isinstance(tile, str) else tile)
    force_tile(monkeypatch, tile)
    force_random_blocking(monkeypatch, rng)
    check({number: random_convolution(rng) for number in range(5)}, 5e-5)


def test_a_rate_near_the_size_of_the_image_skips_the_padding():
    def convolve(x, w):
        return nn.conv2d(x, w, 1, [(0, 0), (9, 8), (10, 10), (0, 0)], dilations=(9, 10))

    graph = with_fused_ends(convolve, (2, 12, 13, 200), (3, 3, 200, 72))
    report = gr.Report()
    check({"": graph}, report=report)
    assert "a product for each tap" in str(report)


def test_each_schedule_with_vectors_of_any_width(any_vectors, monkeypatch):
    rng = np.random.default_rng(10)
    force_tile(monkeypatch, 4)
    dense = with_fused_ends(lambda x, w: nn.conv2d(x, w, 1, "SAME"), (2, 7, 9, 19), (3, 3, 19, 70))
    rows = with_fused_ends(lambda a, b: nn.softmax(a @ b), (21, 18), (18, 35))
    check({"dense": dense, "rows": rows, "depthwise": random_convolution(rng, depthwise=True)})


@pytest.mark.parametrize("seed", range(2))
def test_random_depthwise_convolutions(seed):
    rng = np.random.default_rng(seed)
    check({number: random_convolution(rng, depthwise=True) for number in range(5)})


def test_a_depthwise_convolution_in_several_bands():
    def convolve(x, w):
        return nn.depthwise_conv2d(x, w, 2, "SAME")

    check({"": with_fused_ends(convolve, (9, 41, 50, 130), (3, 3, 130, 1))})


@pytest.mark.parametrize("flips", [(False, False), (True, False), (False, True), (True, True)])
def test_matrix_products(flips, monkeypatch):
    force_random_blocking(monkeypatch, np.random.default_rng(flips))

    def product(left, right, rows, depth, columns):
        a, b = (rows, depth)[:: -1 if flips[0] else 1], (depth, columns)[:: -1 if flips[1] else 1]
        return with_fused_ends(MatMul(*flips), (*left, *a), (*right, *b))

    cases = [((), (), 37, 50, 19), ((3,), (), 5, 1, 33), ((2, 1), (3,), 9, 17, 1)]
    check({number: product(*case) for number, case in enumerate(cases)})


def test_a_left_operand_that_only_looks_like_a_stored_matrix():
    x, w = gr.input("x", (3, 12, 20)), gr.input("w", (3, 20, 9))
    lefts = {
        "one row": gr.broadcast_to(x[:, :1], x.shape),
        "one column": gr.broadcast_to(x[..., :1], x.shape),
        "one element": gr.broadcast_to(x[:, :1, :1], x.shape),
        "joined batches": gr.concatenate([x[2:], x[:2]]),
        "padded batch": gr.pad(x[1:], [(0, 1), (0, 0), (0, 0)]),
        "reversed": x[::-1, ::-1],
        "gathered batches": gr.take(x, [2, 0, 2], 0),
    }
    check({name: gr.Graph({"y": left @ w}) for name, left in lefts.items()})


@pytest.mark.parametrize(
    ("tile", "size", "stride", "rate"), [(4, 3, 1, 1), (4, 3, 1, 2), (4, 3, 2, 1), (8, 5, 1, 1)]
)
def test_a_window_of_zeros_gives_exactly_zero(tile, size, stride, rate, monkeypatch):
    force_tile(monkeypatch, tile)
    force_random_blocking(monkeypatch, np.random.default_rng(0))
    x, w = gr.input("x", (2, 23, 26, 20)), gr.input("w", (size, size, 20, 18))
    y = nn.conv2d(x, w, stride, "SAME", dilations=rate)
    graph = gr.Graph({"y": y, "dx": gr.gradients(y, x, gr.input("g", y.shape))})
    feeds, rng = normal_feeds(graph), np.random.default_rng(1)
    for name in "xg":  # single channels of single pixels
        feeds[name] *= rng.random(feeds[name].shape) < 0.003
    found, expected = compiled(graph).run(feeds), evaluate(graph, feeds)
    assert_all_close(found, expected)
    for name in expected:
        assert 0.1 < (expected[name] == 0).mean() < 0.9
        np.testing.assert_array_equal(found[name] == 0, expected[name] == 0)
