"""Sorting, scattering and trigonometry at the values and types that the op table leaves out."""

import numpy as np
import pytest

import gradir as gr
from tests.support.checks import assert_close, run_exported

MAGNITUDES = [
    0,
    1e-200,
    1e-20,
    1e-9,
    0.3,
    1 - 1e-12,
    1,
    1 + 1e-12,
    2.5,
    40,
    710,
    1e20,
    1e200,
    np.inf,
]
EDGES = np.array([*MAGNITUDES, *np.negative(MAGNITUDES), np.nan])
FUNCTIONS = ["tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "arcsinh", "arccosh", "arctanh"]


def apply(function, *arrays):
    feeds = {f"x{i}": np.asarray(x) for i, x in enumerate(arrays)}
    y = function(*(gr.input(name, x.shape, x.dtype) for name, x in feeds.items()))
    return run_exported(gr.Graph({"y": y}), feeds)["y"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float64_has_its_full_precision_in_a_file(name):
    x = EDGES[abs(EDGES) < 1e3] if name == "tan" else EDGES
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(apply(getattr(gr, name), x), getattr(np, name)(x), rtol=1e-14)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_arctan2_has_every_quadrant_and_axis(dtype):
    x = np.array([0.0, -0.0, 0.5, -3, 300, np.inf, -np.inf, np.nan], dtype)
    found, expected = apply(gr.arctan2, x[:, None], x), np.arctan2(x[:, None], x)
    np.testing.assert_allclose(found, expected, rtol=4 * np.finfo(dtype).eps)


def test_arctan2_has_gradients_on_the_axes_also_in_a_loaded_file(tmp_path):
    graph = gr.Graph({"angle": gr.arctan2(gr.input("y", (5,)), gr.input("x", (5,)))})
    gr.save(graph, tmp_path / "angle.onnx")
    for model in (graph, gr.load(tmp_path / "angle.onnx")):
        slopes = gr.stack(gr.gradients(model.outputs["angle"], map(model.tensor, "yx")))
        session = gr.compile(gr.Graph({"slopes": slopes}))
        found = session.run({"y": [0, 2, 0, -4, 0], "x": [2, 0, -4, 0, 0]})["slopes"]
        assert_close(found[:, :4], [[0.5, 0, -0.25, 0], [0, -0.5, 0, 0.25]])
        assert np.isfinite(found).all()


@pytest.mark.parametrize(
    "x",
    [
        np.float32([np.nan, 1, np.inf, -np.inf, np.nan, 0, np.inf, -2]),
        *(np.array([np.nan, np.inf, np.finfo(t).max, 1], t) for t in ("float32", "float64")),
        np.float16([np.inf, 65504, np.nan, -1]),
        np.array([True, False, True, False]),
        np.uint8([200, 3, 3, 255]),
        np.uint64([2**64 - 1, 0, 2**63, 5]),
        np.int64([2**63 - 1, -(2**63), 2**62 + 1, 2**62]),
        np.zeros((2, 0), "float32"),
        np.random.default_rng(0).integers(0, 9, (2, 700)).astype("float64"),
    ],
    ids=lambda x: f"{x.dtype}{x.shape}",
)
def test_sorting_is_stable_for_every_type(x):
    np.testing.assert_array_equal(apply(gr.argsort, x), np.argsort(x, kind="stable"))
    np.testing.assert_array_equal(apply(gr.sort, x), np.sort(x))
    backwards = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
    np.testing.assert_array_equal(apply(lambda x: gr.argsort(x, descending=True), x), backwards)


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8", "float16"])
def test_scatter_add_counts(dtype):
    counts = apply(lambda i: gr.scatter_add(gr.zeros(4, dtype), i, 1), [[0, 3], [3, -1]])
    assert counts.dtype == dtype and counts.tolist() == [1, 0, 0, 3]


def test_scatter_add_names_what_does_not_fit():
    x = gr.zeros((4, 3))
    with pytest.raises(gr.ShapeError, match=r"must broadcast to f32\[2, 3\]"):
        gr.scatter_add(x, [0, 1], gr.ones((5, 3)))
    with pytest.raises(gr.ShapeError, match="index 4 is out of range"):
        gr.scatter_add(x, [0, 4], 1)
    session = gr.compile(gr.Graph({"y": gr.scatter_add(x, gr.input("i", ("n",), "int64"), 1)}))
    with pytest.raises(gr.FeedError, match="9"):
        session.run({"i": [0, 9]})
