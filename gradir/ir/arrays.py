"""Frozen arrays: read-only values that nothing can change, and that graphs therefore share."""

from __future__ import annotations

import math
import mmap
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike

from gradir.ir.mapped import require_unchanged
from gradir.ir.types import Array, DType

_ALIGNMENT = 64  # a cache line; NumPy promises less, which slows vector code
_BLOCK_BYTES = 4 << 20
_frozen: WeakValueDictionary[int, Array] = WeakValueDictionary()
"""By id. A read-only array of the user's is not enough, as it may be a view of a writable one."""


def freeze(array: Array) -> Array:
    """The array itself, read-only from now on. Nobody else may hold it, or its memory."""
    for each in (array, _owner(array)):
        each.flags.writeable = False
    _frozen[id(_owner(array))] = _owner(array)
    return array


def frozen_copy(value: ArrayLike) -> Array:
    """A read-only array that later changes by the caller do not reach. A frozen one is shared."""
    return freeze(np.array(value, order="C", copy=None if _is_frozen(value) else True))


def aligned_empty(shape: tuple[int, ...], dtype: DType) -> Array:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def blocks(array: Array) -> Iterator[Array]:
    """The elements in row-major order, a few megabytes at a time. Each is released after use."""
    require_unchanged([mapping_of(array)])
    rows = array.reshape(-1) if array.flags.c_contiguous else array
    step = max(_BLOCK_BYTES * len(rows) // max(array.nbytes, 1), 1)
    for start in range(0, len(rows), step):
        yield np.ascontiguousarray(rows[start : start + step]).reshape(-1)
        release(rows[start : start + step])


def have_equal_bytes(a: Array, b: Array) -> bool:
    """For arrays of one type and shape."""
    pairs = zip(blocks(a.ravel()), blocks(b.ravel()), strict=True)
    return a is b or all(x.tobytes() == y.tobytes() for x, y in pairs)


def mapping_of(array: Array) -> mmap.mmap | None:
    """The read-only map of a file in which the array lies, if it lies in one."""
    buffer: object = _owner(array).base
    buffer = buffer.obj if isinstance(buffer, memoryview) else buffer  # np.memmap holds it directly
    return buffer if isinstance(buffer, mmap.mmap) and memoryview(buffer).readonly else None


def release(array: Array) -> None:
    """Take a mapped array's pages out of this process's memory. Reading it brings them back."""
    mapping = mapping_of(array)
    if mapping and array.size and hasattr(mmap, "MADV_DONTNEED"):
        base = np.frombuffer(mapping, np.uint8).ctypes.data
        low, high = (address - base for address in np.lib.array_utils.byte_bounds(array))
        start = low - low % _BLOCK_BYTES  # reading one page maps its neighbours too
        mapping.madvise(mmap.MADV_DONTNEED, start, high - high % -_BLOCK_BYTES - start)


class Memory:
    """A key that is equal for arrays with the same elements at the same addresses."""

    def __init__(self, array: Array) -> None:
        self._owner = _owner(array)  # so that no other array takes its place
        self._key = array.ctypes.data, array.dtype, array.shape, array.strides

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Memory) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


class CopiedOnAccess(dict[str, Array]):
    """A dict of writable arrays, which holds a frozen one until somebody asks for it."""

    # Unlike dict's own, these methods go through `__getitem__`.
    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]
    popitem, setdefault = MutableMapping.popitem, MutableMapping.setdefault

    def __getitem__(self, name: str) -> Array:
        value = self[name] = _writable(super().__getitem__(name))
        return value

    def __iter__(self) -> Iterator[str]:  # with dict's own, `dict(self)` would take a short cut
        return super().__iter__()

    def pop(self, name: str, /, *default: Any) -> Any:
        return _writable(super().pop(name, *default))

    def __reduce__(self) -> tuple[Any, ...]:
        """As a plain dict, which loads without gradir."""
        return dict, (dict(self),)

    def as_held(self) -> dict[str, Array]:
        return dict(super().items())


def uncopied(arrays: Mapping[str, ArrayLike]) -> Mapping[str, ArrayLike]:
    """The same values, for a reader that changes none."""
    return arrays.as_held() if isinstance(arrays, CopiedOnAccess) else arrays


def _writable(value: Array) -> Array:
    if not _is_frozen(value):
        return value
    require_unchanged([mapping_of(value)])
    return value.copy()


def _is_frozen(value: object) -> bool:
    return isinstance(value, np.ndarray) and id(_owner(value)) in _frozen


def _owner(array: Array) -> Array:
    """The array of which this is a view, or else itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
