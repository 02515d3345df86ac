"""Finds out which devices really work, and opens onnxruntime sessions on them."""

from __future__ import annotations

import contextlib
import ctypes
import io
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnxruntime as ort

from gradir import ops
from gradir.extras import install_hint
from gradir.ir import CPU, CUDA, Graph, OptionError, Target, require_choice
from gradir.ir.errors import DeviceError
from gradir.ir.options import require_count
from gradir.onnx.export import export

_CUDA_PROVIDER = "CUDAExecutionProvider"
_FATAL_ONLY = 4  # failures reach the user as exceptions, not as log lines too
_CUDNN_SEARCHES = ("exhaustive", "heuristic", "default")


@dataclass(frozen=True, kw_only=True)
class CudaOptions:
    """How a session uses a GPU. On the CPU they have no effect."""

    tf32: bool = True
    """Round the operands of float32 products and convolutions to 10 bits, for speed."""
    graphs: bool = True
    """Replay a run as one CUDA graph, where its shapes are static and it has no control flow."""
    cudnn_search: str = "exhaustive"
    """How cuDNN picks a convolution's algorithm: "exhaustive", "heuristic" or "default"."""
    cudnn_max_workspace: bool = True
    """Let cuDNN use as much scratch memory as its fastest algorithm wants."""

    def __post_init__(self) -> None:
        require_choice("cudnn_search", self.cudnn_search, _CUDNN_SEARCHES)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What onnxruntime is told, besides the model and the device."""

    threads: int | None = None
    cuda: CudaOptions = CudaOptions()
    trace: Path | None = None
    """Where to record the time of every kernel: the start of a file's name."""
    frugal: bool = False
    """Follow the graph's order, and free each tensor after its last use."""
    verbatim: bool = False
    """Run the nodes as they stand, without onnxruntime's own optimiser."""
    pooled: bool = False
    """Take host memory from one pool for the whole process, which is never given back."""

    def __post_init__(self) -> None:
        if self.threads is not None:
            require_count("threads", self.threads)
        if not isinstance(self.cuda, CudaOptions):
            raise OptionError(f"cuda must be a gr.runtime.CudaOptions(), not {self.cuda!r}")


DEFAULT_SETTINGS = Settings()


def choose_target(device: str) -> Target:
    """What to optimise or export for. A device that is named need not exist on this machine."""
    if device != "auto":
        return Target.parse(device)
    return CPU if cuda_problem(CUDA) else CUDA


def require_device(device: str) -> Target:
    """What to run on."""
    target = choose_target(device)
    if target.is_cuda and (problem := cuda_problem(target)):
        raise DeviceError(f"cannot run on {target}: {problem}", hint='use device="auto"')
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
            plain = Settings(cuda=CudaOptions(graphs=False))
            open_session(probe, target, plain).run(None, {"x": [1.0]})
    except Exception:  # onnxruntime's errors share no base class
        return f"NVIDIA's libraries do not load; to get them, {install_hint('cuda')}"
    finally:
        ort.set_default_logger_severity(2)
    return None


def open_session(model: bytes | Path, target: Target, settings: Settings = DEFAULT_SETTINGS) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = settings.threads or 0
    if settings.frugal:
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        # The pattern takes a second block as large as the peak, and reuse holds on to each freed
        # buffer until a tensor of the same shape comes along.
        options.enable_mem_pattern = options.enable_mem_reuse = False
    if settings.verbatim:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if settings.pooled:
        _create_pool()
        options.add_session_config_entry("session.use_env_allocators", "1")
    if settings.trace:
        options.enable_profiling, options.profile_file_prefix = True, str(settings.trace)
    providers: list[Any] = ["CPUExecutionProvider"]
    if target.is_cuda:
        providers.insert(0, (_CUDA_PROVIDER, _provider_options(target, settings.cuda)))
    session = ort.InferenceSession(model, options, providers=providers, enable_fallback=0)
    if target.is_cuda and _CUDA_PROVIDER not in session.get_providers():
        raise DeviceError(f"onnxruntime fell back from {target} to the CPU")
    return session


def optimized_by_onnxruntime(model: bytes) -> bytes:
    """The model as onnxruntime would run it on this machine's CPU."""
    with TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, 1
        options.enable_mem_reuse = False
        options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
        ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        return Path(options.optimized_model_filepath).read_bytes()


def load_problem(model: Path) -> str | None:
    """Why onnxruntime cannot load the file, or None."""
    try:
        open_session(model, CPU, Settings(threads=1))
    except Exception as error:  # onnxruntime's errors share no base class
        return str(error).rpartition(" : ")[2].replace(str(model), model.name).strip()
    return None


@cache
def _create_pool() -> None:
    host = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    with contextlib.suppress(Exception):  # the program has registered a pool of its own
        ort.create_and_register_allocator(host, None)


def _provider_options(target: Target, cuda: CudaOptions) -> dict[str, int | str]:
    return {
        # 0 is the default, and naming a device can make onnxruntime warn about plugins.
        **({"device_id": target.index} if target.index else {}),
        "use_tf32": int(cuda.tf32),
        "enable_cuda_graph": int(cuda.graphs),
        "cudnn_conv_algo_search": cuda.cudnn_search.upper(),
        "cudnn_conv_use_max_workspace": int(cuda.cudnn_max_workspace),
    }
