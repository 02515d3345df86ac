"""What generated kernels promise of rounding, of the order of sums, and of fed indices."""

import gc
import math
import sys
from pathlib import Path

import numpy as np
import pytest

import gradir as gr
from gradir import models, nn, optim
from gradir.ir import BFLOAT16, evaluate
from gradir.runtime import load_checkpoint, save_checkpoint
from tests.support.checks import assert_all_close, assert_close
from tests.support.generated import any_vectors, compiled, exact_arrays, normal_feeds

__all__ = ["any_vectors", "exact_arrays"]

FUNCTIONS = {
    gr.exp: np.exp,
    gr.log: np.log,
    gr.sqrt: np.sqrt,
    gr.tanh: np.tanh,
    gr.erf: np.vectorize(math.erf),
    nn.softplus: lambda x: np.logaddexp(x, 0),
}


def floats_of_every_size():
    rng = np.random.default_rng(0)
    patterns = rng.integers(2**32, size=40_000, dtype=np.uint32).view("float32")
    edges = [0, -0.0, 1, np.inf, -np.inf, np.nan, 88.7, 88.8, -87.4, -103.9, 65519.9, 65520, 1e-45]
    return np.concatenate([patterns, rng.normal(0, 3, 40_000), edges], dtype="float32")


def test_functions_are_within_four_units_in_the_last_place(any_vectors):
    x = floats_of_every_size()
    given = gr.input("x", x.shape)
    found = compiled(gr.Graph({f.__name__: f(given) for f in FUNCTIONS})).run({"x": x})
    for function, reference in FUNCTIONS.items():
        with np.errstate(all="ignore"):
            expected = reference(x.astype("float64")).astype("float32")
        np.testing.assert_allclose(found[function.__name__], expected, 4 * 2**-23, 2**-148)


@pytest.mark.parametrize("half", [np.dtype("float16"), BFLOAT16], ids=str)
def test_halves_round_as_numpy_does(half):
    ties = np.arange(2**16, dtype=np.uint16).view(half).astype("float32")
    with np.errstate(all="ignore"):
        x = np.concatenate([floats_of_every_size(), ties, ties[1:] / 2 + ties[:-1] / 2])
        expected = x.astype(half).astype("float32")
    graph = gr.Graph({"y": gr.input("x", x.shape).astype(half).astype("float32")})
    np.testing.assert_array_equal(compiled(graph).run({"x": x})["y"], expected)


@pytest.mark.parametrize(
    "dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64", "float16", "float64"]
)
def test_other_element_types(dtype):
    a, b = gr.input("a", (5, 19), dtype), gr.input("b", (19,), dtype)
    wrapped = a * b - gr.maximum(a, b)
    outputs = {"wrapped": wrapped, "less": a < b, "chosen": gr.where(a < b, a, b).T}
    outputs |= {"least": gr.min(a, 0), "most": gr.max(a, 1), "wide": wrapped.astype("float32")}
    rng = np.random.default_rng(0)
    feeds = {
        k: rng.integers(120, size=shape).astype(dtype) for k, shape in [("a", (5, 19)), ("b", 19)]
    }
    graph = gr.Graph(outputs)
    assert_all_close(compiled(graph).run(feeds), evaluate(graph, feeds), 0)


def test_variances_survive_a_mean_of_a_thousand():
    x = gr.input("x", (8, 20, 20, 24))
    _, _, variance = nn.fused_batch_norm(x, np.ones(24), np.zeros(24))
    graph = gr.Graph({"variance": variance, "rows": nn.layer_norm(x, epsilon=0)})
    data = normal_feeds(graph)["x"] + 1000
    found, exact = compiled(graph).run({"x": data}), data.astype("float64")
    assert_close(found["variance"], exact.var((0, 1, 2), ddof=1), 1e-6)
    rows = (exact - exact.mean(-1, keepdims=True)) / exact.std(-1, keepdims=True)
    assert_close(found["rows"], rows, 1e-4)


def test_long_sums_stay_accurate():
    x = gr.input("x", (300_000, 7))
    data = np.random.default_rng(0).random(x.shape, "float32")
    found = compiled(gr.Graph({"all": x.sum(), "columns": x.sum(0)})).run({"x": data})
    expected = data.astype("float64").sum(0)
    assert_all_close(found, {"all": expected.sum(), "columns": expected}, 1e-6)


def test_threads_and_resuming_change_no_bit(tmp_path):
    images, labels = gr.input("x", (16, 16, 16, 3)), gr.input("labels", (16,), "int64")
    logits = models.ResNet(blocks=[1, 1], widths=[16, 32])(images, training=True)
    step = gr.training_step(gr.Graph({"loss": nn.cross_entropy(labels, logits)}), optim.Adam())
    feeds = normal_feeds(step) | {"labels": np.arange(16) % 10}
    straight, first, resumed = (compiled(step, threads=threads) for threads in (1, 2, 5))
    straight.run(feeds), first.run(feeds)
    save_checkpoint(first, tmp_path / "run.safetensors")
    load_checkpoint(resumed, tmp_path / "run.safetensors")
    straight.run(feeds), resumed.run(feeds)
    assert_all_close(resumed.state, straight.state, 0)


@pytest.mark.parametrize("index", [7, -8, 2**40, -(2**63)])
@pytest.mark.parametrize(
    "look_up",
    [
        lambda w, ids: gr.take(w, ids, 0),
        lambda w, ids: gr.take_along_axis(w.T[:3], ids[:, None], 1),
    ],
)
def test_an_index_out_of_range_fails_the_step_and_keeps_the_state(look_up, index):
    w, ids = gr.parameter("w", np.arange(7 * 20).reshape(7, 20)), gr.input("ids", (3,), "int64")
    step = gr.training_step(gr.Graph({"loss": gr.sum(look_up(w, ids) ** 2)}), optim.SGD(0.1))
    session, portable = compiled(step), compiled(step, "portable")
    with pytest.raises(gr.FeedError, match="out of bounds for an axis of size 7"):
        session.run({"ids": [1, index, 2]})
    assert_all_close(session.state, step.state, 0)
    assert_all_close(session.run({"ids": [-7, 6, -1]}), portable.run({"ids": [-7, 6, -1]}))
    assert_all_close(session.state, portable.state)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_sessions_code_is_unloaded_with_it():
    def libraries():
        gc.collect()
        return Path("/proc/self/maps").read_text().count(".so (deleted)")

    def run(size):
        session = compiled(gr.Graph({"y": gr.exp(gr.input("x", (size,)))}))
        assert_close(session.run({"x": np.zeros(size)})["y"], np.ones(size))
        return libraries()

    assert run(3) == run(4) == run(5) > libraries()
