"""Chooses between generated and portable kernels, and says why where it must fall back."""

from __future__ import annotations

import warnings
from dataclasses import replace
from functools import cache

from gradir.ir import Graph
from gradir.ir.dims import names_in
from gradir.ir.errors import DeviceError, FallbackWarning
from gradir.passes.flops import count_flops
from gradir.passes.pipeline import Options
from gradir.passes.plan import Plan, lower
from gradir.passes.typical import TypicalSizes
from gradir.runtime.compiler import ToolchainError
from gradir.runtime.cuda.self_test import self_test_problem
from gradir.runtime.executable import Executable
from gradir.runtime.loading import Settings
from gradir.runtime.toolchains import toolchain_for

_SUBJECT = "generated kernels"
_LEAST_STEP_FLOPS, _LEAST_RUN_FLOPS = 500_000, 200_000_000
"""Compiling takes seconds. A training step will run thousands of times, but another graph may run
only once. The choice depends on the graph alone, so that a resumed run takes the same kernels."""
_MOST_NODES = 50_000


def make_plan(graph: Graph, options: Options) -> Plan:
    """The plan that a session runs for `graph`."""
    if _is_dynamic(graph):
        options = replace(options, timer=None)  # there is no one size to time
        if options.kernels != "portable" and not options.backend.generates_for_any_size:
            return _without_toolchain(graph, options, "the input shapes keep changing")
    if options.kernels == "portable":
        return lower(graph, options, generated=False)
    if options.kernels == "auto" and (reason := _not_worth_compiling(graph)):
        return lower(graph, options, generated=False).with_fallback(_SUBJECT, reason)
    backend = options.backend
    if problem := toolchain_for(backend).problem() or self_test_problem(backend.target):
        return _without_toolchain(graph, options, problem)
    return lower(graph, options, generated=True)


def build_executable(graph: Graph, options: Options, settings: Settings) -> Executable:
    try:
        return Executable(make_plan(graph, options), settings)
    except ToolchainError as error:
        problem = error.cause
    return Executable(_without_toolchain(graph, options, problem), settings)


def _is_dynamic(graph: Graph) -> bool:
    return any(name.span for name in names_in(d for x in graph.inputs.values() for d in x.shape))


def _not_worth_compiling(graph: Graph) -> str | None:
    if len(graph.nodes) > _MOST_NODES:
        return f"a graph of more than {_MOST_NODES:,} nodes would take too long to compile"
    least = _LEAST_STEP_FLOPS if graph.updates else _LEAST_RUN_FLOPS
    if TypicalSizes(graph).of(count_flops(graph.nodes)) < least:
        return f"a run of fewer than {least:,} floating-point operations is not worth compiling"
    return None


def _without_toolchain(graph: Graph, options: Options, problem: str) -> Plan:
    if options.kernels == "generated":
        raise DeviceError(f"cannot generate kernels: {problem}", hint="use kernels='portable'")
    _warn_once(f"running portable kernels, which are slower: {problem}")
    return lower(graph, options, generated=False).with_fallback(_SUBJECT, problem)


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=2)
