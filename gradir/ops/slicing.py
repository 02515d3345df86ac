"""Slices, padding and concatenation, which are each other's gradients."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from gradir.ir import (
    INDEX_MAP,
    INT64,
    Array,
    Axes,
    Dim,
    Emitter,
    Indices,
    Op,
    Operand,
    Scalar,
    Shape,
    ShapeError,
    Tensor,
    TensorLike,
    TensorType,
    Trait,
    as_dim,
    register_batching,
    register_gradient,
)
from gradir.ir.dims import is_negative, max_dim
from gradir.ir.scalars import not_negative, select
from gradir.ir.types import common_dtype, normalize_axes, normalize_axis
from gradir.ops.creation import as_operands, as_tensor
from gradir.ops.elementwise import where
from gradir.ops.shape import expand_dims, ones

Pads: TypeAlias = tuple[tuple[Dim, Dim], ...]
BEYOND_ANY_AXIS = 2**40
_MOST_FUSED_PARTS = 8
"""A fused concatenation reads every part for each element."""


@dataclass(frozen=True)
class Slice(Op):
    """Along each axis, `sizes` elements from `starts` on, `steps` apart. Never out of range."""

    traits = INDEX_MAP
    starts: Shape
    sizes: Shape
    steps: tuple[int, ...]

    @property
    def stops(self) -> Shape:
        spans = zip(self.starts, self.sizes, self.steps, strict=True)
        return tuple(start + (n - 1) * step + 1 if n != 0 else start for start, n, step in spans)

    def infer(self, x: TensorType) -> TensorType:
        spans = zip(self.starts, self.sizes, self.stops, x.shape, strict=True)
        for axis, (start, size, stop, dim) in enumerate(spans):
            if size != 0 and any(map(is_negative, [start, size, dim - stop])):
                raise ShapeError(f"cannot take {start}:{stop} from axis {axis} of {x}")
        return x.with_shape(self.sizes)

    def evaluate(self, x: Array) -> Array:
        return x[tuple(map(slice, self.starts, self.stops, self.steps))]

    def element(self, index: Indices, x: Operand) -> Scalar:
        axes = zip(index, self.starts, self.steps, strict=True)
        return x[(i * step + start for i, start, step in axes)]

    def to_onnx(self, emit: Emitter, x: str) -> str:
        shape = emit.type_of(x).shape
        axes = [axis for axis, dim in enumerate(shape) if self.sizes[axis] != dim]
        columns = [self.starts, self.stops, range(len(shape)), self.steps]
        arguments = [emit.sizes(column[axis] for axis in axes) for column in columns]
        return emit.node("Slice", x, *arguments) if axes else x


@register_gradient(Slice, linear=True)
def _slice_gradient(op: Slice, g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
    for axis, step in enumerate(op.steps):
        g = _follow_with_zeros(g, axis, step - 1)
    spans = zip(op.starts, g.shape, x.shape, strict=True)
    return (pad_or_crop(g, [(start, dim - start - size) for start, size, dim in spans]),)


@register_batching(Slice)
def _batch_slice(op: Slice, x: Tensor) -> Tensor:
    return Slice((0, *op.starts), (x.shape[0], *op.sizes), (1, *op.steps))(x)


@dataclass(frozen=True)
class Pad(Op):
    """Zeros before and after each axis. A negative amount removes elements."""

    traits = INDEX_MAP
    pads: Pads

    def infer(self, x: TensorType) -> TensorType:
        pairs = zip(x.shape, self.pads, strict=True)
        result = x.with_shape(dim + before + after for dim, (before, after) in pairs)
        if any(map(is_negative, result.shape)):
            raise ShapeError(f"cannot pad {x} by {self.pads}: that removes more than there is")
        return result

    def evaluate(self, x: Array) -> Array:
        pads = np.array(self.pads)
        padded = np.pad(x, np.maximum(pads, 0))
        cuts = zip(np.maximum(-pads, 0), padded.shape, strict=True)
        return padded[tuple(slice(before, size - after) for (before, after), size in cuts)]

    def element(self, index: Indices, x: Operand) -> Scalar:
        return x.padded(i - before for i, (before, _) in zip(index, self.pads, strict=True))

    def to_onnx(self, emit: Emitter, x: str) -> str:
        # Growing comes first, because a crop may reach into the padding of the other side.
        amounts = [pair[side] for side in (0, 1) for pair in self.pads]
        grow = [max_dim(amount, 0) for amount in amounts]
        crop = [amount - grown for amount, grown in zip(amounts, grow, strict=True)]
        if any(amount != 0 for amount in grow):
            x = emit.node("Pad", x, emit.sizes(grow))
        if all(amount == 0 for amount in crop):
            return x
        # A negative stop counts from the end, but 0 does not; so a stop of 0 becomes a huge one.
        starts, ends = crop[: len(self.pads)], crop[len(self.pads) :]
        stops = [end + max_dim(end + 1, 0) * BEYOND_ANY_AXIS for end in ends]
        return emit.node("Slice", x, emit.sizes(-start for start in starts), emit.sizes(stops))


@register_gradient(Pad, linear=True)
def _pad_gradient(op: Pad, g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
    return (pad_or_crop(g, [(-before, -after) for before, after in op.pads]),)


@register_batching(Pad)
def _batch_pad(op: Pad, x: Tensor) -> Tensor:
    return Pad(((0, 0), *op.pads))(x)


@dataclass(frozen=True)
class Flip(Op):
    traits = INDEX_MAP | Trait.ALONG_AXES
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        return x

    def evaluate(self, x: Array) -> Array:
        return np.flip(x, self.axes)

    def element(self, index: Indices, x: Operand) -> Scalar:
        return x[(x.shape[a] - 1 - i if a in self.axes else i for a, i in enumerate(index))]

    def to_onnx(self, emit: Emitter, x: str) -> str:
        backwards = emit.sizes([-1] * len(self.axes))
        beyond_first = emit.sizes([np.iinfo(INT64).min] * len(self.axes))
        return emit.node("Slice", x, backwards, beyond_first, emit.sizes(self.axes), backwards)


@register_gradient(Flip, linear=True)
def _flip_gradient(op: Flip, g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
    return (op(g),)


@dataclass(frozen=True)
class Concat(Op):
    traits = INDEX_MAP | Trait.ALONG_AXES
    axis: int

    def infer(self, *parts: TensorType) -> TensorType:
        first = parts[0]
        common_dtype("concatenate", *parts)
        for part in parts:
            if replace_at(part.shape, self.axis, 0) != replace_at(first.shape, self.axis, 0):
                raise ShapeError(
                    f"cannot concatenate {first} and {part} along axis {self.axis}: "
                    "their other sizes differ"
                )
        length = sum(part.shape[self.axis] for part in parts)
        return first.with_shape(replace_at(first.shape, self.axis, length))

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def element(self, index: Indices, *parts: Operand) -> Scalar:
        position, result = index[self.axis], None
        for part in parts:
            size = part.shape[self.axis]
            value = part[replace_at(index, self.axis, position.confined(size))]
            result = value if result is None else select(not_negative(position), value, result)
            position -= size
        assert result is not None
        return result

    def is_fusible(self, *parts: TensorType) -> bool:
        return len(parts) <= _MOST_FUSED_PARTS

    def to_onnx(self, emit: Emitter, *parts: str) -> str:
        return emit.node("Concat", *parts, axis=self.axis)


@register_gradient(Concat, linear=True)
def _concat_gradient(op: Concat, g: Tensor, y: Tensor, *parts: Tensor) -> list[Tensor]:
    return split_by_sizes(g, [part.shape[op.axis] for part in parts], op.axis)


def replace_at(values: Sequence[Any], index: int, value: object) -> tuple[Any, ...]:
    return tuple(value if position == index else old for position, old in enumerate(values))


def slice_axis(x: Tensor, axis: int, start: Dim, size: Dim, step: int = 1) -> Tensor:
    """`size` elements along one axis."""
    starts, steps = replace_at([0] * x.ndim, axis, start), replace_at([1] * x.ndim, axis, step)
    return Slice(starts, replace_at(x.shape, axis, size), steps)(x)


def split_by_sizes(x: Tensor, sizes: Sequence[Dim], axis: int) -> list[Tensor]:
    starts = accumulate(sizes, initial=0)
    return [slice_axis(x, axis, start, size) for size, start in zip(sizes, starts, strict=False)]


def pad_or_crop(x: Tensor, pads: Iterable[tuple[Dim, Dim]]) -> Tensor:
    amounts = tuple(pads)
    return x if all(pair == (0, 0) for pair in amounts) else Pad(amounts)(x)


def pad(x: TensorLike, pad_width: Any, *, constant_values: float = 0) -> Tensor:
    """`x` with a constant around it. `pad_width` is a number, a pair, or a pair for each axis."""
    x = as_tensor(x)
    try:
        table = np.broadcast_to(np.array(pad_width, dtype=object), (x.ndim, 2))
    except ValueError:
        raise ShapeError(f"cannot pad {x.type} by {pad_width}: give a pair for each axis") from None
    pads = [(as_dim(before), as_dim(after)) for before, after in table]
    if any(is_negative(amount) for pair in pads for amount in pair):
        raise ShapeError(f"cannot pad by a negative amount: {pad_width}", hint="slice instead")
    if constant_values == 0:
        return pad_or_crop(x, pads)
    shape = [1 if pair == (0, 0) else dim for dim, pair in zip(x.shape, pads, strict=True)]
    return where(pad_or_crop(ones(shape), pads) > 0, pad_or_crop(x, pads), constant_values)


def flip(x: TensorLike, axis: Axes = None) -> Tensor:
    x = as_tensor(x)
    axes = tuple(sorted(normalize_axes(axis, x.ndim)))
    return Flip(axes)(x) if axes else x


def concatenate(tensors: Iterable[TensorLike], axis: int = 0) -> Tensor:
    parts = as_operands(*tensors)
    if not parts:
        raise ShapeError("cannot concatenate an empty list of tensors")
    return Concat(normalize_axis(axis, parts[0].ndim))(*parts)


def stack(tensors: Iterable[TensorLike], axis: int = 0) -> Tensor:
    return concatenate([expand_dims(part, axis) for part in as_operands(*tensors)], axis)


def split(x: TensorLike, indices_or_sections: int | Sequence[Dim], axis: int = 0) -> list[Tensor]:
    """`x` in that many equal parts, or cut at those indices."""
    x = as_tensor(x)
    axis = normalize_axis(axis, x.ndim)
    length = x.shape[axis]
    if isinstance(indices_or_sections, Sequence):
        cuts = [cut + length if is_negative(cut) else cut for cut in indices_or_sections]
        sizes = [stop - start for start, stop in zip([0, *cuts], [*cuts, length], strict=True)]
        return split_by_sizes(x, sizes, axis)
    count = int(indices_or_sections)
    if count < 1 or is_negative(-(length % count)):
        raise ShapeError(f"cannot split axis {axis} of {x.type} into {count} equal parts")
    size = length // count
    return split_by_sizes(x.reshape(replace_at(x.shape, axis, size * count)), [size] * count, axis)


def _follow_with_zeros(x: Tensor, axis: int, count: int) -> Tensor:
    """`x` with `count` zeros behind each element along `axis`."""
    if not count:
        return x
    pads = replace_at([(0, 0)] * (x.ndim + 1), axis + 1, (0, count))
    spread = pad_or_crop(expand_dims(x, axis + 1), pads)
    return spread.reshape(replace_at(x.shape, axis, x.shape[axis] * (count + 1)))
