"""Atomic writes: a reader sees the old file or the new one, and a failure leaves nothing behind."""

from __future__ import annotations

import os
import secrets
import shutil
import stat
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeAlias

import filelock

from gradir.ir.errors import FileError

PathLike: TypeAlias = str | os.PathLike[str]
Content: TypeAlias = bytes | Iterator[bytes | memoryview] | Path | Callable[[Path], None]
"""Bytes, their parts in order, a file to copy, or a function that writes a given file."""


def write_atomically(contents: Mapping[Path, Content]) -> None:
    """Write files that belong together. None is replaced until all are safely on the disk.

    A file that exists keeps its permissions, and a link keeps pointing to its file.
    """
    for path in contents:
        require_writable(path)
    targets = {path: _behind_link(path) for path in contents}
    drafts = {
        path: target.with_name(_draft_name(target, secrets.token_hex(6)))
        for path, target in targets.items()
    }
    try:
        for path, draft in drafts.items():
            _write(contents[path], draft, targets[path])
        for path, draft in drafts.items():
            draft.replace(targets[path])
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from None
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()


def require_writable(path: Path) -> None:
    """Refuse a path now, rather than after the long work whose result it is to hold."""
    target = _behind_link(path)
    if os.path.isdir(path):
        raise FileError(f"cannot write {path}: it is a folder")
    if os.path.lexists(target) and not os.path.isfile(target):  # a rename would replace a device
        raise FileError(f"cannot write {path}: it is not a regular file")
    if not os.path.isdir(target.parent):
        raise FileError(f"cannot write {path}: there is no folder {target.parent}")
    if not os.access(target.parent, os.W_OK):
        raise FileError(f"cannot write {path}: its folder is read-only")


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Refuse other writers of `path` that ask too, and delete the drafts that killed ones left.

    The lock ends with its process, even if that is killed and leaves the lock's file.
    """
    require_writable(path)
    target = _behind_link(path)
    lock = filelock.FileLock(target.with_name(f"{_prefix(target)}.lock"))
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        hint = "wait for it to end, or give each run its own output"
        raise FileError(f"{path} is in use by another run", hint=hint) from None
    except (OSError, NotImplementedError) as error:
        raise FileError(f"cannot lock {path}: {error}") from None
    try:
        for draft in target.parent.glob(_draft_name(target, "*")):
            with suppress(OSError):
                shutil.rmtree(draft) if draft.is_dir() else draft.unlink()
        yield
    finally:
        with suppress(OSError):  # while it is held: filelock rejects a file that was unlinked
            os.unlink(lock.lock_file)
        lock.release()


def _write(content: Content, draft: Path, old: Path) -> None:
    if callable(content):
        draft.touch(exist_ok=False)
        status = (old if old.exists() else draft).stat()
        # It may make drafts of its own, which `sole_writer` then finds in this folder.
        with TemporaryDirectory(".tmp", draft.stem, draft.parent) as folder:
            content(made := Path(folder, draft.name))
            with made.open("rb+") as written:
                os.fsync(written.fileno())
            _copy_permissions(status, made)
            made.replace(draft)
        return
    with draft.open("xb") as file:
        if old.exists():
            _copy_permissions(old.stat(), draft)
        if isinstance(content, Path):
            with content.open("rb") as source:
                shutil.copyfileobj(source, file)
        else:
            file.writelines([content] if isinstance(content, bytes) else content)
        file.flush()
        os.fsync(file.fileno())


def _behind_link(path: Path) -> Path:
    return Path(os.path.realpath(path)) if os.path.islink(path) else path


def _copy_permissions(status: os.stat_result, new: Path) -> None:
    """As far as this user may, and as the file system has them."""
    with suppress(OSError):
        new.chmod(stat.S_IMODE(status.st_mode))
        if hasattr(os, "chown"):
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)


def _draft_name(path: Path, token: str) -> str:
    return f"{_prefix(path)}-{token}.tmp"


def _prefix(path: Path) -> str:
    return f".gradir-{zlib.crc32(os.fsencode(path.name)):08x}"
