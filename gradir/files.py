"""Atomic writes: a reader sees the old file or the new one, and a failure leaves nothing behind."""

from __future__ import annotations

import os
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from gradir.ir.errors import FileError

PathLike: TypeAlias = str | os.PathLike[str]


def write_atomically(contents: Mapping[Path, bytes]) -> None:
    """Write files that belong together. None is replaced until all are safely on the disk."""
    drafts = {path: path.with_name(f".gradir-{secrets.token_hex(6)}.tmp") for path in contents}
    try:
        for path, draft in drafts.items():
            if path.is_dir():
                raise FileError(f"cannot write {path}: it is a folder")
            with draft.open("xb") as file:
                file.write(contents[path])
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        cause = error.strerror if path.parent.is_dir() else f"there is no folder {path.parent}"
        raise FileError(f"cannot write {path}: {cause}") from None
    finally:
        for draft in drafts.values():
            with suppress(OSError):
                draft.unlink()
