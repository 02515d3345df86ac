"""Graphs at the edges of fusion, through generated kernels and against NumPy."""

import pytest

import gradir as gr
from gradir.ir import evaluate
from tests.support.checks import assert_all_close
from tests.support.generated import compiled, exact_arrays, normal_feeds

__all__ = ["exact_arrays"]


def check(outputs, tolerance=1e-5):
    graph = gr.Graph(outputs)
    feeds = normal_feeds(graph)
    assert_all_close(compiled(graph).run(feeds), evaluate(graph, feeds), tolerance)


@pytest.mark.parametrize(
    ("link", "dtype", "tolerance"),
    [
        (lambda x: 1 - x, "float16", 0),
        (lambda x: gr.tanh(x.T[::-1]), "float32", 1e-5),
        (lambda x: x.T.reshape(6, 10), "float32", 1e-5),
    ],
    ids=["halves", "flips", "shuffles"],
)
def test_a_long_chain_compiles(link, dtype, tolerance):
    x = gr.input("x", (6, 10), dtype)
    for _ in range(100):
        x = link(x)
    check({"columns": x.astype("float32").max(0), "elements": -x}, tolerance)


def test_a_late_reader_of_two_merged_reductions():
    x, y, shift = gr.input("x", (5, 40)), gr.input("y", (5, 40)), gr.input("shift", (5, 1))
    a, b = (x + shift).sum(1, keepdims=True), (y * shift).max(1, keepdims=True)
    late = gr.cumsum(a * b, 0) + shift
    check({"a": a + late, "b": b * late})
