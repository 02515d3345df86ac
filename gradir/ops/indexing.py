"""NumPy's indexing syntax, in terms of slices and gathers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradir.ir import Dim, ShapeError, Symbolic, Tensor, as_dim, ceil_divide, product
from gradir.ir.dims import is_negative
from gradir.ops.creation import constant
from gradir.ops.elementwise import where
from gradir.ops.gather import checked_indices, take
from gradir.ops.shape import expand_dims, squeeze, transpose
from gradir.ops.slicing import Slice, flip


def getitem(x: Tensor, index: Any) -> Tensor:
    """`x[index]`, with integers, dims, slices, None, ... and integer arrays or tensors.

    Bounds on an axis of symbolic size are not clamped; they are checked once it is known.
    """
    given = index if isinstance(index, tuple) else (index,)
    items = _spell_out(given, x)
    x = expand_dims(x, [axis for axis, item in enumerate(items) if item is None])
    items = [slice(None) if item is None else item for item in items]
    picked = [axis for axis, item in enumerate(items) if not isinstance(item, slice)]
    if all(_is_scalar(items[axis]) for axis in picked):
        return squeeze(_slice(x, items), picked)
    sliced = _slice(x, [item if isinstance(item, slice) else slice(None) for item in items])
    written = [position for position, item in enumerate(given) if not _is_basic(item)]
    adjacent = written[-1] - written[0] + 1 == len(written)
    return _gather(sliced, {axis: items[axis] for axis in picked}, picked[0] if adjacent else 0)


def _is_basic(item: object) -> bool:
    return item is None or item is Ellipsis or isinstance(item, slice)


def _is_scalar(item: object) -> bool:
    return isinstance(item, int | np.integer | Symbolic) and not isinstance(item, bool)


def _spell_out(items: tuple[Any, ...], x: Tensor) -> list[Any]:
    """One item for each axis, old or new."""
    dots = [position for position, item in enumerate(items) if item is Ellipsis]
    missing = x.ndim - sum(item is not None and item is not Ellipsis for item in items)
    if missing < 0 or len(dots) > 1:
        raise ShapeError(f"too many indices for {x.type}")
    at = dots[0] if dots else len(items)
    return [*items[:at], *[slice(None)] * missing, *items[at + 1 :]]


def _slice(x: Tensor, items: list[Any]) -> Tensor:
    if not items:
        return x
    spans = [_span(item, x, axis) for axis, item in enumerate(items)]
    starts, sizes, steps = zip(*spans, strict=True)
    if sizes != x.shape:
        x = Slice(starts, sizes, tuple(map(abs, steps)))(x)
    return flip(x, [axis for axis, step in enumerate(steps) if step < 0])


def _span(item: Any, x: Tensor, axis: int) -> tuple[Dim, Dim, int]:
    """The lowest index, the count and the signed step of what `item` selects."""
    length = x.shape[axis]

    def position(bound: Any, default: Dim = 0) -> Dim:
        dim = default if bound is None else as_dim(bound)
        return dim + length if bound is not None and is_negative(dim) else dim

    if not isinstance(item, slice):
        if is_negative(position(item)) or is_negative(length - 1 - position(item)):
            raise ShapeError(f"index {item} is out of range for axis {axis} of {x.type}")
        return position(item), 1, 1
    step = 1 if item.step is None else int(item.step)
    if step == 0:
        raise ShapeError("a slice's step cannot be 0")
    first: Dim
    count: Dim
    if not any(isinstance(dim, Symbolic) for dim in (length, item.start, item.stop)):
        start, stop = (None if b is None else int(as_dim(b)) for b in (item.start, item.stop))
        selected = range(length)[start:stop:step]
        first, count = selected.start, len(selected)
    elif step > 0:
        first = position(item.start)
        count = ceil_divide(position(item.stop, length) - first, step)
    else:
        first = position(item.start, length - 1)
        count = ceil_divide(first - position(item.stop, -1), -step)
    if count == 0 or is_negative(count):
        return 0, 0, 1
    return (first if step > 0 else first + (count - 1) * step), count, step


def _gather(x: Tensor, indices: dict[int, Any], position: int) -> Tensor:
    """Index several axes at once; the indices' common shape goes to `position`."""
    tensors = {axis: checked_indices(item, x, axis) for axis, item in indices.items()}
    if len(tensors) == 1:
        return take(x, tensors[position], position)
    flat = flat_index(list(tensors.values()), [x.shape[axis] for axis in tensors])
    others = [axis for axis in range(x.ndim) if axis not in tensors]
    sizes = [x.shape[axis] for axis in others]
    sizes.insert(position, product(x.shape[axis] for axis in tensors))
    merged = transpose(x, [*others[:position], *tensors, *others[position:]]).reshape(sizes)
    return take(merged, flat, position)


def flat_index(indices: Sequence[Tensor], sizes: Sequence[Dim]) -> Tensor:
    """Positions along several axes, which broadcast, as positions in those axes merged.

    One that is outside its own axis ends up outside the merged one, not in the next row.
    """
    if len(indices) == 1:
        return indices[0]
    flat, inside = constant(0), constant(True)
    for index, size in zip(indices, sizes, strict=True):
        flat = flat * size + where(index < 0, index + size, index)
        inside = inside & (index >= -size) & (index < size)
    return where(inside, flat, product(sizes))
