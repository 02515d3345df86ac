"""Nodes and the tensors that they produce."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from gradir.ir.dims import Dim, DimLike, Name, Shape, Symbolic, names_in
from gradir.ir.errors import DTypeError, ShapeError
from gradir.ir.origin import Origin, current_origin
from gradir.ir.types import Array, DType, TensorType

if TYPE_CHECKING:
    from gradir import ops as ops
    from gradir.ir.op import Op
else:

    class _LateOps:
        """Operators build ops, which are a layer above: the one import that points upwards."""

        def __getattr__(self, name):
            self.__dict__[name] = getattr(importlib.import_module("gradir.ops"), name)
            return self.__dict__[name]

    ops = _LateOps()

Axes: TypeAlias = int | Iterable[int] | None

next_serial = itertools.count().__next__
"""Numbers nodes as they are built, so that tracing can tell which ones a function made."""


class Node:
    """An op applied to tensors. Nodes never change, and compare by identity."""

    __slots__ = ("inputs", "op", "origin", "outputs", "serial")

    def __init__(self, op: Op, inputs: Sequence[Tensor]) -> None:
        self.op = op
        self.serial = next_serial()
        self.inputs = tuple(inputs)
        self.origin: Origin = current_origin()
        for operand in self.inputs:
            if not isinstance(operand, Tensor):
                raise DTypeError(f"{op.kind} takes tensors, not {type(operand).__name__}")
        result = op.infer(*[operand.type for operand in self.inputs])
        types = (result,) if isinstance(result, TensorType) else result
        self.outputs: tuple[Tensor, ...] = tuple(
            [Tensor(self, index, kind) for index, kind in enumerate(types)]
        )
        for name, binder in self.bound_sizes().items():
            if not name.binders:
                name.binders.append(binder)

    def bound_sizes(self) -> dict[Name, Tensor]:
        """The named sizes that are read off this node's results at run time."""
        if not self.op.binds_sizes:
            return {}
        given = names_in(dim for operand in self.inputs for dim in operand.shape)
        axes = [(dim, t) for t in self.outputs for dim in t.shape if isinstance(dim, Symbolic)]
        return {dim.name: t for dim, t in axes if dim.name and dim.name not in given}

    def __repr__(self) -> str:
        return f"<Node {self.op.kind} {self.origin}>"


class Tensor:
    """One output of a node, with NumPy's operators. `==` is identity: use `equal` for values."""

    __slots__ = ("index", "name", "node", "type")
    __match_args__ = ("op", "inputs")
    __array_ufunc__ = None  # makes `array * tensor` call our operator

    def __init__(self, node: Node, index: int, type: TensorType) -> None:
        self.node, self.index, self.type = node, index, type
        self.name: str | None = None

    def named(self, name: str) -> Self:
        """Label this tensor, so that `graph.tensor(name)` finds it and exported files show it."""
        self.name = name
        return self

    @property
    def op(self) -> Op:
        return self.node.op

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.node.inputs

    @property
    def origin(self) -> Origin:
        return self.node.origin

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def size(self) -> Dim:
        return self.type.size

    @property
    def T(self) -> Tensor:  # noqa: N802 - NumPy's name
        return ops.transpose(self)

    def astype(self, dtype: DTypeLike) -> Tensor:
        return ops.cast(self, dtype)

    def reshape(self, *shape: DimLike | Iterable[DimLike]) -> Tensor:
        return ops.reshape(self, _unpack(shape))

    def transpose(self, *axes: int | Iterable[int]) -> Tensor:
        return ops.transpose(self, _unpack(axes) if axes else None)

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return ops.sum(self, axis, keepdims=keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return ops.mean(self, axis, keepdims=keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return ops.max(self, axis, keepdims=keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return ops.min(self, axis, keepdims=keepdims)

    def __getitem__(self, index: Any) -> Tensor:
        return ops.getitem(self, index)

    def __iter__(self) -> Iterator[Tensor]:
        if not self.shape:
            raise ShapeError(f"cannot iterate over the scalar {self.type}")
        return (self[row] for row in range(self.shape[0]))

    def __bool__(self) -> NoReturn:
        raise DTypeError(
            f"{self.type} has no value while the graph is built, so Python cannot branch on it",
            hint="use gr.where, and &, | and ~ in place of and, or and not",
        )

    def __neg__(self) -> Tensor:
        return ops.negative(self)

    def __pos__(self) -> Tensor:
        return self

    def __abs__(self) -> Tensor:
        return ops.abs(self)

    def __invert__(self) -> Tensor:
        return ops.logical_not(self)

    def __add__(self, other: TensorLike) -> Tensor:
        return ops.add(self, other)

    def __radd__(self, other: TensorLike) -> Tensor:
        return ops.add(other, self)

    def __sub__(self, other: TensorLike) -> Tensor:
        return ops.subtract(self, other)

    def __rsub__(self, other: TensorLike) -> Tensor:
        return ops.subtract(other, self)

    def __mul__(self, other: TensorLike) -> Tensor:
        return ops.multiply(self, other)

    def __rmul__(self, other: TensorLike) -> Tensor:
        return ops.multiply(other, self)

    def __truediv__(self, other: TensorLike) -> Tensor:
        return ops.divide(self, other)

    def __rtruediv__(self, other: TensorLike) -> Tensor:
        return ops.divide(other, self)

    def __floordiv__(self, other: TensorLike) -> Tensor:
        return ops.floor_divide(self, other)

    def __rfloordiv__(self, other: TensorLike) -> Tensor:
        return ops.floor_divide(other, self)

    def __mod__(self, other: TensorLike) -> Tensor:
        return ops.mod(self, other)

    def __rmod__(self, other: TensorLike) -> Tensor:
        return ops.mod(other, self)

    def __pow__(self, other: TensorLike) -> Tensor:
        return ops.power(self, other)

    def __rpow__(self, other: TensorLike) -> Tensor:
        return ops.power(other, self)

    def __matmul__(self, other: TensorLike) -> Tensor:
        return ops.matmul(self, other)

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        return ops.matmul(other, self)

    def __and__(self, other: TensorLike) -> Tensor:
        return ops.logical_and(self, other)

    def __rand__(self, other: TensorLike) -> Tensor:
        return ops.logical_and(other, self)

    def __or__(self, other: TensorLike) -> Tensor:
        return ops.logical_or(self, other)

    def __ror__(self, other: TensorLike) -> Tensor:
        return ops.logical_or(other, self)

    def __xor__(self, other: TensorLike) -> Tensor:
        return ops.logical_xor(self, other)

    def __rxor__(self, other: TensorLike) -> Tensor:
        return ops.logical_xor(other, self)

    def __lt__(self, other: TensorLike) -> Tensor:
        return ops.less(self, other)

    def __le__(self, other: TensorLike) -> Tensor:
        return ops.less_equal(self, other)

    def __gt__(self, other: TensorLike) -> Tensor:
        return ops.greater(self, other)

    def __ge__(self, other: TensorLike) -> Tensor:
        return ops.greater_equal(self, other)

    def __repr__(self) -> str:
        return f"<Tensor {self.describe()}>"

    def describe(self) -> str:
        """How a message refers to this tensor."""
        return f"{repr(self.name) if self.name else f'the result of {self.op.kind}'} ({self.type})"


TensorLike: TypeAlias = Tensor | Array | np.generic | float | Symbolic | Sequence[Any]


def _unpack(arguments: tuple[Any, ...]) -> Any:
    """Accept both `f(2, 3)` and `f((2, 3))`."""
    if len(arguments) == 1 and isinstance(arguments[0], tuple | list | np.ndarray):
        return arguments[0]
    return arguments
