"""Brings an array, as people save it, into the shape of an input, where only one way is right."""

from __future__ import annotations

import warnings
from itertools import combinations

import numpy as np

from gradir.ir import Array, Shape, Tensor
from gradir.ir.errors import FeedError
from gradir.tools.commands.objective import LABELS

_BRIGHTEST = 1
_SAMPLED_BYTES = 2**20  # the array may be larger than the memory


def holds_numbers(array: Array) -> bool:
    return array.dtype.kind in "biuf"


def fits(name: str, wanted: Tensor, array: Array) -> bool:
    """Whether `array` could be meant for the input. Its first axis may hold any number of rows."""
    if not holds_numbers(array):
        return False
    is_whole = (
        wanted.type.is_float
        or array.dtype.kind != "f"
        or bool((array[:64] % 1 == 0).all() if array.ndim else True)
    )
    return (
        is_whole and len(_arrangements(_as_indices(name, wanted, array).shape, wanted.shape)) == 1
    )


def fit(name: str, wanted: Tensor, key: str, array: Array) -> Array:
    """`array` with axes of size 1 added or removed, and one-hot labels as indices.

    Its element type stays, and is converted batch by batch.
    """
    label = f"the array {key!r} of shape {array.shape}"
    if not holds_numbers(array):
        hint = "number the classes from 0" if name == LABELS else ""
        held = "pickled Python objects" if array.dtype.hasobject else array.dtype
        raise FeedError(f"{label} must hold numbers, but holds {held}", hint=hint)
    array = _as_indices(name, wanted, array)
    shapes = _arrangements(array.shape, wanted.shape)
    if len(shapes) != 1:
        cause = "fits in several ways into" if shapes else "does not fit"
        hint = _advice(name, array.shape, wanted.shape)
        raise FeedError(f"{label} {cause} input {name!r} ({wanted.type})", hint=hint)
    is_bytes = wanted.type.is_float and array.dtype == np.uint8
    if is_bytes and (top := array.flat[:_SAMPLED_BYTES].max(initial=0)) > _BRIGHTEST:
        cause = f"{key!r} holds bytes such as {top}, which are used as they are"
        warnings.warn(f"{cause}; if the model expects 0 to 1, scale them first", stacklevel=2)
    return array.reshape(shapes.pop())


def _as_indices(name: str, wanted: Tensor, array: Array) -> Array:
    if name != LABELS or array.ndim != wanted.ndim + 1 or _arrangements(array.shape, wanted.shape):
        return array
    if array.size and np.isin(array, (0, 1)).all():
        for axis in (-1, min(1, wanted.ndim)):
            if (array.sum(axis) == 1).all():
                return np.asarray(array.argmax(axis))
    return array


def _arrangements(shape: tuple[int, ...], wanted: Shape) -> set[tuple[int, ...]]:
    """The shapes that fit and differ from `shape` only by axes of size 1. Rows stay rows."""
    extra = len(shape) - len(wanted)
    if extra >= 0:
        ones = [axis for axis, size in enumerate(shape) if size == 1 and (axis or not wanted)]
        options = [
            tuple(size for axis, size in enumerate(shape) if axis not in dropped)
            for dropped in combinations(ones, extra)
        ]
        if (
            not extra
            and not _agree(shape, wanted)
            and _without_ones(shape[1:]) == _without_ones(wanted[1:])
        ):
            options = [(*shape[:1], *map(int, wanted[1:]))]  # one channel, first or last
    else:
        ones = [axis for axis, dim in enumerate(wanted) if dim == 1 and axis]
        places = [*combinations(ones, -extra), *((0, *c) for c in combinations(ones, -extra - 1))]
        options = [_with_ones(shape, added) for added in places]
    found = [option for option in options if _agree(option, wanted)]
    return {option for option in found if option[:1] == shape[:1]} or set(found)


def _agree(shape: tuple[int, ...], wanted: Shape) -> bool:
    pairs = zip(shape[1:], wanted[1:], strict=True)
    return all(size == dim or not isinstance(dim, int) for size, dim in pairs)


def _with_ones(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, ...]:
    sizes = iter(shape)
    return tuple(1 if axis in axes else next(sizes) for axis in range(len(shape) + len(axes)))


def _without_ones(shape: Shape) -> Shape:
    return tuple(dim for dim in shape if dim != 1)


def _advice(name: str, shape: tuple[int, ...], wanted: Shape) -> str:
    if name == LABELS:
        return "labels are one class index, or one row of zeros with a single 1, for each example"
    if len(shape) == len(wanted) > 2:
        if _agree((shape[0], shape[-1], *shape[1:-1]), wanted):
            return "its channels seem to be last: save numpy.moveaxis(array, -1, 1)"
        if _agree((shape[0], *shape[2:], shape[1]), wanted):
            return "its channels seem to be first: save numpy.moveaxis(array, 1, -1)"
    fixed = [dim for dim in wanted[1:] if isinstance(dim, int)]
    if len(fixed) == len(wanted) - 1 and np.prod(shape[1:]) == np.prod(fixed):
        return f"if its order is right, save array.reshape{(-1, *fixed)}"
    return ""
