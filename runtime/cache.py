"""The cache on disk, for compiled code and for timings. Deleting it at any time loses only time."""

from __future__ import annotations

import hashlib
import os
import platform
import re
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from gradir.files import write_atomically
from gradir.ir.errors import FallbackWarning, FileError

MOST_BYTES = 512 * 2**20
"""Of one section. Beyond it, the entries that were used longest ago go."""
_DIGEST_BYTES = 32
_HOUR = 3600


def cache_folder() -> Path:
    if folder := os.environ.get("GRADIR_CACHE"):
        return Path(os.path.expanduser(folder))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gradir")


def cached(section: str, key: bytes, make: Callable[[], bytes]) -> bytes:
    """What `make` gave for this key before, or gives now.

    An entry is one file, written atomically, so processes share the cache without locks. It starts
    with a digest of its key and content, so a damaged or misplaced one is made again.
    """
    folder, name = cache_folder() / section, hashlib.sha256(key).hexdigest()
    if problem := cache_problem(section):
        _warn_once(folder, problem)
        return make()
    path = folder / name
    entry = _read(path)
    if entry[:_DIGEST_BYTES] == _digest(name, entry[_DIGEST_BYTES:]):
        with suppress(OSError):  # a read-only cache still serves
            os.utime(path)
        return entry[_DIGEST_BYTES:]
    content = make()
    try:
        write_atomically({path: _digest(name, content) + content})
    except FileError as error:
        _warn_once(folder, error.cause.rpartition(": ")[2])
    _trim(folder)
    return content


def cache_problem(section: str) -> str | None:
    """Why a section cannot be used, or None. Entries run as code, so others may not write them."""
    folder = cache_folder() / section
    try:
        for level in (folder.parent, folder):
            level.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError as error:
        return error.strerror
    if not _is_own(status) or (os.name == "posix" and status.st_mode & 0o022):
        return "other users can write to it"
    return None


@cache
def processor() -> str:
    """What tells this machine's processor from others that may share the cache."""
    with suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        return repr(re.findall(r"^(?:model name|flags|Features|CPU part)\s*:(.*)", first, re.M))
    return f"{platform.machine()} {platform.processor()} {platform.node()}"


def _digest(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _is_own(status: os.stat_result) -> bool:
    return os.name != "posix" or status.st_uid == os.getuid()


def _read(path: Path) -> bytes:
    """Nothing if the file is missing, or if someone else has put it there."""
    with suppress(OSError), path.open("rb") as file:
        if _is_own(os.fstat(file.fileno())):
            return file.read()
    return b""


def _trim(folder: Path) -> None:
    entries = []
    for path in folder.glob("*"):
        with suppress(OSError):  # another process may have removed it
            entries.append((path.stat(), path))
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        is_being_written = path.name.startswith(".") and time.time() - status.st_mtime < _HOUR
        if total > MOST_BYTES and not is_being_written:
            with suppress(OSError):
                path.unlink()


@cache
def _warn_once(folder: Path, problem: str) -> None:
    message = f"not caching in {folder}: {problem}; set GRADIR_CACHE to a folder of your own"
    warnings.warn(message, FallbackWarning, stacklevel=2)
