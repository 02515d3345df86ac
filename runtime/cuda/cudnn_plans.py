"""Chooses cuDNN's execution plan for a problem by timing, and remembers the choice on disk."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

from gradir.ir import FLOAT32
from gradir.runtime.cache import cached
from gradir.runtime.compiler import ToolchainError
from gradir.runtime.cuda.cudnn_graphs import Problem, build_graph, frontend
from gradir.runtime.cuda.driver import Device
from gradir.runtime.loading import CudaOptions

_MOST_TIMED = 8
_MOST_SCRATCH, _MODEST_SCRATCH = 2**30, 2**25
_SMALL_NUMBERS = 0x2C  # a byte that, repeated, is a small positive number in every float type
_THREAD = threading.local()


@dataclass(frozen=True)
class ExecutionPlan:
    """One of cuDNN's engines, configured and built for a problem."""

    device: Device
    graph: Any
    index: int

    @property
    def name(self) -> str:
        return str(self.graph.get_plan_name_at_index(self.index))

    @property
    def scratch_bytes(self) -> int:
        """At least 1, so that every launch is given scratch memory."""
        return max(int(self.graph.get_workspace_size_plan_at_index(self.index)), 1)

    def launch(self, addresses: Sequence[int], stream: int) -> None:
        *tensors, scratch = addresses
        handle = _handle(self.device)
        frontend().set_stream(handle, stream)
        self.graph.execute_plan_at_index(dict(enumerate(tensors, 1)), scratch, self.index, handle)


@lru_cache(maxsize=1024)
def choose_plan(problem: Problem, device: Device, options: CudaOptions) -> ExecutionPlan:
    """The fastest deterministic plan, or cuDNN's first guess if the search is not exhaustive."""
    graph, name = _graph_with_plans(problem, device, options), None
    if options.cudnn_search == "exhaustive":
        versions = device.name, device.driver_version, frontend().backend_version()
        key = repr([problem, options.tf32, options.cudnn_max_workspace, versions]).encode()
        name = cached("cudnn", key, lambda: _fastest(problem, device, graph).encode()).decode()
    return _first_plans(problem, _build_plans(device, graph, name), 1)[0]


def _fastest(problem: Problem, device: Device, graph: Any) -> str:
    plans = _first_plans(problem, _build_plans(device, graph), _MOST_TIMED)
    seconds = time_plans(problem, plans) if len(plans) > 1 else [0.0]
    if min(seconds) == math.inf:
        raise ToolchainError(f"none of cuDNN's plans for the {problem} runs")
    return plans[seconds.index(min(seconds))].name


def time_plans(problem: Problem, plans: Sequence[ExecutionPlan]) -> list[float]:
    """Each plan's seconds. One that builds but does not run takes forever."""
    device = plans[0].device
    sizes = [int(type.size) * type.dtype.itemsize for type in problem.types]
    sizes.append(max(plan.scratch_bytes for plan in plans))
    with ExitStack() as buffers:
        addresses = [buffers.enter_context(device.memory(n, _SMALL_NUMBERS)) for n in sizes]
        buffers.callback(frontend().set_stream, _handle(device), 0)  # the timer's will be gone
        return [_seconds(plan, addresses) for plan in plans]


def _seconds(plan: ExecutionPlan, addresses: Sequence[int]) -> float:
    try:
        return plan.device.time(plan.launch, addresses)
    except (frontend().cudnnGraphNotSupportedError, RuntimeError):
        return math.inf


def _graph_with_plans(problem: Problem, device: Device, options: CudaOptions) -> Any:
    cudnn = frontend()
    notes = cudnn.numerical_note
    # Transforms would spread a NaN, and blur the exact zeros that gate a ReLU.
    unwanted = [notes.NONDETERMINISTIC, notes.FFT, notes.WINOGRAD]
    if not options.tf32 and problem.operands[0].dtype == FLOAT32:
        unwanted.append(notes.TENSOR_CORE)
    try:
        cudnn.set_stream(_handle(device), 0)  # the last one may have gone with its session
        graph = build_graph(problem, _handle(device))
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.deselect_numeric_notes([*unwanted, notes.DOWN_CONVERT_INPUTS])
        limit = _MOST_SCRATCH if options.cudnn_max_workspace else _MODEST_SCRATCH
        graph.deselect_workspace_greater_than(limit)
    except (cudnn.cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:
        raise ToolchainError(f"cuDNN cannot run the {problem}: {error}") from None
    return graph


def _build_plans(device: Device, graph: Any, name: str | None = None) -> Iterator[ExecutionPlan]:
    """The plans that are allowed and do build, in the order of cuDNN's heuristics."""
    for index in range(graph.get_execution_plan_count()):
        if name in (None, graph.get_plan_name_at_index(index)):
            try:
                graph.build_plan_at_index(index)
            except (frontend().cudnnGraphNotSupportedError, RuntimeError):
                continue
            yield ExecutionPlan(device, graph, index)


def _first_plans(
    problem: Problem, plans: Iterator[ExecutionPlan], most: int
) -> list[ExecutionPlan]:
    if first := list(islice(plans, most)):
        return first
    raise ToolchainError(f"cuDNN has no deterministic engine for the {problem}")


def _handle(device: Device) -> int:
    """A handle holds a stream, so threads cannot share one."""
    handles: dict[Device, int] = vars(_THREAD).setdefault("handles", {})
    if device not in handles:
        handles[device] = frontend().create_handle()
    return handles[device]
