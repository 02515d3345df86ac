"""An executable: a plan loaded into onnxruntime, and the ways to run it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from gradir.ir import BOOL, Array, Check, Node, TensorType
from gradir.ir.errors import FeedError
from gradir.ir.traversal import nested_nodes
from gradir.onnx import Export, export
from gradir.onnx.export import has_next_state
from gradir.onnx.serializing import Stubs
from gradir.ops.branching import Misfit
from gradir.ops.kernel import Kernel
from gradir.passes.plan import Plan
from gradir.runtime.bad_indices import find_bad_index
from gradir.runtime.bindings import Bindings, DeviceBindings
from gradir.runtime.bridge import Entry, bridge_library
from gradir.runtime.dlpack import Feed
from gradir.runtime.gpus import using
from gradir.runtime.loading import (
    DEFAULT_SETTINGS,
    Settings,
    allocating,
    cause_of,
    raise_if_out_of_memory,
)
from gradir.runtime.opening import LoadedModel, buffer_types
from gradir.runtime.state import StateBuffers
from gradir.runtime.toolchains import toolchain_for
from gradir.runtime.varying import Sizes
from gradir.runtime.weights import shared_leaves, weight_on

_CACHED_TABLES = 1024
_MANY_NODES = 50_000
"""onnxruntime's optimiser and memory planner take more than linear time: too long beyond this."""


