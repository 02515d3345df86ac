"""The system's C compiler, which builds the bridge and the CPU's kernels."""

from __future__ import annotations

import ctypes
import os
import platform
import secrets
import shlex
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from gradir.ir.errors import DeviceError
from gradir.runtime.cache import cached, processor

CACHE_SECTION = "kernels"
_PROCESSOR = ("-march=native" if platform.machine() == "x86_64" else "-mcpu=native",)
_FLAGS = (
    *("-std=gnu11", "-O2", "-shared", "-fPIC", "-w"),
    *_PROCESSOR,
    # A value that two kernels compute must come out the same in both, so nothing is contracted.
    *("-ffp-contract=off", "-fno-math-errno", "-fwrapv", "-fno-strict-aliasing"),
)


class ToolchainError(DeviceError):
    """Code cannot be compiled or loaded."""


class Library:
    """A shared library, which stays loaded as long as this object lives."""

    def __init__(self, path: Path) -> None:
        self.symbols = ctypes.CDLL(str(path))
        self.path = path
        """The name under which the loader finds it again. The file itself is gone."""
        handle = ctypes.c_void_p(self.symbols._handle)
        weakref.finalize(self, ctypes.CDLL(None).dlclose, handle).atexit = False

    def function(self, name: str) -> Symbol:
        return Symbol(ctypes.cast(self.symbols[name], ctypes.c_void_p).value or 0, self)


class Symbol(NamedTuple):
    """An address, with the library that it keeps loaded."""

    address: int
    library: Library


@dataclass(frozen=True)
class Compiler:
    """A command that takes GCC's flags and vector extensions."""

    command: str

    @classmethod
    def from_environment(cls) -> Compiler:
        return cls(os.environ.get("CC", "").strip() or "cc")

    @property
    def version(self) -> str:
        return _version(self)

    def macros(self) -> str:
        """Its predefined macros, which name the processor's features."""
        return self.run(*_PROCESSOR, "-dM", "-E", "-x", "c", "-")

    def load(self, source: str) -> Library:
        """The library that `source` compiles to, from the cache if it is there."""
        return _load(self, source)

    def load_for_good(self, source: str) -> Library:
        """The same, loaded once for the whole process."""
        with _loading:  # of two copies, the one that is not remembered would be unloaded in use
            return _load_once(self, source)

    def run(self, *arguments: str) -> str:
        try:
            command = [*shlex.split(self.command), *arguments]
            done = subprocess.run(
                command, capture_output=True, text=True, errors="replace", input=""
            )
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise ToolchainError(f"the C compiler {self.command!r} cannot start: {cause}") from None
        if done.returncode:
            lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
            cause = next((line for line in lines if "error" in line), lines[-1])
            raise ToolchainError(f"the C compiler {self.command!r} fails: {cause}")
        return done.stdout


@cache
def _version(compiler: Compiler) -> str:
    return compiler.run("--version").partition("\n")[0]


def _load(compiler: Compiler, source: str) -> Library:
    key = repr([compiler.command, compiler.version, _FLAGS, processor(), source]).encode()
    code = cached(CACHE_SECTION, key, lambda: _compile(compiler, source))
    # A private copy is loaded, so that nothing that happens to the cache reaches running code. It
    # is deleted at once, so no process leaves files behind or depends on those of another.
    with _temporary_folder() as folder:
        path = folder / f"{secrets.token_hex(8)}.so"  # the loader tells libraries apart by name
        path.write_bytes(code)
        try:
            return Library(path)
        except OSError as error:
            cause = str(error).replace(f"{path}: ", "")
            if _forbids_code(folder):
                cause = f"{folder.parent} is mounted noexec; set TMPDIR to another folder"
            raise ToolchainError(f"compiled code cannot be loaded: {cause}") from None


_load_once, _loading = cache(_load), threading.Lock()


def _compile(compiler: Compiler, source: str) -> bytes:
    with _temporary_folder() as folder:
        code, library = folder / "kernels.c", folder / "kernels.so"
        code.write_text(source)
        try:
            compiler.run(*_FLAGS, str(code), "-o", str(library), "-lm", "-lpthread")
        except ToolchainError as error:  # without the folder, a repeated failure reads the same
            raise ToolchainError(error.cause.replace(f"{folder}{os.sep}", "")) from None
        if not library.exists():
            raise ToolchainError(f"the C compiler {compiler.command!r} makes no library")
        return library.read_bytes()


@contextmanager
def _temporary_folder() -> Iterator[Path]:
    try:
        with TemporaryDirectory(prefix="gradir-", ignore_cleanup_errors=True) as folder:
            yield Path(folder)
    except OSError as error:
        raise ToolchainError(f"temporary files cannot be written: {error.strerror}") from None


def _forbids_code(folder: Path) -> bool:
    return sys.platform == "linux" and bool(os.statvfs(folder).f_flag & os.ST_NOEXEC)
