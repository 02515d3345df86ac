"""The mask that keeps exact zeros in tiled convolutions.

A tile mixes the cells of several windows and relies on them to cancel. An output whose own window
is zero is thus left with its neighbours' rounding error, which is enough to open a ReLU.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gradir import ops
from gradir.ir import BOOL, Composite, Constant, Dim, Tensor, TensorType, product
from gradir.ops.activation import Relu
from gradir.ops.arithmetic import Mul
from gradir.ops.blocking import Reblock
from gradir.ops.elementwise import Where
from gradir.ops.pooling import MaxPool
from gradir.ops.products import MatMul
from gradir.ops.shape import Reshape, Transpose
from gradir.ops.slicing import Pad, Slice
from gradir.passes.forms.sliding import POINT, slide, slide_back
from gradir.passes.forms.tiles import TiledAxis


def nonzero_outputs(x: Tensor, axes: tuple[TiledAxis, ...], *, is_transposed: bool) -> Tensor:
    """For a pixel-major image, (*space, N, C), the mask (*space, N) of its convolution."""
    return NonzeroWindows(axes, is_transposed)(PixelNorms(not _is_never_negative(x))(x))


@dataclass(frozen=True)
class PixelNorms(Composite):
    """The sum of magnitudes over the last axis. Unlike a sum of squares, it cannot underflow."""

    is_signed: bool

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(x.shape[:-1])

    def expand(self, x: Tensor) -> Tensor:
        # This product is several times faster than onnxruntime's ReduceL1.
        *pixels, channels = x.shape
        rows = (abs(x) if self.is_signed else x).reshape(product(pixels), channels)
        return MatMul(transpose_b=True)(ops.ones((1, channels), x.dtype), rows).reshape(pixels)


@dataclass(frozen=True)
class NonzeroWindows(Composite):
    """Whether the window of each output holds a norm other than 0. A NaN counts as one."""

    axes: tuple[TiledAxis, ...]
    is_transposed: bool

    def infer(self, norms: TensorType) -> TensorType:
        return TensorType(BOOL, (*map(self._result_size, self.axes), norms.shape[-1]))

    def expand(self, norms: Tensor) -> Tensor:
        # Sums, since a max-pool may pass over a NaN.
        for index, axis in enumerate(self.axes):
            before, (size, *after) = norms.shape[:index], norms.shape[index:]
            ones, count = np.ones((1, axis.kernel)), self._result_size(axis)
            lines = norms.reshape(product(before), 1, size, product(after))
            if self.is_transposed:
                lines = slide_back(ones, lines, axis.output_window, count)
            else:
                lines = slide(
                    ones,
                    lines.reshape(1, 1, product(before), *lines.shape[2:]),
                    [POINT, axis.output_window],
                )
            norms = lines.reshape(*before, count, *after)
        return norms.astype(BOOL)

    def _result_size(self, axis: TiledAxis) -> Dim:
        return axis.read_size if self.is_transposed else axis.written_size


def _is_never_negative(x: Tensor) -> bool:
    """Whether `x` is provably a ReLU's result that has only been moved, masked or scaled."""
    pending, seen = [x], {x}
    while pending:
        match pending.pop():
            case Tensor(Relu()):
                continue
            case Tensor(Constant(value)) if (value >= 0).all():
                continue
            case Tensor(Where(), [_, *operands]) | Tensor(
                Transpose() | Reshape() | Reblock() | Pad() | Slice() | MaxPool() | Mul(),
                [*operands],
            ):
                pending += set(operands) - seen
                seen.update(operands)
            case _:
                return False
    return True
