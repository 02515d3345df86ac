"""Inputs, state and constants, and the conversion of Python values to tensors."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gradir.ir import (
    FLOAT32,
    INT64,
    Array,
    Constant,
    Dim,
    DimLike,
    DType,
    DTypeError,
    Emitter,
    Index,
    Indices,
    Input,
    Op,
    OptionError,
    Scalar,
    ShapeError,
    Symbolic,
    Tensor,
    TensorLike,
    TensorType,
    Trait,
    Variable,
    as_dim,
    as_shape,
)
from gradir.ir.arrays import frozen_copy
from gradir.ir.dims import is_negative
from gradir.ir.scalars import index_value
from gradir.ir.types import as_dtype, is_float, is_numeric


@dataclass(frozen=True)
class DimValue(Op):
    """A size as a scalar."""

    traits = Trait.CHEAP
    dim: Dim
    dtype: DType

    def infer(self) -> TensorType:
        return TensorType(self.dtype, ())

    def evaluate(self) -> Array:
        return np.array(int(self.dim))

    def element(self, index: Indices) -> Scalar:
        return index_value(Index(self.dim))

    def is_fusible(self, *operands: TensorType) -> bool:
        return True

    def to_onnx(self, emit: Emitter) -> str:
        value = emit.node("Squeeze", emit.sizes([self.dim]))
        return value if self.dtype == INT64 else emit.node("Cast", value, to=self.dtype)


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, ..., size - 1."""

    traits = Trait.CHEAP
    size: Dim

    def infer(self) -> TensorType:
        if is_negative(self.size):
            raise ShapeError(f"a size cannot be negative, but is {self.size}")
        return TensorType(INT64, (self.size,))

    def evaluate(self) -> Array:
        return np.arange(int(self.size))

    def element(self, index: Indices) -> Scalar:
        return index_value(index[0])

    def is_fusible(self, *operands: TensorType) -> bool:
        return True

    def to_onnx(self, emit: Emitter) -> str:
        if isinstance(self.size, int):
            stop = emit.constant(self.size, INT64)
        else:
            stop = DimValue(self.size, INT64).to_onnx(emit)
        return emit.node("Range", emit.constant(0, INT64), stop, emit.constant(1, INT64))


def input(name: str, shape: Iterable[DimLike], dtype: DTypeLike = "float32") -> Tensor:
    """A tensor that is fed on each run. A string in `shape` names a size that may vary."""
    dims = as_shape(shape)
    if any(is_negative(dim) for dim in dims):
        raise ShapeError(
            f"input {name!r} has a negative size in {dims}",
            hint='name a size that varies, as in ("batch", 784)',
        )
    return Input(_checked_name(name), TensorType(as_dtype(dtype), dims))()


def parameter(name: str, value: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
    """Trainable state, starting at a copy of `value`. It is float32 unless `dtype` is given."""
    if isinstance(value, tuple) and value and all(type(n) is int and n > 0 for n in value):
        raise OptionError(
            f"parameter {name!r} takes its initial values, but {value} looks like a shape",
            hint=f"pass an array such as np.zeros({value}), or the list {list(value)}",
        )
    array = _as_array(value, FLOAT32 if dtype is None else as_dtype(dtype))
    if not is_float(array.dtype):
        raise DTypeError(f"parameter {name!r} must be floating-point, not {array.dtype}")
    return Variable(_checked_name(name), array, trainable=True)()


def state(name: str, value: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
    """State that optimizers leave alone, such as a moving average. Change it with `assign`."""
    array = _as_array(value, None if dtype is None else as_dtype(dtype))
    return Variable(_checked_name(name), array, trainable=False)()


def constant(value: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """A fixed value, or a size as a scalar. Floats are float32 unless `dtype` is given."""
    element = None if dtype is None else as_dtype(dtype)
    if isinstance(value, Symbolic):
        return DimValue(value, INT64 if element is None else element)()
    return Constant(_as_array(value, element))()


def arange(size: DimLike, /) -> Tensor:
    """The int64 values 0, 1, ..., size - 1."""
    return Iota(as_dim(size))()


def as_tensor(value: TensorLike, dtype: DType | None = None) -> Tensor:
    """`value` itself if it is a tensor; else a constant, of `dtype` if that is given."""
    if isinstance(value, bool):  # as a constant, `mean(a == b)` would quietly be 0
        raise DTypeError(
            f"an operand is Python's {value}, which is what == and != on tensors give",
            hint=f"compare values with gr.equal or gr.not_equal, or write gr.constant({value})",
        )
    return value if isinstance(value, Tensor) else constant(value, dtype)


def as_operands(*values: TensorLike) -> list[Tensor]:
    """Tensors for one op. Python and NumPy values adopt the type of the first tensor."""
    dtype = next((value.dtype for value in values if isinstance(value, Tensor)), None)
    if dtype is None and any(constant(value).type.is_float for value in values):
        dtype = FLOAT32
    return [as_tensor(value, dtype) for value in values]


def scalar_value(tensor: Tensor) -> float | None:
    """The value of a constant that has a single element."""
    if isinstance(tensor.op, Constant) and tensor.op.value.size == 1:
        value: float = tensor.op.value.item()
        return value
    return None


def _as_array(value: object, dtype: DType | None) -> Array:
    if isinstance(value, Tensor):
        raise DTypeError(f"expected an array or a number, not the tensor {value.describe()}")
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        array = np.asarray(None)
    if not is_numeric(array.dtype):
        raise DTypeError(
            f"cannot make a constant of {type(value).__name__} {value!r:.60}",
            hint="join tensors with gr.stack" if isinstance(value, list | tuple) else "",
        )
    if dtype is None:
        dtype = FLOAT32 if is_float(array.dtype) else as_dtype(array.dtype)
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, copy=False)
    if not is_float(dtype) and (changed := converted != array).any():
        raise DTypeError(
            f"{array[changed].flat[0]} cannot be represented as {dtype}",
            hint="convert the tensor that it is combined with, using .astype()",
        )
    return frozen_copy(converted)


def _checked_name(name: str) -> str:
    if not isinstance(name, str) or not name:
        raise OptionError(f"the first argument must be a name, not {name!r:.60}")
    return name
