"""Report the installed versions, and whether the devices and the C compiler really work."""

from __future__ import annotations

import platform
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping

import gradir as gr
from gradir.extras import install_hint
from gradir.ir import CUDA, Target
from gradir.passes.backends import backend_for
from gradir.release import installed_version, release
from gradir.runtime.cache import cache_folder, cache_problem
from gradir.runtime.compiler import CACHE_SECTION, Compiler, ToolchainError
from gradir.runtime.devices import cuda_problem
from gradir.runtime.toolchains import toolchain_for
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
    generated = {name: _try_generated(name) for name in devices if devices[name] == "works"}
    tools = {"compiler": _describe_compiler(), "cache": _describe_cache()}
    print_table("generated kernels", (tools | generated).items())
    if len(runtimes) > 1:
        raise gr.DeviceError(
            "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's files",
            hint="pip uninstall both, then pip install only onnxruntime-gpu",
        )
    if broken := _failing(devices):
        raise gr.DeviceError(f"gradients cannot be computed on {broken}")
    if broken := _failing(generated):
        raise gr.DeviceError(f"generated kernels fail on {broken}", hint="use kernels='portable'")


def _failing(verdicts: Mapping[str, str]) -> str:
    return " and ".join(name for name, verdict in verdicts.items() if verdict.startswith("fails"))


def _describe_compiler() -> str:
    compiler = Compiler.from_environment()
    try:
        return f"{compiler.command}: {compiler.version}"
    except ToolchainError as error:
        return f"{error.cause}; set CC to GCC or Clang"


def _describe_cache() -> str:
    problem = cache_problem(CACHE_SECTION)
    return f"{cache_folder()} is not used: {problem}" if problem else str(cache_folder())


def _try_generated(device: str) -> str:
    problem = toolchain_for(backend_for(Target.parse(device))).problem()
    return f"not used: {problem}" if problem else _try(device, "generated")


def _try(device: str, kernels: str = "portable") -> str:
    """Compute a convolution's gradient, since CUDA loads cuDNN only when it meets one."""
    x = gr.input("x", (1, 1, 3, 1))
    y = gr.nn.conv2d(x, gr.constant([[[[2.0]], [[3.0]]]], "float32"), 1, "VALID")
    graph = gr.Graph({"dx": gr.gradients(y * y, x)})
    try:
        session = gr.compile(graph, device=device, kernels=kernels)
        dx = session.run({"x": [[[[1], [0], [2]]]]})["dx"].ravel()
    except gr.GradirError as error:
        return f"fails: {error.cause}"
    return "works" if abs(dx - [8, 36, 36]).max() < 0.1 else f"fails: a gradient came out as {dx}"
