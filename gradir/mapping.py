"""Reads parts of files into frozen arrays. Readers of the same part share one array."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from gradir.ir import Array
from gradir.ir.arrays import freeze, mapping_of
from gradir.ir.errors import FileError

LEAST_MAPPED_BYTES = 16 << 20
"""A smaller file is read, and may then be overwritten while its arrays are in use."""


class Version(NamedTuple):
    """A file as it was at one time."""

    path: Path
    inode: tuple[int, int]
    size: int
    modified: int

    @classmethod
    def of(cls, path: Path, status: os.stat_result) -> Version:
        inode = status.st_dev, status.st_ino
        return cls(path.absolute(), inode, status.st_size, status.st_mtime_ns)


class MappedFile(mmap.mmap):
    version: Version

    def require_unchanged(self) -> None:
        """A file that was replaced or deleted does no harm: the map keeps the old one."""
        old = self.version
        try:
            new = Version.of(old.path, old.path.stat())
        except OSError:
            return
        if new.inode == old.inode and new != old:
            raise _changed(old.path)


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
            if Version.of(version.path, os.fstat(file.fileno())) != version:
                raise _changed(version.path)
            file.seek(offset)
            owner = _copies[key] = np.empty(length, np.uint8)
            file.readinto(owner.data)
    return freeze(owner)


def mapped_files(arrays: Iterable[Array]) -> list[MappedFile]:
    mappings = dict.fromkeys(map(mapping_of, arrays))
    return [mapping for mapping in mappings if isinstance(mapping, MappedFile)]


def _changed(path: Path) -> FileError:
    return FileError(
        f"{path} was overwritten while its weights were in use",
        hint="load the model again; to replace such a file, delete it first",
    )
