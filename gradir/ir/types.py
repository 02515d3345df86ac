"""The type of a tensor: an element type and a shape of known rank."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from gradir.ir.dims import Dim, Shape, product, substitute
from gradir.ir.errors import DTypeError, ShapeError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)


def kind_of(dtype: DType) -> str:
    """NumPy's letter for the kind of type, such as "f". NumPy itself gives bfloat16 a "V"."""
    return "f" if dtype == BFLOAT16 else dtype.kind


def is_float(dtype: DType) -> bool:
    return kind_of(dtype) == "f"


def is_half(dtype: DType) -> bool:
    """Whether it is a float of 16 bits: float16 or bfloat16."""
    return dtype in (FLOAT16, BFLOAT16)


def io_dtype(dtype: DType) -> DType:
    """The type in which such values enter or leave a run. onnxruntime takes no bfloat16 arrays."""
    return FLOAT32 if dtype == BFLOAT16 else dtype


def is_numeric(dtype: DType) -> bool:
    """Whether it is a boolean, an integer or a float."""
    return kind_of(dtype) in "biuf"


@dataclass(frozen=True, slots=True)
class TensorType:
    """An element type, and a shape whose sizes are integers or named."""

    dtype: DType
    shape: Shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def is_float(self) -> bool:
        return is_float(self.dtype)

    @property
    def is_half(self) -> bool:
        return is_half(self.dtype)

    @property
    def is_static(self) -> bool:
        return all(isinstance(dim, int) for dim in self.shape)

    def with_shape(self, shape: Iterable[Dim]) -> TensorType:
        return TensorType(self.dtype, tuple(shape))

    def with_dtype(self, dtype: DType) -> TensorType:
        return TensorType(dtype, self.shape)

    def with_sizes(self, sizes: Mapping[str, Dim]) -> TensorType:
        return self.with_shape(substitute(dim, sizes) for dim in self.shape)

    def __repr__(self) -> str:
        sized = f"{self.dtype.kind}{self.dtype.itemsize * 8}"
        element = {BOOL: "bool", BFLOAT16: "bf16"}.get(self.dtype, sized)
        return f"{element}[{', '.join(map(str, self.shape))}]"


def as_dtype(dtype: DTypeLike) -> DType:
    try:
        result = np.dtype(dtype)
    except TypeError:
        raise DTypeError(f"{dtype!r} is not an element type") from None
    if not is_numeric(result) or result.itemsize > 8:
        raise DTypeError(f"tensors hold booleans, integers or floats, not {result}")
    return result.newbyteorder("=")


def type_of_array(array: Array) -> TensorType:
    return TensorType(array.dtype, array.shape)


def common_dtype(verb: str, *types: TensorType) -> DType:
    """The element type that all operands share."""
    if any(operand.dtype != types[0].dtype for operand in types):
        raise DTypeError(
            f"cannot {verb} {' and '.join(map(str, types))}: their element types differ",
            hint="convert one of them with .astype()",
        )
    return types[0].dtype


def require_kind(verb: str, operand: TensorType, kinds: str) -> None:
    """Check the element type against NumPy's kind letters, such as "iu" for integers."""
    if kind_of(operand.dtype) not in kinds:
        words = {"f": "float", "i": "integer", "u": "integer", "b": "boolean"}
        wanted = " or ".join(dict.fromkeys(words[kind] for kind in kinds))
        raise DTypeError(
            f"cannot {verb} {operand}: it must be {wanted}", hint="convert it with .astype()"
        )


def broadcast_shapes(verb: str, *types: TensorType, ignore_last: int = 0) -> Shape:
    """NumPy's broadcasting, in which only a literal 1 stretches."""
    shapes = [operand.shape[: operand.ndim - ignore_last] for operand in types]
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, dim in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = dim
            elif dim != 1 and dim != result[axis]:
                raise ShapeError(
                    f"cannot {verb} {' and '.join(map(str, types))}: "
                    f"sizes {result[axis]} and {dim} do not broadcast"
                )
    return tuple(result)


def normalize_axis(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise ShapeError(f"axis {axis} is out of range for a tensor of rank {ndim}")
    return int(axis) % ndim


def normalize_axes(axes: int | Iterable[int] | None, ndim: int) -> tuple[int, ...]:
    """Axes as non-negative numbers, in the order given. None stands for all."""
    if axes is None:
        return tuple(range(ndim))
    listed = list(axes) if isinstance(axes, Iterable) else [axes]
    result = tuple(normalize_axis(axis, ndim) for axis in listed)
    if len(set(result)) < len(result):
        raise ShapeError(f"axes {tuple(listed)} name an axis twice")
    return result
