"""Reading an axis at fractional positions, from which images are resized."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from gradir.ir import (
    FLOAT32,
    INT64,
    Composite,
    Dim,
    DType,
    Emitter,
    ShapeError,
    Tensor,
    TensorType,
    Trait,
    ceil_divide,
    product,
    register_batching,
    register_gradient,
    require_choice,
)
from gradir.ir.dims import is_negative, max_dim
from gradir.ops.accumulation import cumsum
from gradir.ops.arithmetic import abs, clip, floor, maximum
from gradir.ops.batch_axis import all_mapped, along_next_axes, merge_examples
from gradir.ops.creation import arange, constant
from gradir.ops.elementwise import equal, where
from gradir.ops.gather import ScatterAdd, take
from gradir.ops.products import MatMul
from gradir.ops.shape import broadcast_to, moveaxis
from gradir.ops.slicing import pad_or_crop, replace_at

ALIGNMENTS = ("half_pixel", "align_corners", "asymmetric")
_MOST_UNROLLED_TAPS = 4
_SHORTEST_ROW = 128
"""Below this, a product for each row costs more than transposing to make the rows longer."""


@dataclass(frozen=True)
class Resample(Composite):
    """Along `axis`, cell i of the result is the sum over t of weights[i, t] * x[first[i] + t].

    A cell whose weight is 0 is not read, so it may be NaN or lie outside the axis.
    """

    traits = Trait.FINITE_AT_ZERO
    axis: int
    readers: Dim | None = None
    """If `first` never falls: the most rows of weights that cover one cell. The gradient is then a
    `Resample` too, and no scatter."""

    def infer(self, x: TensorType, first: TensorType, weights: TensorType) -> TensorType:
        if weights.shape[:-1] != first.shape or weights.dtype != x.dtype:
            raise ShapeError(f"cannot resample {x} from the cells {first} with weights {weights}")
        return x.with_shape(replace_at(x.shape, self.axis, first.shape[0]))

    def expand(self, x: Tensor, first: Tensor, weights: Tensor) -> Tensor:
        cells = clip(_windows(first, weights), 0, x.shape[self.axis] - 1)

        def terms(cells: Tensor, weights: Tensor) -> Tensor:
            weights = weights.reshape(*weights.shape, *[1] * (x.ndim - 1 - self.axis))
            return where(equal(weights, 0), 0, take(x, cells, self.axis) * weights)

        taps = weights.shape[1]
        if isinstance(taps, int) and taps <= _MOST_UNROLLED_TAPS:
            return reduce(add, (terms(cells[:, t], weights[:, t]) for t in range(taps)))
        return terms(cells, weights).sum(self.axis + 1)

    def to_onnx(self, emit: Emitter, *operands: str) -> str:
        return emit.inline(self._by_rows, *operands)

    def _by_rows(self, x: Tensor, first: Tensor, weights: Tensor) -> Tensor:
        """A gather and a product. onnxruntime selects slowly, so idle taps read a row of zeros."""
        (new, taps), old = weights.shape, x.shape[self.axis]
        cells = where(equal(weights, 0), old, _windows(first, weights))

        def mix(rows: Tensor) -> Tensor:
            windows = take(pad_or_crop(rows, [(0, 0), (0, 1), (0, 0)]), cells, 1)
            return MatMul()(weights.reshape(new, 1, taps), windows)

        return along_rows(x, self.axis, new, mix)


def along_rows(x: Tensor, axis: int, new: Dim, mix: Callable[[Tensor], Tensor]) -> Tensor:
    """`x` with `new` cells along `axis`, by a function of (batch, cells, row) with long rows."""
    before, old, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    batch, row = product(before), product(after)
    rows = x.reshape(batch, old, row)
    if not is_negative(row - _SHORTEST_ROW):
        return mix(rows).reshape(*before, new, *after)
    mixed = mix(moveaxis(rows, 1, 0).reshape(1, old, batch * row)).reshape(new, batch, row)
    return moveaxis(mixed, 0, 1).reshape(*before, new, *after)


@register_gradient(Resample, linear=True)
def _resample_gradient(
    op: Resample,
    g: Tensor,
    y: Tensor,
    x: Tensor,
    first: Tensor,
    weights: Tensor,
    *,
    wanted: Sequence[bool],
) -> tuple[Tensor, None, Tensor | None]:
    old = x.shape[op.axis]
    cells, rows = clip(_windows(first, weights), 0, old - 1), moveaxis(g, op.axis, -1)[..., None]
    by_weights = None
    if wanted[2]:
        products = take(moveaxis(x, op.axis, -1), cells, -1) * rows
        by_weights = products.sum(range(x.ndim - 1))
    if op.readers is not None:
        return Resample(op.axis)(g, *_transposed(first, weights, old, op.readers)), None, by_weights
    parts = where(equal(weights, 0), 0, rows * weights).reshape(*rows.shape[:-2], weights.size)
    spread = ScatterAdd(x.ndim - 1, old)(parts, broadcast_to(cells.reshape(-1), parts.shape))
    return moveaxis(spread, -1, op.axis), None, by_weights


@register_batching(Resample)
def _batch_resample(op: Resample, *operands: Tensor, mapped: Sequence[bool]) -> Tensor:
    if not any(mapped[1:]):
        return along_next_axes(op)(*operands)
    # Examples with weights of their own are laid end to end along the axis.
    x, first, weights = all_mapped(operands, mapped)
    (count, new), axis, shape = first.shape, op.axis, x.shape[1:]
    joined = moveaxis(x, 0, axis).reshape(replace_at(shape, axis, count * shape[axis]))
    first = first + arange(count)[:, None] * shape[axis]
    y = Resample(axis)(joined, merge_examples(first), merge_examples(weights))
    return moveaxis(y.reshape(*shape[:axis], count, new, *shape[axis + 1 :]), axis, 0)


def _windows(first: Tensor, weights: Tensor) -> Tensor:
    """The cell that each weight belongs to."""
    return first[:, None] + arange(weights.shape[1])


def _transposed(first: Tensor, weights: Tensor, old: Dim, readers: Dim) -> tuple[Tensor, Tensor]:
    """For each old cell, the first new one whose window reaches it, and the weights from there."""
    new, taps = weights.shape
    ends = clip(first + taps, 0, old)
    ones = first * 0 + 1  # a broadcast would not be folded
    starts = cumsum(ScatterAdd(0, old + 1)(ones, ends), 0)[:old]
    rows = starts[:, None] + arange(readers)
    inside = clip(rows, 0, new - 1)
    places = arange(old)[:, None] - take(first, inside)
    found = take(weights, inside * taps + clip(places, 0, taps - 1))
    return starts, where((rows < new) & (places >= 0), found, 0)


def resample(
    x: Tensor,
    axis: int,
    positions: Tensor,
    kernel: Callable[[Tensor], Tensor],
    reach: Dim,
    *,
    is_even: bool = True,
    repeat_ends: bool = True,
) -> Tensor:
    """For each position, a weighted mean of the cells within `reach` of it along `axis`.

    `kernel` gives the weight for a distance. Beyond the ends the last cells repeat, or else count
    for nothing. `is_even` says that the positions rise in equal steps across the whole axis.
    """
    old, new, taps = x.shape[axis], positions.shape[0], 2 * reach
    first = floor(positions).astype(INT64) + (1 - reach)
    cells = first[:, None] + arange(taps)
    weights = kernel(abs(cells.astype(positions.dtype) - positions[:, None]))
    before, after = cells < 0, cells >= old
    if repeat_ends:
        for end, beyond in ((0, before), (old - 1, after)):
            moved = where(beyond, weights, 0).sum(1, keepdims=True)
            weights = weights + where(equal(cells, end), moved, 0)
    weights = where(before | after, 0, weights)
    total = weights.sum(1, keepdims=True)
    weights = (weights / where(equal(total, 0), 1, total)).astype(x.dtype)
    readers = ceil_divide(taps * (new + 1), max_dim(old - 1, 1)) + 1 if is_even else None
    return Resample(axis, readers)(x, first, weights)


def triangle(distance: Tensor) -> Tensor:
    """The kernel of linear interpolation."""
    return maximum(1 - distance, 0)


def interpolate(x: Tensor, axis: int, positions: Tensor, *, antialias: bool = False) -> Tensor:
    """Linear interpolation along `axis` at `source_positions`. Beyond its ends, cells repeat.

    With `antialias`, a shrinking axis widens the triangle of weights so that every cell counts.
    """
    if not antialias:
        return resample(x, axis, positions, triangle, 1)
    old, new = x.shape[axis], positions.shape[0]
    width = maximum(constant(old, positions.dtype) / new, 1)
    reach = ceil_divide(old, new)
    return resample(x, axis, positions, lambda d: triangle(d / width), reach, repeat_ends=False)


def source_positions(old: Dim, new: Dim, alignment: str, dtype: DType = FLOAT32) -> Tensor:
    """Where each of `new` cells lies among `old` ones. One that is on a cell is so exactly."""
    require_choice("alignment", alignment, ALIGNMENTS)
    cells = arange(new).astype(dtype)
    if alignment == "align_corners":
        return cells * (old - 1) / max_dim(new - 1, 1)
    return (cells + 0.5) * old / new - 0.5 if alignment == "half_pixel" else cells * old / new


def cheapest_order(changes: Iterable[tuple[int, Dim, Dim]]) -> list[tuple[int, Dim, Dim]]:
    """Triples (axis, old size, new size), so that the first axes are done at the largest sizes.

    Those move whole rows, where the last move single elements.
    """
    ordered = sorted(changes, key=lambda change: change[0])
    shrinking = [(axis, old, new) for axis, old, new in ordered if is_negative(new - old)]
    return shrinking + [change for change in reversed(ordered) if change not in shrinking]


def take_nearest(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    """The cells at float `positions`, which are rounded down and kept within the axis."""
    return take(x, clip(positions, 0, x.shape[axis] - 1).astype(INT64), axis)
