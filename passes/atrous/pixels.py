"""Which ops do not care where a pixel sits, so that they work on blocked images too."""

from __future__ import annotations

from dataclasses import dataclass

from gradir.ir import BOOL, Node, Op, Shape, Tensor
from gradir.ops.activation import AlongAxis
from gradir.ops.arithmetic import Abs
from gradir.ops.convolution import ConvFilterGradient, Convolution
from gradir.ops.elementwise import Elementwise
from gradir.ops.normalization import Normalization
from gradir.ops.reduction import Max, Reduction, Sum
from gradir.ops.shape import Transpose, pick
from gradir.ops.slicing import Concat, Slice, replace_at
from gradir.passes.layout.regions import Frame


@dataclass(frozen=True)
class PixelAxes:
    """The axes of a tensor that tell its pixels apart."""

    batch: int
    space: tuple[int, ...]

    @classmethod
    def of(cls, frame: Frame) -> PixelAxes:
        """In a frame that numbers the axes as a convolution does."""
        return cls(frame.index(0), tuple(map(frame.index, range(2, len(frame)))))

    @property
    def all(self) -> tuple[int, ...]:
        return (self.batch, *self.space)

    def extent(self, x: Tensor) -> Shape:
        return pick(x.shape, self.all)

    def with_extent(self, shape: Shape, extent: Shape) -> Shape:
        for axis, dim in zip(self.all, extent, strict=True):
            shape = replace_at(shape, axis, dim)
        return shape

    def transposed(self, order: tuple[int, ...]) -> PixelAxes:
        return PixelAxes(order.index(self.batch), tuple(map(order.index, self.space)))


def pixel_operands(node: Node, axes: PixelAxes) -> list[int]:
    """The positions of the operands that are not the same for every pixel."""
    if isinstance(node.op, Convolution):
        return [0, 1] if isinstance(node.op, ConvFilterGradient) else [0]
    if isinstance(node.op, Transpose):
        return [0]
    ndim = node.outputs[0].ndim
    shapes = [(1,) * (ndim - x.ndim) + x.shape for x in node.inputs]
    return [index for index, shape in enumerate(shapes) if set(pick(shape, axes.all)) != {1}]


def maps_pixels(node: Node, axes: PixelAxes) -> bool:
    """Whether each pixel of the result comes from the same pixel of the operands, or from none."""
    # The alignment padding holds arbitrary values, and an integer division by 0 would fail.
    if not all(x.type.is_float or x.dtype == BOOL for x in node.inputs + node.outputs):
        return False
    match node.op:
        case Elementwise() | Transpose():
            return True
        case AlongAxis(axis) | Concat(axis):
            return axis not in axes.all
        case Reduction(reduced) | Normalization(reduced):
            return set(reduced).isdisjoint(axes.all)
        case Slice():
            return axes.extent(node.inputs[0]) == axes.extent(node.outputs[0])
    return False


def sums_pixels(node: Node, axes: PixelAxes) -> bool:
    """Whether all pixels are added up, or otherwise reduced so that zeros do not count."""
    match node.op, node.inputs:
        case (Sum(reduced), _) | (Max(reduced), [Tensor(Abs())]):
            return set(axes.all) <= set(reduced)
    return False


def resized(op: Op, axes: PixelAxes, extent: Shape) -> Op:
    """An op that maps or sums pixels, for images of another batch and size."""
    if isinstance(op, Slice):
        return Slice(op.starts, axes.with_extent(op.sizes, extent), op.steps)
    return op
