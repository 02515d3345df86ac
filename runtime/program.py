"""A program: a graph with the executables that have been built from it."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, TypeAlias, TypeVar

import numpy as np

from gradir.ir import Dim, Graph, GraphError, OptionError, ShapeError
from gradir.ir.binding import bind_with, size_names
from gradir.ir.errors import BuildError, FallbackWarning, FeedError
from gradir.passes.dynamic_sizes import Formulas
from gradir.passes.footprint import peak_memory
from gradir.passes.pipeline import Options
from gradir.passes.plan import Plan
from gradir.passes.specialization import find_switches, specialize
from gradir.runtime.dlpack import Feed, conform_feed
from gradir.runtime.executable import Executable
from gradir.runtime.gpus import free_memory
from gradir.runtime.loading import Settings
from gradir.runtime.planning import build_executable, make_plan
from gradir.runtime.state import StateBuffers
from gradir.runtime.varying import Samples, SizeLog, SizePolicy, Sizes, sizes_of, zeros_in

_CACHED_PLANS, _CACHED_SIZES = 8, 4096
_ARENA_PER_PEAK = 2  # an arena grows by doubling
Dims: TypeAlias = tuple[tuple[str, Dim], ...]
"""What stands for each named size in a plan: an integer, or a name with a span."""
Value = TypeVar("Value")
Key: TypeAlias = tuple[Dims, tuple[bool, ...]]
"""The sizes, and the values of the switches."""


class Program:
    """A graph, compiled for the shapes that it is fed. The state is the caller's."""

    def __init__(self, graph: Graph, options: Options, settings: Settings, log: SizeLog) -> None:
        self.graph, self.options, self.settings = graph, options, settings
        self.switches = find_switches(graph)
        """The state whose values select an executable, along with the feeds' shapes."""
        backend = options.backend
        can_vary = backend.generates_for_any_size or options.kernels != "generated"
        self._policy = SizePolicy(graph, backend.fixed_plans if can_vary else None, log)
        self._executables: OrderedDict[Key, Executable] = OrderedDict()
        self._samples: dict[tuple[str, ...], Samples] = {}
        """Those that the dynamic plans were made for, by the sizes that are 0."""
        self._refused: set[Dims] = set()
        """Those for which no dynamic plan can be made."""
        self._checked: dict[frozenset[Any], Sizes] = {}
        self._dynamic: dict[Sizes, Dims] = {}
        self._warnings: set[str] = set()

    def with_graph(self, graph: Graph, log: SizeLog | None = None) -> Program:
        return Program(graph, self.options, self.settings, log or self._policy.log)

    def specialized(self, sizes: Mapping[str, Dim], state: StateBuffers) -> Graph:
        """The graph for these values of its named sizes, and for this state's switches."""
        try:
            graph = self.graph.with_sizes(sizes)
        except ShapeError as error:
            given = ", ".join(f"{name} = {size}" for name, size in self._in_axis_order(sizes))
            raise FeedError(f"with {given}, {error.cause}", origin=error.origin) from None
        return specialize(graph, dict(zip(self.switches, self._positions(state), strict=True)))

    def plan(self, sizes: Mapping[str, int], state: StateBuffers) -> Plan:
        """That of the executable for these sizes, if there is one. Otherwise a new one."""
        known = {name: sizes[name] for name in size_names(self.graph.inputs) if name in sizes}
        dims: Dims = sizes_of(known)
        is_whole = len(known) == len(size_names(self.graph.inputs))
        if is_whole and (samples := self._policy.peek(sizes_of(known))):
            spans = self._with_spans(sizes_of(known), samples, state)
            dims = dims if spans in self._refused else spans
        graph = self.specialized({**sizes, **dict(dims)}, state)
        built = self._executables.get((dims, self._positions(state)))
        return built.plan if built else make_plan(graph, self.options)

    def prepare(self, feeds: Any, state: StateBuffers) -> tuple[Mapping[str, Feed], Executable]:
        """The checked feeds, and their executable. Feeds like earlier ones need no checking."""
        sizes = self._checked.get(_signature(feeds)) if isinstance(feeds, dict) else None
        if sizes is None:
            accept = partial(conform_feed, self.options.backend.target)
            feeds, values = bind_with(accept, self.graph.inputs, feeds)
            types = frozenset((name, x.shape, x.dtype) for name, x in feeds.items())
            sizes = _remember(self._checked, types, sizes_of(values))
        if samples := self._policy.observe(sizes):
            executable = self._dynamic_executable(sizes, samples, state)
        else:
            executable = self._executable(sizes, state)
        return executable.with_sizes(feeds, sizes), executable

    def step(
        self, feeds: Any, state: StateBuffers, on_device: bool = False, *, copies: bool = True
    ) -> dict[str, Any]:
        """The outputs. The state advances, unless the run fails.

        Without `copies`, a large plan on the host keeps no buffers for its feeds and outputs.
        """
        arrays, executable = self.prepare(feeds, state)
        plan = executable.plan
        if not copies and plan.backend.is_host and plan.shared_arena and not executable.swaps:
            return executable.run(arrays, state)
        return executable.step(arrays, state, on_device)

    def _executable(self, dims: Dims, state: StateBuffers) -> Executable:
        key = dims, self._positions(state) if self.switches else ()
        executable = self._executables.get(key) or self._build(key, state)
        self._executables.move_to_end(key)
        return executable

    def _dynamic_executable(
        self, sizes: Sizes, samples: Samples, state: StateBuffers
    ) -> Executable:
        """Or else a fixed one, as when a budget holds for each batch but not for the whole span."""
        dims = self._dynamic_dims(sizes, samples, state)
        if dims in self._refused:
            return self._executable(sizes, state)
        try:
            return self._executable(dims, state)
        except (BuildError, FeedError, GraphError, OptionError) as error:
            cause = error.cause
        executable = self._executable(sizes, state)  # it fails too if these sizes are to blame
        if not self._refused:
            subject = "each set of input shapes is compiled on its own, as no plan serves all"
            warnings.warn(f"{subject}: {cause}", FallbackWarning, stacklevel=2)
        self._refused.add(dims)
        return executable

    def _in_axis_order(self, sizes: Mapping[str, Dim]) -> list[tuple[str, Dim]]:
        axes = [str(dim) for x in self.graph.inputs.values() for dim in x.shape]
        return [(name, sizes[name]) for name in dict.fromkeys([*axes, *sizes]) if name in sizes]

    def _positions(self, state: StateBuffers) -> tuple[bool, ...]:
        return tuple([bool(state.current[name].read()) for name in self.switches])

    @cached_property
    def _formulas(self) -> Formulas:
        return Formulas(self.graph)

    def _with_spans(self, sizes: Sizes, samples: Samples, state: StateBuffers) -> Dims:
        """Or else the sizes themselves, if a branch does not fit them and the spans hide that."""
        if misfits := self._formulas.misfits(dict(sizes)):  # a kernel would not notice
            self.specialized(dict(sizes), state)
        dims = self._policy.dims(self._formulas, sizes, samples)
        return sizes if misfits and misfits != self._formulas.misfits(dims) else tuple(dims.items())

    def _dynamic_dims(self, sizes: Sizes, samples: Samples, state: StateBuffers) -> Dims:
        if samples != self._samples.get(zeros := zeros_in(sizes)):
            dims = self._with_spans(sizes, samples, state)
            kept = (dims, *self._policy.log.steady)
            for key in list(self._executables):
                if key[0] not in kept and zeros_in(key[0]) == zeros:
                    del self._executables[key]
            self._samples[zeros], self._dynamic = samples, {sizes: dims}
        known = self._dynamic.get(sizes)
        return known or _remember(self._dynamic, sizes, self._with_spans(sizes, samples, state))

    def _build(self, key: Key, state: StateBuffers) -> Executable:
        graph = self.specialized(dict(key[0]), state)
        executable = build_executable(graph, self.options, self.settings)
        executable.source = graph
        if len(self._executables) >= _CACHED_PLANS:
            self._drop_oldest()
            if executable.plan.kernels == "generated":
                self._warn_once(
                    f"this session has needed more than {_CACHED_PLANS} plans for its inputs, "
                    "and compiles kernels for each; pad the inputs, or pass kernels='portable'"
                )
        if self._executables and not self.options.backend.is_host:
            self._make_room(_ARENA_PER_PEAK * peak_memory(executable.plan.graph))
        self._executables[key] = executable
        return executable

    def _make_room(self, size: int) -> None:
        """Each executable keeps an arena of its own, since its CUDA graphs hold the addresses."""
        while self._executables and free_memory(self.options.backend.target) < size:
            self._drop_oldest()
            self._warn_once(
                "the GPU has no room for all the input shapes that this session has met, so it "
                "compiles some of them again; pad the inputs, or leave out a ragged last batch"
            )

    def _drop_oldest(self) -> None:
        self._executables.popitem(last=False)

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _remember(known: dict[Any, Value], key: Any, value: Value) -> Value:
    if len(known) >= _CACHED_SIZES:
        known.clear()
    known[key] = value
    return value


def _signature(feeds: Mapping[str, Any]) -> frozenset[Any]:
    """It matches a key only if all feeds are NumPy arrays that need no conversion."""
    return frozenset([type(x) is np.ndarray and (k, x.shape, x.dtype) for k, x in feeds.items()])
