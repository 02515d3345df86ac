"""The table of ops. Each file in tests/core/rows lists `ROWS`, which all get the same checks."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import gradir as gr
from gradir.ir.binding import size_names
from gradir.ir.types import io_dtype
from tests.support.checks import with_gradients

SIZES = ({"n": 1, "h": 6, "w": 5}, {"n": 3, "h": 7, "w": 8})
"""The values that each row's named sizes take in turn."""


@dataclass(frozen=True)
class Operand:
    shape: tuple
    sample: Callable = lambda rng, shape: rng.normal(size=shape)
    dtype: str | None = None
    """None stands for the float type under test."""


def positive(*shape):
    return Operand(shape, lambda rng, shape: rng.uniform(0.5, 2, shape))


def integers(low, high, *shape, dtype="int64"):
    return Operand(shape, lambda rng, shape: rng.integers(low, high, shape), dtype)


def booleans(*shape):
    return integers(0, 2, *shape, dtype="bool")


class Row:
    """`build` applied to operands, which are `Operand`s or the shapes of normal floats.

    `reference` computes the same from NumPy arrays, independently. `on_cuda` is false for an op
    that onnxruntime can only run on the host.
    """

    def __init__(self, name, build, *operands, reference=None, on_cuda=True):
        self.name, self.build, self.reference = name, build, reference
        self.on_cuda = on_cuda
        self.operands = [x if isinstance(x, Operand) else Operand(x) for x in operands]

    def inputs(self, dtype):
        return [gr.input(f"x{i}", x.shape, x.dtype or dtype) for i, x in enumerate(self.operands)]

    def feeds(self, dtype, sizes, rng):
        return {
            f"x{i}": np.asarray(x.sample(rng, [sizes.get(n, n) for n in x.shape]), x.dtype or dtype)
            for i, x in enumerate(self.operands)
        }


def all_rows():
    files = sorted((Path(__file__).parents[1] / "core" / "rows").glob("*.py"))
    modules = [importlib.import_module(f"tests.core.rows.{file.stem}") for file in files]
    return [row for module in modules for row in module.ROWS]


def sized(graph, sizes):
    """The graph at those of `sizes` that it names."""
    return graph.with_sizes({name: sizes[name] for name in size_names(graph.inputs)})


def row_graph(row, dtype, rng, order=1):
    """The row's result and, if it has any, its derivatives of this order."""
    inputs = row.inputs(dtype)
    y, floats = row.build(*inputs), [x for x in inputs if x.type.is_float]
    if not (floats and y.type.is_float):
        return gr.Graph({"y": y}, inputs=inputs)
    if order == 2:
        # The sine makes the cotangent depend on the operands. Unshifted, it would undo an arcsine.
        first = gr.gradients(gr.sin(y + 1), floats, unconnected="zero")
        y = gr.concatenate([dx.reshape(-1) for dx in first])
    return gr.Graph(with_gradients(y, floats, rng).outputs, inputs=inputs)


def value_graph(row):
    """The row's result and first derivatives in float32."""
    graph = row_graph(row, "float32", np.random.default_rng(0))
    return graph.replace(outputs={k: v for k, v in graph.outputs.items() if k != "objective"})


def bfloat16_rows():
    """All but those that keep state, or combine an operand with a result that stays float32."""
    mixed = {
        "assign",
        "attention with a bias and its log-sum-exp",
        "batch_norm with its statistics",
        "batch_norm's gradient",
        "fused_batch_norm",
        "regression losses",
    }
    return [row for row in all_rows() if row.name not in mixed]


def in_bfloat16(row):
    return computed_in("bfloat16", row)


def computed_in(dtype, row):
    """The row's result and first derivatives, computed in `dtype` between float32 ends."""
    inputs = row.inputs("float32")
    pairs = zip(inputs, row.operands, strict=True)
    y = row.build(*(x if operand.dtype else x.astype(dtype) for x, operand in pairs))
    floats = [x for x in inputs if x.type.is_float]
    if not (floats and y.type.is_float):
        return gr.Graph({"y": y.astype(io_dtype(y.dtype))}, inputs=inputs)
    outputs = with_gradients(y.astype("float32"), floats, np.random.default_rng(0)).outputs
    return gr.Graph({k: v for k, v in outputs.items() if k != "objective"}, inputs=inputs)


def each_row(test):
    return pytest.mark.parametrize("row", all_rows(), ids=lambda row: row.name)(test)
