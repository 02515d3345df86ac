"""Files that are mapped into memory, and the check that nobody has overwritten them since."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from gradir.ir.errors import FileError


class Version(NamedTuple):
    """A file as it was at one time."""

    path: Path
    inode: tuple[int, int]
    size: int
    modified: int
    status_changed: int
    """Tells two files apart where a copy or an archive has given both one time of modification."""

    @classmethod
    def of(cls, path: Path, status: os.stat_result) -> Version:
        inode, times = (status.st_dev, status.st_ino), (status.st_mtime_ns, status.st_ctime_ns)
        return cls(path.absolute(), inode, status.st_size, *times)

    def require_same_content(self, now: Version) -> None:
        """New permissions or a new link do no harm."""
        if (self.inode, self.size, self.modified) != (now.inode, now.size, now.modified):
            raise FileError(
                f"{self.path} was overwritten while its weights were in use",
                hint="load the model again; to replace such a file, delete it first",
            )


class MappedFile(mmap.mmap):
    version: Version


def require_unchanged(maps: Iterable[mmap.mmap | None]) -> None:
    """A file that was replaced or deleted does no harm: its map keeps the old one."""
    for old in (each.version for each in maps if isinstance(each, MappedFile)):
        try:
            now = Version.of(old.path, old.path.stat())
        except OSError:
            continue
        if now.inode == old.inode:
            old.require_same_content(now)