class Executable:
    """A plan loaded into onnxruntime, for one set of input shapes or a span of them."""

    def __init__(self, plan: Plan, settings: Settings = DEFAULT_SETTINGS) -> None:
        graph = plan.graph
        settings = replace(settings, free_early=plan.free_early, shared_arena=plan.shared_arena)
        self._entries: Mapping[Node, Entry] | None = None
        if plan.kernels == "generated":
            kernels = [node for node in nested_nodes(graph.nodes) if isinstance(node.op, Kernel)]
            with using(plan.backend.target):
                self._entries = toolchain_for(plan.backend).build(kernels, settings)
            settings = replace(settings, custom_ops=bridge_library(), skip_optimizer=True)
        exported, stubs = _export(plan, self._entries)
        target = plan.backend.target
        with allocating():
            self._weights = {k: weight_on(target, array) for k, array in exported.weights.items()}
        tables = (entry.table for entry in (self._entries or {}).values() if entry.table)
        table, self._table_input = next(tables, None), exported.size_table or ""
        self._table_values = lru_cache(_CACHED_TABLES)(table.values) if table else None
        self.swaps = has_next_state(graph)
        """Whether a step writes the next state to the spare set of buffers."""
        self._outputs = list(graph.outputs)
        checks = (check for check, _ in graph.checks)
        self._checks = dict(zip(exported.check_outputs, checks, strict=True))
        self._fetched = buffer_types(graph)
        self._fetched |= dict.fromkeys(exported.check_outputs, TensorType(BOOL, ()))
        self._bindings: Any = None
        self.source = graph
        """Where to look for the cause of a failed run. Its builder sets the unlowered graph."""
        if len(exported.model.graph.node) > _MANY_NODES:
            settings = replace(settings, free_early=True, skip_optimizer=True)
        self._loaded = LoadedModel(plan, exported.model, stubs, settings)

    @property
    def plan(self) -> Plan:
        """With any fallback that loading it has added."""
        return self._loaded.plan

    @property
    def session(self) -> Any:
        return self._loaded.session

    def export(self) -> Export:
        """The model that onnxruntime is given."""
        return _export(self.plan, self._entries)[0]

    def with_sizes(self, feeds: Mapping[str, Feed], sizes: Sizes) -> Mapping[str, Feed]:
        """The feeds, with the values of the formulas that a dynamic plan's kernels need."""
        if not self._table_values:
            return feeds
        return {**feeds, self._table_input: self._table_values(sizes)}

    def run(self, feeds: Mapping[str, Feed], state: StateBuffers | None = None) -> dict[str, Array]:
        """Run a plan that has no next state. On the CPU, several threads may do so at once."""
        loaded = self._loaded
        if not loaded.plan.backend.is_host:  # a replay would ignore feeds that are not bound
            return self.step(feeds, StateBuffers({}, loaded.plan.backend))
        try:
            held = {name: weight.value for name, weight in self._weights.items()}
            if state:
                held |= {name: state.current[name].value for name in loaded.plan.graph.updates}
            values = loaded.session.run(list(self._fetched), {**feeds, **held})
        except Exception as error:
            raise self._run_failure(error, lambda name: np.asarray(feeds[name])) from None
        for check, holds in zip(self._checks.values(), values[len(self._outputs) :], strict=True):
            if not holds:
                self._report(check, lambda name: np.asarray(feeds[name]))
        return dict(zip(self._outputs, values, strict=False))

    def step(
        self, feeds: Mapping[str, Feed], state: StateBuffers, on_device: bool = False
    ) -> dict[str, Any]:
        """Run any graph through bound buffers, and advance the state unless the run fails."""
        side = state.side
        self.upload(feeds, state, side)
        try:
            self._bindings.run(side)
        except Exception as error:
            self._run_without_capture(error, state)
        self.check(side)
        bindings = self._bindings
        is_copied = on_device and isinstance(bindings, DeviceBindings)
        fetch = bindings.copy_on_device if is_copied else bindings.read
        outputs = {name: fetch(side, name) for name in self._outputs}
        if self.swaps:
            state.swap()
        return outputs

    def upload(self, feeds: Mapping[str, Feed], state: StateBuffers, side: int) -> None:
        """Write the feeds of the next run that reads this side of the state."""
        if self._bindings is None or self._bindings.set_count != state.set_count:
            with allocating():
                self._bindings = self._bind(feeds, state)
        self._bindings.write(side, feeds)

    def launch(self, state: StateBuffers) -> None:
        """Start a run on a GPU, with the uploaded feeds."""
        try:
            self._bindings.launch(state.side, wait=False)
        except Exception as error:
            self._run_without_capture(error, state)

    def wait(self, side: int) -> None:
        try:
            self._bindings.wait(side)
        except Exception as error:
            raise self._run_failure(error, partial(self._bindings.fed, side)) from None

    def check(self, side: int) -> None:
        """Report the checks that a finished run has failed."""
        for name, check in self._checks.items():
            if not self._bindings.read(side, name):
                self._report(check, partial(self._bindings.fed, side))

    def read(self, side: int, outputs: Iterable[str]) -> dict[str, Array]:
        return {name: self._bindings.read(side, name) for name in outputs}

    def _bind(self, feeds: Mapping[str, Feed], state: StateBuffers) -> Bindings:
        arguments = self.session, self.plan, feeds, self._fetched, state, self._weights
        if self.plan.backend.is_host:
            return Bindings(*arguments)
        return DeviceBindings(*arguments, replays=self._loaded.replays)

    def _run_without_capture(self, error: Exception, state: StateBuffers) -> None:
        """Repeat a run whose kernels turn out to refuse capture. Raise any other error."""
        if not self._loaded.replays or "captur" not in str(error).lower():
            raise self._run_failure(error, partial(self._bindings.fed, state.side)) from None
        feeds = self._bindings.uploaded(state.side)
        reason = f"the capture fails ({cause_of(error)})"
        exported, stubs = _export(self.plan, self._entries)
        self._loaded = self._loaded.without_replay(exported.model, stubs, reason)
        self._bindings = None
        self.upload(feeds, state, state.side)
        self.launch(state)
        self.wait(state.side)

    def _report(self, check: Check, feed: Callable[[str], Array]) -> None:
        if check.fatal:
            raise find_bad_index(self.source, check, feed) or FeedError(check.message)
        warnings.warn(check.message, RuntimeWarning, stacklevel=6)

    def _run_failure(self, error: Exception, feed: Callable[[str], Array]) -> FeedError:
        raise_if_out_of_memory(error)
        is_on_host = self.plan.backend.is_host  # after a failure, a GPU may not give the feeds back
        bad_index = find_bad_index(self.source, None, feed) if is_on_host else None
        ops = (node.op for node in nested_nodes(self.source.nodes))
        hints = (
            f"one branch does not fit these sizes: {op.cause}"
            for op in ops
            if isinstance(op, Misfit)
        )
        cause = f"the graph cannot run on these inputs: {cause_of(error)}"
        return bad_index or FeedError(cause, hint=next(hints, ""))


def _export(plan: Plan, entries: Mapping[Node, Entry] | None) -> tuple[Export, Stubs]:
    graph, target, stubs, fed = plan.graph, plan.backend.target, Stubs(), shared_leaves(plan)
    return export(graph, target, for_session=True, entries=entries, stubs=stubs, fed=fed), stubs
