"""Compiles CUDA source with NVRTC, which needs no GPU."""

from __future__ import annotations

from functools import cache
from typing import Any

from gradir.extras import install_hint, require_extra
from gradir.runtime.cache import cached
from gradir.runtime.compiler import ToolchainError
from gradir.runtime.cuda.grids import HEADERS, header

# A value that two kernels compute must come out the same in both, so nothing is contracted.
_OPTIONS = (b"--fmad=false", b"--std=c++17", b"--disable-warnings")


@cache
def _bindings() -> Any:
    return require_extra("cuda.bindings.nvrtc", "cuda", "compiling kernels for CUDA")


@cache
def version() -> tuple[int, int]:
    try:
        _, major, minor = _bindings().nvrtcVersion()
    except RuntimeError:  # the bindings load the library at their first call
        raise ToolchainError("NVRTC does not load", hint=install_hint("cuda")) from None
    return major, minor


def compile_cached(source: str, architecture: int) -> bytes:
    key = repr([version(), architecture, _OPTIONS, *map(header, HEADERS), source]).encode()
    return cached("kernels", key, lambda: compile_source(source, architecture))


def compile_source(source: str, architecture: int, *more_options: bytes) -> bytes:
    """Machine code for a GPU of this compute capability, such as 90."""
    nvrtc = _bindings()
    options = [f"--gpu-architecture=sm_{architecture}".encode(), *_OPTIONS, *more_options]
    headers = [header(name).encode() for name in HEADERS], [name.encode() for name in HEADERS]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", len(HEADERS), *headers)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise ToolchainError(f"NVRTC failed: {log.rstrip(bytes(1)).decode()[:2000].strip()}")
        binary = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, binary)
        return binary
    finally:
        nvrtc.nvrtcDestroyProgram(program)
