"""Resizing reads only the cells that it needs, with exact weights, in sessions and in files."""

import numpy as np
import onnx
import pytest

import gradir as gr
from gradir import nn
from gradir.ops.gather import ScatterAdd
from tests.support.checks import assert_close, run_exported
from tests.support.onnx_models import make_model, run_in_onnxruntime

CHANGES = [
    (5, 33, True),
    (5, 36, False),
    (4, 8, False),
    (17, 5, False),
    (1, 6, False),
    (7, 1, True),
]


def matrix(old, new, align_corners):
    positions = (np.arange(new) + 0.5) * old / new - 0.5
    if align_corners:
        positions = np.arange(new) * (old - 1) / max(new - 1, 1)
    return np.stack([np.interp(positions, range(old), cell) for cell in np.eye(old)], 1)


def apply(weights, x):
    """Along axes 1 and 2, without reading the cells that have no weight."""
    for axis in 1, 2:
        rows = np.moveaxis(x, axis, -1)[..., None, :]
        x = np.moveaxis((np.where(weights != 0, rows, 0) * weights).sum(-1), -1, axis)
    return x


def resized_and_gradient(size, new, align_corners, dtype):
    x = gr.input("x", (2, size, size, 3), dtype)
    y = nn.resize(x, (new, new), align_corners=align_corners)
    return gr.Graph({"y": y, "dx": gr.gradients(y, x, gr.input("g", y.shape, dtype))})


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("old", "new", "align_corners"), CHANGES)
def test_nan_and_infinity_reach_only_their_readers(old, new, align_corners, dtype):
    rng, weights = np.random.default_rng(0), matrix(old, new, align_corners)
    feeds = {
        k: rng.normal(size=(2, n, n, 3)).astype(dtype) for k, n in {"x": old, "g": new}.items()
    }
    for array in feeds.values():
        middle = array.shape[1] // 2
        array[0, middle, 0, 1], array[1, -1, middle, 2] = np.nan, np.inf
    expected = {"y": apply(weights, feeds["x"]), "dx": apply(weights.T, feeds["g"])}
    graph = resized_and_gradient("size", new, align_corners, dtype)
    sessions = [gr.compile(graph, device="cpu", kernels=k) for k in ("portable", "generated")]
    for found in run_exported(graph, feeds), *(session.run(feeds) for session in sessions):
        for name, value in expected.items():
            assert_close(found[name], value, 1e-5 if dtype == "float32" else 1e-14, name)


def test_the_gradient_is_no_scatter_and_the_windows_are_narrow():
    graph = gr.passes.simplify(resized_and_gradient(64, 128, False, "float32"))
    assert not any(isinstance(node.op, ScatterAdd) for node in graph.nodes)
    taps = [node.inputs[2].shape[1] for node in graph.nodes if node.op.kind == "Resample"]
    assert sorted(taps) == [2, 2, 4, 4]


def assert_loads_right(model, folder, feeds):
    onnx.save(model, folder / "model.onnx")
    graph = gr.load(folder / "model.onnx")
    gr.save(graph, folder / "saved.onnx")
    expected = run_in_onnxruntime(model, feeds)["y"]
    for loaded in graph, gr.load(folder / "saved.onnx"):
        assert_close(gr.compile(loaded, device="cpu").run(feeds)["y"], expected)
        assert_close(run_exported(loaded, feeds)["y"], expected)
    return graph


@pytest.mark.parametrize(("size", "scale"), [(90, 1.3), (10, 1.3), (300, 0.33333), (30, 0.7)])
def test_a_named_size_is_scaled_in_float32(size, scale, tmp_path):
    text = 'g (float[1, 1, w] x) => (float[1, 1, ?] y) { y = Resize<mode="linear">(x, "", by) }'
    feeds = {"x": np.arange(size, dtype="float32")[None, None]}
    assert_loads_right(make_model(text, by=[1, 1, scale]), tmp_path, feeds)


@pytest.mark.parametrize(("op", "opset"), [("Resize", 10), ("Upsample", 9)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_an_old_resize_with_fed_scales_keeps_its_meaning(op, opset, mode, tmp_path):
    text = f"""g (float[1, 1, 7, 10] x, float[4] by) => (float[1, 1, ?, ?] y) {{
        y = {op}<mode="{mode}">(x, by) }}"""
    x = np.arange(70, dtype="float32").reshape(1, 1, 7, 10)
    feeds = {"x": x, "by": np.float32([1, 1, 1.6, 0.6 if op == "Resize" else 2.5])}
    assert_loads_right(make_model(text, opset), tmp_path, feeds)
