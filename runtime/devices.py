"""Finds out which devices really work."""

from __future__ import annotations

import contextlib
import io
from functools import cache

import numpy as np
import onnxruntime as ort

from gradir import nn, ops
from gradir.extras import install_hint
from gradir.ir import CPU, CUDA, Graph, Target
from gradir.ir.errors import DeviceError
from gradir.onnx.export import export
from gradir.passes.backends import Backend, backend_for
from gradir.runtime.gpus import count_gpus, using
from gradir.runtime.loading import FATAL_ONLY, CudaOptions, Settings, cause_of, open_session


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
        count = count_gpus()
    except OSError:
        return "no NVIDIA driver is installed"
    if not count:
        return "the NVIDIA driver finds no GPU"
    if target.index >= count:
        return f"this machine has {count} GPU(s), numbered from 0"
    ort.set_default_logger_severity(FATAL_ONLY)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            ort.preload_dlls()
            _run_a_convolution(backend)
    except Exception as error:  # onnxruntime's errors share no base class
        cause = f"a convolution fails ({cause_of(error)})"
        return f"{cause}; to get NVIDIA's libraries, {install_hint('cuda')}"
    finally:
        ort.set_default_logger_severity(2)
    return None


def _run_a_convolution(backend: Backend) -> None:
    """onnxruntime loads cuDNN only for an op that needs it."""
    image = np.ones((1, 3, 3, 1), np.float32)
    x, kernel = ops.input("x", image.shape), ops.constant(np.ones((2, 2, 1, 1), np.float32))
    graph = Graph({"y": nn.conv2d(x, kernel, 1, "VALID")})
    model = export(graph, backend.target).model.SerializeToString()
    quick = CudaOptions(graphs=False, cudnn_search="heuristic")
    with using(backend.target):
        open_session(model, backend, Settings(cuda=quick)).run(None, {"x": image})
