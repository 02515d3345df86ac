"""Safetensors files, read and written without copies of their arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from gradir.ir import BFLOAT16, BOOL, Array
from gradir.mapping import map_bytes

_NUMBERS = ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
_DTYPES = {"BOOL": BOOL, "BF16": BFLOAT16} | {
    f"{dtype.kind.upper()}{8 * dtype.itemsize}": dtype for dtype in map(np.dtype, _NUMBERS)
}


def map_safetensors(path: Path) -> tuple[dict[str, Array], dict[str, str]]:
    """The frozen arrays and the metadata. The library's errors pass through."""
    with safetensors.safe_open(path, "np") as file:
        parts = {name: file.get_slice(name) for name in file.offset_keys()}
        types = {name: (part.get_dtype(), part.get_shape()) for name, part in parts.items()}
        metadata = file.metadata() or {}
    # The library has checked that the arrays follow one another up to the end of the file.
    arrays, end = {}, path.stat().st_size
    for name, (code, shape) in reversed(types.items()):
        if code not in _DTYPES:
            raise TypeError(f"{name!r} has the element type {code}, which gradir does not support")
        dtype = _DTYPES[code]
        length = math.prod(shape) * dtype.itemsize
        end -= length
        arrays[name] = map_bytes(path, end, length, dtype.itemsize).view(dtype).reshape(shape)
    return dict(sorted(arrays.items())), metadata


def safetensors_writer(
    arrays: Mapping[str, Array], metadata: dict[str, str] | None = None
) -> Callable[[Path], None]:
    """A content for `write_atomically`."""

    def write(path: Path) -> None:
        contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        try:
            safetensors.numpy.save_file(contiguous, path, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(0, str(error).rpartition("I/O error: ")[2]) from None

    return write
