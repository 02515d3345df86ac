"""Tiled forms give exact zeros where the direct form does, and gradients that ignore the mask."""

import numpy as np
import pytest

import gradir as gr
from gradir import nn
from gradir.ir import evaluate
from gradir.ops.convolution import Conv
from gradir.passes import simplify
from gradir.passes.forms.forms import Tiled
from gradir.passes.forms.zeros import PixelNorms
from tests.passes.test_forms import CASES, in_form, window_of
from tests.support.checks import assert_all_close, assert_close, run_exported

TILES = [2, 3, 4, 8, 16]


def sparse(rng, shape):
    """Normal values in one pixel of twenty, and there not in every channel."""
    pixels = rng.random((shape[0], 1, *shape[2:])) < 0.05
    pixels.flat[rng.integers(pixels.size)] = True
    return (rng.normal(size=shape) * pixels * (rng.random(shape) < 0.7)).astype("float32")


def trio(case, batch=4):
    size, kernel, *_ = CASES[case]
    x, w = gr.input("x", (batch, 3, *size)), gr.input("w", (5, 3, *kernel))
    y = Conv(window_of(case), 1)(x, w)
    dx, dw = gr.gradients(y, [x, w], gr.input("dy", y.shape))
    return simplify(gr.Graph({"y": y, "dx": dx, "dw": dw}))


def sparse_feeds(graph, batch=4):
    rng = np.random.default_rng(0)
    feeds = {name: sparse(rng, (batch, *graph.inputs[name].shape[1:])) for name in ("x", "dy")}
    return feeds | {"w": rng.normal(size=graph.inputs["w"].shape).astype("float32")}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("tile", TILES)
def test_an_output_is_zero_if_its_window_is(tile, case):
    graph = trio(case)
    feeds = sparse_feeds(graph)
    found, expected = run_exported(in_form(graph, Tiled(tile)), feeds), evaluate(graph, feeds)
    assert_all_close(found, expected, 2e-5)
    for name in ("y", "dx"):
        assert (expected[name] == 0).any()
        np.testing.assert_array_equal(found[name] == 0, expected[name] == 0)


@pytest.mark.parametrize("case", ["same", "strided", "large kernel"])
def test_the_filter_gradient_of_a_dead_channel_is_zero(case):
    graph = trio(case)
    feeds = sparse_feeds(graph)
    feeds["x"][:, 1] = feeds["dy"][:, 2] = 0
    dw = run_exported(in_form(graph, Tiled(4)), feeds)["dw"]
    assert dw.any() and not dw[:, 1].any() and not dw[2].any()


@pytest.mark.parametrize("case", ["same", "strided"])
@pytest.mark.parametrize("pixel", [(1e-30, 0, 0), (1, -1, 0), (0, np.nan, 0), (0, 0, -np.inf)])
def test_no_pixel_is_mistaken_for_zero(pixel, case):
    graph = trio(case)
    feeds = sparse_feeds(graph)
    for name in ("x", "dy"):
        feeds[name][:] = 0
        feeds[name][1, :3, 3, 2] = pixel
    found, expected = run_exported(in_form(graph, Tiled(4)), feeds), evaluate(graph, feeds)
    for name in ("y", "dx"):
        if np.isfinite(pixel).all():
            assert_close(found[name], expected[name])
        else:
            assert not np.isfinite(found[name][~np.isfinite(expected[name])]).any()
            assert not found[name][[0, 2, 3]].any()


def test_only_inexact_tiles_have_a_mask_and_only_signed_images_need_magnitudes():
    def norms(activation, tile):
        x, w = gr.input("x", (2, 8, 8, 3)), gr.input("w", (3, 3, 3, 3))
        graph = in_form(gr.Graph({"y": nn.conv2d(activation(x), w, 1, "SAME")}), Tiled(tile))
        return [node.op.is_signed for node in graph.nodes if isinstance(node.op, PixelNorms)]

    assert norms(gr.tanh, 2) == []
    assert norms(gr.tanh, 4) == norms(lambda x: nn.relu(x) * -2, 4) == [True]
    assert norms(nn.relu, 4) == norms(lambda x: nn.relu(x) * 2, 4) == [False]


