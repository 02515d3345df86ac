"""Reads a large array in blocks, so that neither a copy nor its mapped file fills the memory."""

from __future__ import annotations

import mmap
from collections.abc import Iterator

import numpy as np

from gradir.ir import Array

_BLOCK_BYTES = 2**20
_LEAST_RELEASED_BYTES = 2**24


def blocks(array: Array) -> Iterator[Array]:
    """The elements in row-major order, as contiguous vectors of about a megabyte."""
    rows = array.reshape(-1) if array.flags.c_contiguous else array
    count = max(_BLOCK_BYTES * len(rows) // max(rows.nbytes, 1), 1)
    for start in range(0, len(rows), count):
        block = rows[start : start + count]
        yield np.ascontiguousarray(block).reshape(-1)
        release_pages(block)


def release_pages(array: Array) -> None:
    """If a read-only map holds `array`, hand its pages back to the file cache."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if not isinstance(owner, mmap.mmap) or not hasattr(mmap, "MADV_DONTNEED"):
        return
    # A writable map may be private, and would lose what was written to it.
    if len(owner) >= _LEAST_RELEASED_BYTES and memoryview(owner).readonly:
        owner.madvise(mmap.MADV_DONTNEED)
