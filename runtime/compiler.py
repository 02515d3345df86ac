"""The system's C compiler, which builds the bridge and the CPU's kernels."""

from __future__ import annotations

import ctypes
import os
import platform
import shlex
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from gradir.ir.errors import DeviceError
from gradir.runtime.cache import cached, processor

_PROCESSOR = ("-march=native" if platform.machine() == "x86_64" else "-mcpu=native",)
_FLAGS = (
    *("-std=gnu11", "-O2", "-shared", "-fPIC", "-w"),
    *_PROCESSOR,
    # A value that two kernels compute must come out the same in both, so nothing is contracted.
    *("-ffp-contract=off", "-fno-math-errno", "-fwrapv", "-fno-strict-aliasing"),
)


class ToolchainError(DeviceError):
    """Code cannot be compiled or loaded."""


@dataclass(frozen=True)
class Library:
    """A shared library that is loaded, and stays so."""

    symbols: ctypes.CDLL
    path: Path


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


@cache
def _load(compiler: Compiler, source: str) -> Library:
    key = repr([compiler.command, compiler.version, _FLAGS, processor(), source]).encode()
    code = cached("kernels", key, lambda: _compile(compiler, source))
    # A private copy is loaded, so that nothing that happens to the cache reaches running code.
    path = Path(_private_folder().name, f"{os.urandom(8).hex()}.so")
    try:
        path.write_bytes(code)
        return Library(ctypes.CDLL(str(path)), path)
    except OSError as error:
        raise ToolchainError(f"compiled code cannot be loaded: {error}") from None


def _compile(compiler: Compiler, source: str) -> bytes:
    try:
        with TemporaryDirectory() as folder:
            code, library = Path(folder, "kernels.c"), Path(folder, "kernels.so")
            code.write_text(source)
            compiler.run(*_FLAGS, str(code), "-o", str(library), "-lm", "-lpthread")
            return library.read_bytes()
    except OSError as error:
        raise ToolchainError(f"{compiler.command!r} made no library: {error.strerror}") from None


@cache
def _private_folder() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="gradir-", ignore_cleanup_errors=True)
