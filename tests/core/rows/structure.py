"""Shapes, slices, gathers, reductions and products."""

from functools import partial

import numpy as np

import gradir as gr
from gradir.ops.gather import ScatterAdd
from gradir.ops.products import MatMul
from gradir.ops.shape import Broadcast
from gradir.ops.slicing import Pad
from tests.support.table import Row, booleans, integers

CUBE = ("n", "h", 4)


def both(name, function, *operands):
    """`function` takes the module first: gradir for the row, and NumPy for its reference."""
    return Row(name, partial(function, gr), *operands, reference=partial(function, np))


def indexed(name, index):
    return both(f"index {name}", lambda _, x: x[index], CUBE)


def transposed_product(flip_a, flip_b, a, b):
    def reference(a, b):
        return (a.mT if flip_a else a) @ (b.mT if flip_b else b)

    return Row(
        f"matmul {flip_a} {flip_b} {a} {b}", MatMul(flip_a, flip_b), a, b, reference=reference
    )


ROWS = [
    both("reshape", lambda m, x: m.reshape(x, (2, -1, x.shape[0])), CUBE),
    both("reshape empty", lambda m, x: x[:, :, :0].reshape(0, 5).sum(0) + x.sum(), CUBE),
    both("transpose", lambda m, x: m.transpose(x, (1, 2, 0)), CUBE),
    both("move axes", lambda m, x: m.swapaxes(m.moveaxis(x, 0, -1), 0, 1).T, CUBE),
    both("squeeze", lambda m, x: m.squeeze(m.expand_dims(x, (0, -2)), 0), CUBE),
    both("broadcast_to", lambda m, x: m.broadcast_to(x, (2, x.shape[0], 3, 4)), ("n", 1, 4)),
    both("fills", lambda m, x: m.ones_like(x) + m.zeros(x.shape[1:], x.dtype) * x, CUBE),
    both("arange", lambda m, x: x * m.arange(x.shape[1]).astype(x.dtype)[:, None], CUBE),
    Row("uncertain broadcast", lambda x: Broadcast((3, 4), uncertain=True)(x), ("n", 4)),
    both("flip", lambda m, x: m.flip(x, (1, 2)), CUBE),
    both("pad", lambda m, x: m.pad(x, [(0, 0), (2, 1), (0, 3)]), CUBE),
    both("pad by a size", lambda m, x: m.pad(x, [(0, 0), (0, -x.shape[1] % 4), (1, 0)]), CUBE),
    both("pad with a value", lambda m, x: m.pad(x, (1, 2), constant_values=0.5), CUBE),
    Row(
        "pad that crops into the other side's zeros",
        Pad(((0, 0), (-1, 2), (3, -5))),
        CUBE,
        reference=lambda x: np.zeros((len(x), x.shape[1] + 1, 2)),
    ),
    both("concatenate", lambda m, a, b: m.concatenate([a, b, a], 1), CUBE, ("n", "w", 4)),
    both("stack", lambda m, a, b: m.stack([a, b], -2), CUBE, CUBE),
    both("split evenly", lambda m, x: m.multiply(*m.split(x, 2, -1)), CUBE),
    both("split at indices", lambda m, x: m.split(x, [1, -2], 1)[1], CUBE),
    indexed("by steps", np.s_[:, 1::3, ::2]),
    indexed("backwards", np.s_[::-1, -2:0:-2, 3::-3]),
    indexed("by integers", np.s_[-1, 2, ..., None]),
    indexed("by two arrays", np.s_[:, [[0], [-1], [0]], [3, -4]]),
    indexed("by arrays apart", np.s_[[0, -1], 1:, [3, 1]]),
    both("take", lambda m, x, i: m.take(x, i, 1), CUBE, integers(-6, 6, 2, "w")),
    both("take one", lambda m, x, i: m.take(x, i, -1), CUBE, integers(-4, 4)),
    both("take flat", lambda m, x, i: m.take(x, i), CUBE, integers(0, 24, 5, dtype="int32")),
    both(
        "take_along_axis",
        lambda m, x, i: m.take_along_axis(x, i, 1),
        CUBE,
        integers(-6, 6, "n", 9, 1),
    ),
    Row(
        "scatter-add",
        ScatterAdd(1, 3),
        ("n", 7),
        integers(0, 3, "n", 7),
        reference=lambda x, i: np.einsum("nk,nkc->nc", x, np.eye(3)[i]),
    ),
    both("sum", lambda m, x: m.sum(x, (0, 2)), CUBE),
    both("sum of no axes", lambda m, x: m.sum(x, ()), CUBE),
    both("sum of booleans", lambda m, x: m.sum(x, 1), booleans(*CUBE)),
    both("mean", lambda m, x: m.mean(x, 1, keepdims=True) + m.mean(x), CUBE),
    both("max", lambda m, x: m.max(x, (1, 2)), CUBE),
    both("min", lambda m, x: m.min(x, -2, keepdims=True), CUBE),
    both("argmax", lambda m, x: m.argmax(x, 1) + m.argmax(x), CUBE),
    both("argmin", lambda m, x: m.argmin(x, -1, keepdims=True), CUBE),
    both("any and all", lambda m, x: m.any(x, 2) ^ m.all(x, 2), booleans("n", "h", 2)),
    both("matmul", lambda m, a, b: a @ b, ("n", 4), (4, 5)),
    both("matmul by a shared matrix", lambda m, a, b: a @ b, CUBE, (4, 5)),
    both("matmul of a shared matrix", lambda m, a, b: a @ b, (5, "h"), CUBE),
    both("matmul broadcast", lambda m, a, b: a @ b, (2, 1, 5, "h"), CUBE),
    both("matmul of vectors", lambda m, a, b, c: a @ b @ c + c @ c, ("h",), CUBE, (4,)),
    transposed_product(True, False, (4, "n"), (4, 5)),
    transposed_product(False, True, CUBE, (5, 4)),
    transposed_product(True, True, ("n", 4, "h"), (5, 4)),
    transposed_product(True, True, (4, 2), CUBE),
]
