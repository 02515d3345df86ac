"""Long rows for ops over channels-last data, where onnxruntime pays for each row that it starts."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gradir import ops
from gradir.ir import Composite, Tensor, TensorType, product, rewrites
from gradir.ops.arithmetic import Add, Div, Mul, Sub
from gradir.ops.elementwise import Elementwise
from gradir.ops.reduction import Sum

_ROW = 1024
_LEAST_ELEMENTS = 1 << 15
"""Below this, the added kernels cost more than they save."""


@dataclass(frozen=True)
class OverLongRows(Composite):
    """An elementwise op with a vector, which is repeated so that it meets `copies` rows at once."""

    op: Elementwise
    copies: int

    @property
    def kind(self) -> str:
        return self.op.kind

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        return self.op.infer(a, b)

    def expand(self, a: Tensor, b: Tensor) -> Tensor:
        width = min(int(a.size), int(b.size))

        def lengthened(x: Tensor) -> Tensor:
            if x.size == width:
                x = ops.broadcast_to(x.reshape(1, width), (self.copies, width))
            return x.reshape(-1, self.copies * width)

        return self.op(lengthened(a), lengthened(b)).reshape(self.infer(a.type, b.type).shape)


@dataclass(frozen=True)
class SumOfRows(Composite):
    """A sum over the first `count` axes, as products with ones. Two stages also round less."""

    count: int

    @property
    def kind(self) -> str:
        return "Sum"

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape((1,) * self.count + x.shape[self.count :])

    def expand(self, x: Tensor) -> Tensor:
        shape, width = self.infer(x.type).shape, int(product(x.shape[self.count :]))
        for row in (_copies(int(x.size), width) * width, width):
            if x.size != row:
                x = ops.ones((1, x.size // row), x.dtype) @ x.reshape(-1, row)
        return x.reshape(shape)


@rewrites(Add, Sub, Mul, Div)
def lengthen_broadcast(tensor: Tensor) -> Tensor | None:
    if not _is_large(tensor):
        return None
    small, large = sorted(tensor.inputs, key=lambda x: int(x.size))
    tail = tuple(np.trim_zeros(np.array(small.shape, int) - 1, "f") + 1)
    if not tail or large.size != tensor.size or tail != tensor.shape[-len(tail) :]:
        return None
    copies = _copies(int(tensor.size), int(small.size))
    assert isinstance(tensor.op, Elementwise)
    return OverLongRows(tensor.op, copies)(*tensor.inputs) if copies >= 8 else None


@rewrites(Sum)
def multiply_by_ones(tensor: Tensor) -> Tensor | None:
    (x,) = tensor.inputs
    count = next((axis for axis, dim in enumerate(tensor.shape) if dim != 1), tensor.ndim)
    if not x.type.is_static or x.dtype != np.float32 or int(x.size) < _LEAST_ELEMENTS // 16:
        return None
    is_leading = 0 < count < x.ndim and x.shape[count:] == tensor.shape[count:]
    return SumOfRows(count)(x) if is_leading else None


def _is_large(x: Tensor) -> bool:
    return x.dtype == np.float32 and x.type.is_static and int(x.size) >= _LEAST_ELEMENTS


def _copies(elements: int, width: int) -> int:
    """The most rows that divide the tensor evenly and together make one of a good length."""
    rows = elements // width
    return next(n for n in range(max(_ROW // width, 1), 0, -1) if rows % n == 0)


RULES = (lengthen_broadcast, multiply_by_ones)
