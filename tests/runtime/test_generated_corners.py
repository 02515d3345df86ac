"""Graphs at the edges of fusion, through generated kernels and against NumPy."""

from ctypes import c_int64, c_void_p

import numpy as np
import pytest

import gradir as gr
from gradir import nn
from gradir.ir import INT64, Index, evaluate
from gradir.ir.indices import Lane
from gradir.ir.scalars import index_value
from gradir.ops.pooling import MaxPool
from gradir.ops.window import Window
from gradir.runtime.codegen.loops import Buffer, Builder
from gradir.runtime.compiler import Compiler
from gradir.runtime.cpu import toolchain
from gradir.runtime.cpu.renderer import NAME, render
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
        (lambda x: 1 - abs(x), "float16", 0),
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


@pytest.mark.parametrize("read", range(2))
def test_a_late_reader_of_two_merged_reductions(read):
    x, y, shift = gr.input("x", (5, 40)), gr.input("y", (5, 40)), gr.input("shift", (5, 1))
    a, b = (x + shift).sum(1, keepdims=True), (y * shift).max(1, keepdims=True)
    check({"late": (a, b)[read] * gr.cumsum(a * b, 0) + shift})


@pytest.mark.parametrize(("window", "stride"), [((9, 11), 1), ((10, 20), (10, 7)), ((2, 70), 1)])
def test_a_large_average_pool_is_not_unrolled(window, stride):
    x = gr.input("x", (2, 21, 75, 5))
    y = nn.avg_pool(x, window, stride, "SAME")
    outputs = {"y": y, "dx": gr.gradients(y, x, gr.input("g", y.shape))}
    check(outputs)
    assert "Slice*" not in str(gr.plan(gr.Graph(outputs), device="cpu", kernels="generated"))


def test_the_gradients_of_dilated_max_pools():
    x, outputs = gr.input("x", (2, 3, 14, 19)), {}
    for strides, rates in [((1, 1), (2, 3)), ((2, 3), (2, 2)), ((4, 2), (3, 1))]:
        y = MaxPool(Window((3, 2), strides, rates, ((1, 2), (0, 1))))(x)
        outputs[f"{strides}"] = gr.gradients(gr.sin(y).sum(), x)
    check(outputs)


def test_offsets_of_lanes_are_wider_than_32_bits():
    """As in the transposition of a tensor that is too large for a test."""
    compiler, found = Compiler.from_environment(), np.zeros(4, INT64)
    vectors, code, lane = toolchain.vectors_of(compiler), Builder(1), Index.of(Lane(4))
    code.store(Buffer(INT64, 4), lane, index_value(lane * 2**30 + 2**30))
    text = toolchain._prelude(vectors) + render(code.function, vectors.lanes).text
    library = compiler.load(text)
    library.symbols[NAME]((c_void_p * 1)(found.ctypes.data), None, c_int64(0))
    assert found.tolist() == [2**30, 2**31, 3 * 2**30, 2**32]
