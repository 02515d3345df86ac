"""Generated CUDA kernels without a GPU: NVRTC compiles them, and the CPU runs them."""

import shutil

import numpy as np
import pytest

import gradir as gr
from gradir.ops.gather import ScatterAdd
from gradir.runtime.cuda import schedules
from tests.support.cuda_cases import (
    FLOATS,
    LIBRARY_ROWS,
    MODELS,
    SCHEDULE_ROWS,
    assert_portable_values,
    assert_trains_as_portable,
    model_case,
    row_case,
    table_rows,
)
from tests.support.emulation import emulate

pytest.importorskip("cuda.bindings.nvrtc")
pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
each_float = pytest.mark.parametrize("dtype", FLOATS)


def emulated(*graphs, tolerance=None):
    return emulate(
        [gr.plan(graph, device="cuda", kernels="generated") for graph in graphs], tolerance
    )


def assert_rows_agree(rows, dtype):
    cases = [row_case(row, dtype) for row in rows]
    runs = emulated(*(graph for graph, _ in cases))
    for row, (graph, feeds), run in zip(rows, cases, runs, strict=True):
        assert_portable_values(run(feeds), graph, feeds, dtype, row.name)


@each_float
def test_every_op_gives_the_portable_values(dtype, monkeypatch):
    if dtype == "float32":  # the rows are small, and would never get vectors
        monkeypatch.setattr(schedules, "LEAST_VECTORIZED", 0)
    assert_rows_agree(table_rows(dtype), dtype)


@each_float
def test_every_schedule_gives_the_portable_values(dtype):
    assert_rows_agree(SCHEDULE_ROWS, dtype)


@each_float
def test_the_layouts_for_cudnn_and_cublas_keep_values(dtype):
    assert_rows_agree(LIBRARY_ROWS, dtype)


@each_float
@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_as_with_portable_kernels(name, dtype):
    step, feeds = model_case(name, dtype)
    (run,) = emulated(step, tolerance=None if dtype == "float32" else FLOATS[dtype] / 4)
    assert_trains_as_portable(run(feeds), name, dtype)


@pytest.mark.parametrize("memory", ["checkpoint", "reversible"])
def test_a_memory_mode_trains_as_with_portable_kernels(memory):
    step, feeds = model_case("revnet", "float32", memory)
    (run,) = emulated(step)
    assert_trains_as_portable(run(feeds), "revnet", "float32")


def test_a_large_mean_does_not_cancel_the_variance():
    x = np.float32(np.random.default_rng(0).normal(1000, 1, (8, 20, 20, 8)))
    y = gr.nn.BatchNorm("norm", 8, epsilon=1e-9)(gr.input("x", x.shape), training=True)
    (run,) = emulated(gr.Graph({"y": y}))
    np.testing.assert_allclose(run({"x": x})["y"].std((0, 1, 2), np.float64), 1, rtol=1e-5)


def test_scatter_add_is_exact_at_any_magnitude_and_keeps_what_is_not_finite():
    inf, nan = np.inf, np.nan
    sums = [
        [1e30, 1e24, -1e30],
        [1e-42, 3e-42, 0],
        [3e38, 3e38, -3e38],
        [3e38, 3e38, 1],
        [-0.1] * 3,
    ]
    sums += [[inf, 1, inf], [2, -inf, 3e38], [inf, -inf, 0], [1, nan, 2]]
    terms = np.float32(sums)
    places = np.repeat(np.arange(len(sums)), 3)
    y = ScatterAdd(0, len(sums) + 1)(
        gr.input("x", (terms.size,)), gr.input("i", (terms.size,), "int64")
    )
    (run,) = emulated(gr.Graph({"y": y}))
    with np.errstate(all="ignore"):
        expected = np.float32([*terms.sum(1, np.float64), 0])
    np.testing.assert_array_equal(run({"x": terms.ravel(), "i": places})["y"], expected)
    with pytest.raises(ValueError, match="out of bounds"):
        run({"x": terms.ravel(), "i": places * 2**40})
