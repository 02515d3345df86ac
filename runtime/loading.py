"""Opens onnxruntime sessions, with the settings that gradir offers."""

from __future__ import annotations

import contextlib
import re
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnxruntime as ort

from gradir.ir import Graph, OptionError, require_choice
from gradir.ir.errors import DeviceError, OutOfMemoryError
from gradir.ir.options import require_count
from gradir.onnx.export import export
from gradir.onnx.serializing import with_weights_as_inputs
from gradir.ops import constant
from gradir.passes.backends import CPU_BACKEND, Backend
from gradir.passes.memory.modes import format_size
from gradir.runtime.cores import default_threads
from gradir.runtime.gpus import outlive_captures, using

FATAL_ONLY = 4  # failures reach the user as exceptions, not as log lines too
_NO_MEMORY = re.compile(
    r"Failed to allocate memory|bad[_ ]alloc|out[_ ]of[_ ]memory|ALLOC_FAILED|Available memory of",
    re.IGNORECASE,
)
MEMORY_HINT = (
    'take a smaller batch; to train, use memory="checkpoint", or work through each batch in parts '
    "with --accumulate N (in Python, a ShardedSession)"
)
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
    free_early: bool = False
    """Follow the graph's order, and free each tensor after its last use."""
    skip_optimizer: bool = False
    """Run the nodes as they stand, without onnxruntime's own optimiser."""
    shared_arena: bool = False
    """Take host memory from one arena for the whole process."""
    custom_ops: Path | None = None
    """A library of them."""

    def __post_init__(self) -> None:
        if self.threads is not None:
            require_count("threads", self.threads)
        if not isinstance(self.cuda, CudaOptions):
            raise OptionError(f"cuda must be a gr.runtime.CudaOptions(), not {self.cuda!r}")


DEFAULT_SETTINGS = Settings()


def open_session(
    model: bytes | Path, backend: Backend, settings: Settings = DEFAULT_SETTINGS
) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = FATAL_ONLY
    options.intra_op_num_threads = settings.threads or default_threads()
    if settings.free_early:
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        # The pattern takes a second block as large as the peak, and reuse holds on to each freed
        # buffer until a tensor of the same shape comes along.
        options.enable_mem_pattern = options.enable_mem_reuse = False
    if settings.skip_optimizer:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if settings.shared_arena:
        _create_shared_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")
    if settings.custom_ops:
        options.register_custom_ops_library(str(settings.custom_ops))
    if settings.trace:
        options.enable_profiling, options.profile_file_prefix = True, str(settings.trace)
    providers: list[Any] = [CPU_BACKEND.provider]
    if not backend.is_host:
        device = backend.provider, _cuda_options(backend.target.index, settings.cuda)
        providers = [device] if settings.cuda.graphs else [device, *providers]
        # onnxruntime would capture around a node on the host, which a replay then never runs.
        forbid_host = str(int(settings.cuda.graphs))
        options.add_session_config_entry("session.disable_cpu_ep_fallback", forbid_host)
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    with using(backend.target):
        session = ort.InferenceSession(model, options, providers=providers, enable_fallback=0)
        if not backend.is_host:
            outlive_captures(session)
    if settings.shared_arena:
        weakref.finalize(session, _trim_shared_arena, _arena_user()).atexit = False
    if backend.provider not in session.get_providers():
        raise DeviceError(f"onnxruntime fell back from {backend.target} to the CPU")
    return session


def cause_of(error: Exception) -> str:
    """What an error of onnxruntime's says, without the account of where it arose."""
    message = str(error).rpartition("Status Message: ")[2].strip()
    from_library = re.search(r"\b(CU[A-Z_]+ failure .*?) ; GPU=", message)
    return from_library[1] if from_library else message


def raise_if_out_of_memory(error: Exception) -> None:
    """Give a failed allocation its own error, be it NumPy's, onnxruntime's or a kernel's."""
    if isinstance(error, OutOfMemoryError):
        raise error
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        size = re.search(r"buffer of size (\d+)", str(error))
        detail = f"no room for {format_size(int(size[1]))}" if size else cause_of(error)
        raise OutOfMemoryError(f"out of memory: {detail}", hint=MEMORY_HINT) from None


@contextlib.contextmanager
def allocating() -> Iterator[None]:
    """Around work that takes much memory, and whose other errors are to stay as they are."""
    try:
        yield
    except Exception as error:
        raise_if_out_of_memory(error)
        raise


def ops_on_host(session: Any) -> list[str]:
    """The kinds of node that a session for a GPU has left to the CPU, sorted."""
    parts = session.get_provider_graph_assignment_info()
    hosted = (part for part in parts if part.ep_name == CPU_BACKEND.provider)
    return sorted({node.op_type for part in hosted for node in part.get_nodes()})


def inputs_on_host(session: Any) -> list[str]:
    """The inputs that a session for a GPU reads from host memory, and those that it never reads."""
    places = zip(session.get_inputs(), session.get_input_memory_infos(), strict=True)
    return [value.name for value, place in places if place.name != "Cuda"]


def optimized_by_onnxruntime(model: bytes) -> bytes:
    """The model as onnxruntime would run it on this machine's CPU."""
    with TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = FATAL_ONLY, 1
        options.enable_mem_reuse = False
        options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
        ort.InferenceSession(model, options, providers=[CPU_BACKEND.provider])
        return Path(options.optimized_model_filepath).read_bytes()


def output_types(model: bytes) -> list[tuple[str, list[int | str | None]]] | None:
    """What onnxruntime infers, such as ("tensor(float)", ["batch", 3]), if it knows the ops."""
    try:
        session = open_session(model, CPU_BACKEND, Settings(threads=1, skip_optimizer=True))
    except Exception:  # onnxruntime's errors share no base class
        return None
    return [(output.type, output.shape) for output in session.get_outputs()]


def load_problem(model: Path) -> str | None:
    """Why onnxruntime cannot load the file, or None."""

    def problem(source: bytes | Path) -> str | None:
        try:
            open_session(source, CPU_BACKEND, Settings(threads=1))
        except Exception as error:  # onnxruntime's errors share no base class
            return str(error).rpartition(" : ")[2].replace(str(model), model.name).strip()
        return None

    # It would copy the weights twice. But some ops take theirs only as constants.
    return problem(with_weights_as_inputs(model)) and problem(model)


@cache
def _create_shared_arena() -> None:
    host = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    with contextlib.suppress(Exception):  # the program has registered an arena of its own
        ort.create_and_register_allocator(host, None)


@cache
def _arena_user() -> Any:
    """The smallest session on the shared arena. Only a run can trim an arena."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = FATAL_ONLY, 1
    options.add_session_config_entry("session.use_env_allocators", "1")
    model = export(Graph({"y": constant(0.0)})).model.SerializeToString()
    return ort.InferenceSession(model, options, providers=[CPU_BACKEND.provider])


def _trim_shared_arena(user: Any) -> None:
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    user.run(None, {}, options)


def _cuda_options(index: int, cuda: CudaOptions) -> dict[str, int | str]:
    return {
        # 0 is the default, and naming a device can make onnxruntime warn about plugins.
        **({"device_id": index} if index else {}),
        "use_tf32": int(cuda.tf32),
        "enable_cuda_graph": int(cuda.graphs),
        "cudnn_conv_algo_search": cuda.cudnn_search.upper(),
        "cudnn_conv_use_max_workspace": int(cuda.cudnn_max_workspace),
    }
