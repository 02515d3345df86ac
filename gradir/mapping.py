"""Reads parts of files into frozen arrays. Readers of the same part share one array."""

from __future__ import annotations

import mmap
import os
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np

from gradir.ir import Array
from gradir.ir.arrays import freeze
from gradir.ir.mapped import MappedFile, Version

LEAST_MAPPED_BYTES = 16 << 20
"""A smaller file is read, and may then be overwritten while its arrays are in use."""
_maps: WeakValueDictionary[Version, MappedFile] = WeakValueDictionary()
_copies: WeakValueDictionary[tuple[Version, int, int], Array] = WeakValueDictionary()


def map_bytes(path: Path, offset: int, length: int, alignment: int = 1) -> Array:
    """A part of the file, mapped into memory unless the file is small or the part misaligned."""
    with path.open("rb") as file:
        version = Version.of(path, os.fstat(file.fileno()))
        if version.size < LEAST_MAPPED_BYTES:  # its time may be too coarse to tell two versions
            file.seek(offset)
            return freeze(np.fromfile(file, np.uint8, length))
        if offset % alignment:
            return copy_bytes(version, offset, length)
        if (mapping := _maps.get(version)) is None:
            mapping = _maps[version] = MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ)
            mapping.version = version
    return freeze(np.frombuffer(mapping, np.uint8, length, offset))


def copy_bytes(version: Version, offset: int, length: int) -> Array:
    """A part of that version of the file, in memory."""
    key = version, offset, length
    if (owner := _copies.get(key)) is None:
        with version.path.open("rb") as file:
            version.require_same_content(Version.of(version.path, os.fstat(file.fileno())))
            file.seek(offset)
            owner = np.empty(length, np.uint8)
            file.readinto(owner.data)
        _copies[key] = owner  # only now, as another thread may ask meanwhile
    return freeze(owner)
