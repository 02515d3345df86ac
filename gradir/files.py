"""Atomic writes: a reader sees the old file or the new one, and a failure leaves nothing behind."""

from __future__ import annotations

import os
import secrets
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from gradir.ir.errors import FileError

PathLike: TypeAlias = str | os.PathLike[str]


def write_atomically(contents: Mapping[Path, bytes]) -> None:
    """Write files that belong together. None is replaced until all are safely on the disk."""
    for path in contents:
        require_writable(path)
    drafts = {path: path.with_name(_draft_name(path, secrets.token_hex(6))) for path in contents}
    try:
        for path, draft in drafts.items():
            with draft.open("xb") as file:
                file.write(contents[path])
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from None
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()


def require_writable(path: Path) -> None:
    """Refuse a path now, rather than after the long work whose result it is to hold."""
    if os.path.isdir(path):
        raise FileError(f"cannot write {path}: it is a folder")
    if os.path.exists(path) and not os.path.isfile(path):  # a rename would replace the device
        raise FileError(f"cannot write {path}: it is not a regular file")
    if not os.path.isdir(path.parent):
        raise FileError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise FileError(f"cannot write {path}: its folder is read-only")


def remove_drafts(path: Path) -> None:
    """Delete what a process left behind that was killed while it wrote `path`."""
    for draft in path.parent.glob(_draft_name(path, "*")):
        with suppress(OSError):
            draft.unlink()


def _draft_name(path: Path, token: str) -> str:
    return f".gradir-{zlib.crc32(os.fsencode(path.name)):08x}-{token}.tmp"
