"""Report the installed versions, and whether the CPU and CUDA really work."""

from __future__ import annotations

import platform
from argparse import ArgumentParser, Namespace

import gradir as gr
from gradir.extras import install_hint
from gradir.ir import CUDA
from gradir.release import installed_version, release
from gradir.runtime.devices import cuda_problem
from gradir.tools.commands.printing import print_table

_RUNTIMES = ("onnxruntime", "onnxruntime-gpu")
_REQUIRED = ("onnx", "numpy", "networkx", "safetensors")
_OPTIONAL = {"pygraphviz": "viz", "mpi4py": "mpi"}


def configure(parser: ArgumentParser) -> None:
    """There are no flags."""


def run(args: Namespace) -> None:
    runtimes = {name: version for name in _RUNTIMES if (version := installed_version(name))}
    versions = {
        "gradir": release(),
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        **runtimes,
        **{name: installed_version(name) or "missing" for name in _REQUIRED},
    }
    for name, extra in _OPTIONAL.items():
        versions[name] = installed_version(name) or f"missing: {install_hint(extra)}"
    print_table("versions", versions.items())
    no_cuda = cuda_problem(CUDA)
    devices = {"cpu": _try("cpu"), "cuda": f"not used: {no_cuda}" if no_cuda else _try("cuda")}
    print_table("devices", devices.items())
    if len(runtimes) > 1:
        raise gr.DeviceError(
            "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's files",
            hint="pip uninstall both, then pip install only onnxruntime-gpu",
        )
    if broken := [name for name, verdict in devices.items() if verdict.startswith("fails")]:
        raise gr.DeviceError(f"gradients cannot be computed on {' or '.join(broken)}")


def _try(device: str) -> str:
    """Compute a convolution's gradient, since CUDA loads cuDNN only when it meets one."""
    x = gr.input("x", (1, 1, 3, 1))
    y = gr.nn.conv2d(x, gr.constant([[[[2.0]], [[3.0]]]], "float32"), 1, "VALID")
    graph = gr.Graph({"dx": gr.gradients(y * y, x)})
    try:
        dx = gr.compile(graph, device=device).run({"x": [[[[1], [0], [2]]]]})["dx"].ravel()
    except gr.GradirError as error:
        return f"fails: {error.cause}"
    return "works" if abs(dx - [8, 36, 36]).max() < 0.1 else f"fails: a gradient came out as {dx}"
