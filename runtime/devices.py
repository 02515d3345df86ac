"""Finds out which devices really work."""

from __future__ import annotations

import contextlib
import ctypes
import io
import sys
from functools import cache

import onnxruntime as ort

from gradir import ops
from gradir.extras import install_hint
from gradir.ir import CPU, CUDA, Graph, Target
from gradir.ir.errors import DeviceError
from gradir.onnx.export import export
from gradir.passes.backends import backend_for
from gradir.runtime.loading import FATAL_ONLY, CudaOptions, Settings, open_session


def choose_target(device: str) -> Target:
    """What to optimise or export for. A device that is named need not exist on this machine."""
    if device != "auto":
        return Target.parse(device)
    return CPU if cuda_problem(CUDA) else CUDA


def require_device(device: str) -> Target:
    """What to run on."""
    target = choose_target(device)
    if target != CPU and (problem := cuda_problem(target)):
        raise DeviceError(f"cannot run on {target}: {problem}", hint='use device="auto"')
    return target


@cache
def cuda_problem(target: Target) -> str | None:
    """Why the GPU cannot be used, or None. The provider is listed even where it cannot work."""
    backend = backend_for(target)
    if backend.provider not in ort.get_available_providers():
        return "this onnxruntime has no CUDA provider (onnxruntime-gpu has)"
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed"
    count = ctypes.c_int(0)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
        return "the NVIDIA driver finds no GPU"
    if target.index >= count.value:
        return f"this machine has {count.value} GPU(s), numbered from 0"
    probe = export(Graph({"y": -ops.input("x", (1,))})).model.SerializeToString()
    ort.set_default_logger_severity(FATAL_ONLY)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            ort.preload_dlls()
            plain = Settings(cuda=CudaOptions(graphs=False))
            open_session(probe, backend, plain).run(None, {"x": [1.0]})
    except Exception:  # onnxruntime's errors share no base class
        return f"NVIDIA's libraries do not load; to get them, {install_hint('cuda')}"
    finally:
        ort.set_default_logger_severity(2)
    return None
