"""Finds out which devices really work, and opens onnxruntime sessions on them."""

from __future__ import annotations

import contextlib
import ctypes
import io
import sys
from functools import cache
from typing import Any

import onnxruntime as ort

from gradir import ops
from gradir.ir import CPU, CUDA, Graph, Target
from gradir.ir.errors import DeviceError
from gradir.onnx import export

_CUDA_PROVIDER = "CUDAExecutionProvider"
_FATAL_ONLY = 4  # failures reach the user as exceptions, not as log lines too


def choose_target(device: str) -> Target:
    """What to optimise or export for. A device that is named need not exist on this machine."""
    if device != "auto":
        return Target.parse(device)
    return CPU if cuda_problem(CUDA) else CUDA


def require_device(device: str) -> Target:
    """What to run on."""
    target = choose_target(device)
    if target.is_cuda and (problem := cuda_problem(target)):
        raise DeviceError(f"cannot run on {target}: {problem}", hint='use device="auto" or "cpu"')
    return target


@cache
def cuda_problem(target: Target) -> str | None:
    """Why the GPU cannot be used, or None. The provider is listed even where it cannot work."""
    if _CUDA_PROVIDER not in ort.get_available_providers():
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
    ort.set_default_logger_severity(_FATAL_ONLY)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            ort.preload_dlls()
            open_session(probe, target).run(None, {"x": [1.0]})
    except Exception:  # onnxruntime's errors share no base class
        return "NVIDIA's libraries do not load (pip install 'gradir[cuda]' provides them)"
    finally:
        ort.set_default_logger_severity(2)
    return None


def open_session(model: bytes, target: Target, threads: int | None = None) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads or 0
    providers: list[Any] = ["CPUExecutionProvider"]
    if target.is_cuda:
        providers.insert(0, (_CUDA_PROVIDER, {"device_id": target.index}))
    session = ort.InferenceSession(model, options, providers=providers, enable_fallback=0)
    if target.is_cuda and _CUDA_PROVIDER not in session.get_providers():
        raise DeviceError(f"onnxruntime fell back from {target} to the CPU")
    return session