def second_derivatives(graph, feeds):
    """The gradients of y and dx by everything that they are made of."""
    total = gr.sum(gr.sin(graph.outputs["y"] + 1)) + gr.sum(gr.sin(graph.outputs["dx"] + 1))
    found = gr.gradients(total, list(graph.inputs.values()))
    return run_exported(
        gr.Graph({f"d{name}": dx for name, dx in zip(graph.inputs, found, strict=True)}), feeds
    )


@pytest.mark.parametrize("batch", [4, "n"])
@pytest.mark.parametrize("case", ["same", "strided", "large kernel", "1-d"])
def test_gradients_ignore_the_mask_also_after_saving(case, batch, tmp_path):
    graph = trio(case, batch)
    feeds = sparse_feeds(graph)
    expected, tiled = second_derivatives(graph, feeds), in_form(graph, Tiled(4))
    for _ in range(3):
        assert_all_close(second_derivatives(tiled, feeds), expected, 2e-5)
        gr.save(tiled, tmp_path / "tiled.onnx")
        tiled = gr.load(tmp_path / "tiled.onnx")


def test_gradients_ignore_the_mask_in_a_saved_body(tmp_path):
    rng = np.random.default_rng(0)
    x, w = gr.input("x", (8, 16, 16, 64)), gr.parameter("w", rng.normal(0, 0.04, (3, 3, 64, 64)))
    y = gr.cond(gr.sum(x * x) > 0, lambda: nn.conv2d(x, gr.tanh(w * x.max()), 1, "SAME"), lambda: x)
    graph = gr.Graph({"y": y})
    optimized = gr.optimize(graph, device="cpu")
    assert "RestoreTiles" in str(optimized)
    gr.save(optimized, tmp_path / "body.onnx")
    feeds = {"x": sparse(rng, (8, 64, 16, 16)).transpose(0, 2, 3, 1).copy()}
    found, expected = (
        run_exported(gr.Graph({"dx": gr.gradients(gr.sum(g.outputs["y"]), g.inputs["x"])}), feeds)
        for g in (gr.load(tmp_path / "body.onnx"), graph)
    )
    assert_all_close(found, expected, 1e-4)


@pytest.mark.parametrize("case", ["same", "strided", "large kernel", "strided pointwise", "3-d"])
@pytest.mark.parametrize("tile", [2, 4])
def test_a_file_with_a_dynamic_batch_accepts_an_empty_one(tile, case):
    graph = trio(case, "n")
    feeds = sparse_feeds(graph)
    feeds |= {name: feeds[name][:0] for name in ("x", "dy")}
    found = run_exported(in_form(graph, Tiled(tile)), feeds)
    for name, tensor in graph.outputs.items():
        np.testing.assert_array_equal(found[name], np.zeros(tensor.type.with_sizes({"n": 0}).shape))


def test_a_zero_background_opens_no_relu():
    rng = np.random.default_rng(0)
    images = np.zeros((8, 16, 16, 64), "float32")
    images[:, 5:10, 6:9] = rng.normal(size=(8, 5, 3, 64))
    h = x = gr.input("x", images.shape)
    biases = [gr.parameter(f"b{i}", np.zeros(64)) for i in range(2)]
    for i, bias in enumerate(biases):
        w = gr.parameter(f"w{i}", rng.normal(0, 0.04, (3, 3, 64, 64)))
        h = nn.relu(nn.conv2d(h, w, 1, "SAME") + bias)
    dx, db0, db1 = gr.gradients(gr.mean((h - 1) ** 2), [x, *biases])
    graph = gr.Graph({"dx": dx, "db0": db0, "db1": db1})
    optimized = gr.optimize(graph, device="cpu")
    assert any("Winograd F(4x4" in node.origin.region for node in optimized.nodes)
    assert_all_close(run_exported(optimized, {"x": images}), evaluate(graph, {"x": images}), 1e-4)
