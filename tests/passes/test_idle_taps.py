"""Taps that only meet padding are cropped from all three ops of a convolution."""

import numpy as np
import pytest

import gradir as gr
from gradir.ir import evaluate
from gradir.ops.convolution import Conv, Convolution
from gradir.ops.window import Window
from gradir.passes import simplify
from tests.support.checks import assert_all_close, run_exported


def trio(window, size, groups=1):
    x, w = gr.input("x", (2, 2 * groups, *size)), gr.input("w", (4, 2, *window.kernel))
    y = Conv(window, groups)(x, w)
    dx, dw = gr.gradients(y, [x, w], gr.input("dy", y.shape))
    return gr.Graph({"y": y, "dx": dx, "dw": dw})


def feeds_of(graph, rng):
    return {name: rng.normal(size=x.shape).astype("float32") for name, x in graph.inputs.items()}


def kernels(graph):
    return {node.op.window.kernel for node in graph.nodes if isinstance(node.op, Convolution)}


@pytest.mark.parametrize(
    ("size", "kernel"), [((17, 17), (1, 1)), ((24, 25), (1, 3)), (("h", 17), (3, 1))]
)
def test_a_rate_beyond_the_image_leaves_one_tap(size, kernel):
    graph = trio(Window((3, 3), (1, 1), (24, 24), ((24, 24), (24, 24))), size)
    assert kernels(simplify(graph)) == {kernel}


def test_random_windows_keep_their_values_and_only_their_busy_taps():
    rng, cropped = np.random.default_rng(0), 0
    for _ in range(150):
        size, kernel, strides, rates = (tuple(rng.integers(1, n, 2).tolist()) for n in (5, 5, 4, 4))
        window = Window(
            kernel, strides, rates, tuple(map(tuple, rng.integers(-1, 8, (2, 2)).tolist()))
        )
        if any(n + sum(p) < e for n, p, e in zip(size, window.pads, window.extents, strict=True)):
            continue
        graph = trio(window, size, groups=int(rng.integers(1, 3)))
        feeds, simple = feeds_of(graph, rng), simplify(graph)
        expected = evaluate(graph, feeds)
        assert_all_close(run_exported(simple, feeds), expected)
        if expected["dw"].any():
            busy = np.argwhere(expected["dw"][0, 0])
            assert kernels(simple) == {tuple(np.ptp(busy, axis=0) + 1)}
            cropped += kernels(simple) != {kernel}
    assert cropped > 30


@pytest.mark.parametrize(("name", "readers"), [("x", ["y", "dw"]), ("dy", ["dx", "dw"])])
def test_a_nan_in_an_image_still_shows(name, readers):
    graph = trio(Window((3, 3), (1, 1), (4, 4), ((4, 4), (4, 4))), (3, 3))
    feeds = feeds_of(graph, np.random.default_rng(0))
    feeds[name][1, 0, 2, 2] = np.nan
    found = run_exported(simplify(graph), feeds)
    assert [reader for reader in found if np.isnan(found[reader]).any()] == readers
