"""A program: a graph with the executables that have been built from it."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from gradir.ir import Graph, ShapeError
from gradir.ir.binding import bind_with
from gradir.ir.errors import FeedError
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

_CACHED_SHAPES = 8
_ARENA_PER_PEAK = 2  # an arena grows by doubling
Key: TypeAlias = tuple[frozenset[Any], tuple[bool, ...]]
"""The types of the feeds, and the values of the switches."""
_UNCHECKED = frozenset([False])


class Program:
    """A graph, compiled for each set of shapes that it is fed. The state is the caller's."""

    def __init__(self, graph: Graph, options: Options, settings: Settings) -> None:
        self.graph, self.options, self.settings = graph, options, settings
        self.switches = find_switches(graph)
        """The state whose values select an executable, along with the feeds' shapes."""
        self._executables: OrderedDict[Key, Executable] = OrderedDict()
        self._warnings: set[str] = set()

    def with_graph(self, graph: Graph) -> Program:
        return Program(graph, self.options, self.settings)

    def specialized(self, sizes: Mapping[str, int], state: StateBuffers) -> Graph:
        """The graph for these values of its named sizes, and for this state's switches."""
        try:
            graph = self.graph.with_sizes(sizes)
        except ShapeError as error:
            given = ", ".join(f"{name} = {size}" for name, size in sizes.items())
            raise FeedError(f"with {given}, {error.cause}", origin=error.origin) from None
        return specialize(graph, dict(zip(self.switches, self._positions(state), strict=True)))

    def plan(self, sizes: Mapping[str, int], state: StateBuffers) -> Plan:
        """That of the executable for these sizes, if there is one. Otherwise a new one."""
        graph = self.specialized(sizes, state)
        types = frozenset((name, x.shape, x.dtype) for name, x in graph.inputs.items())
        built = self._executables.get((types, self._positions(state)))
        return built.plan if built else make_plan(graph, self.options)

    def prepare(self, feeds: Any, state: StateBuffers) -> tuple[Mapping[str, Feed], Executable]:
        """The checked feeds, and their executable. Feeds like earlier ones need no checking."""
        positions = self._positions(state) if self.switches else ()
        key = _signature(feeds) if isinstance(feeds, dict) else _UNCHECKED, positions
        executable = self._executables.get(key)
        if executable is None:
            accept = partial(conform_feed, self.options.backend.target)
            feeds, sizes = bind_with(accept, self.graph.inputs, feeds)
            key = frozenset((name, x.shape, x.dtype) for name, x in feeds.items()), positions
            executable = self._executables.get(key) or self._build(key, sizes, state)
        self._executables.move_to_end(key)
        return feeds, executable

    def step(self, feeds: Any, state: StateBuffers, on_device: bool = False) -> dict[str, Any]:
        """The outputs. The state advances, unless the run fails."""
        arrays, executable = self.prepare(feeds, state)
        return executable.step(arrays, state, on_device)

    def _positions(self, state: StateBuffers) -> tuple[bool, ...]:
        return tuple([bool(state.current[name].read()) for name in self.switches])

    def _build(self, key: Key, sizes: Mapping[str, int], state: StateBuffers) -> Executable:
        graph = self.specialized(sizes, state)
        executable = build_executable(graph, self.options, self.settings)
        executable.source = graph
        if len(self._executables) >= _CACHED_SHAPES:
            self._drop_oldest()
            if executable.plan.kernels == "generated":
                self._warn_once(
                    f"this session has met more than {_CACHED_SHAPES} sets of input shapes, and "
                    "compiles kernels for each; pad the inputs, or pass kernels='portable'"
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


def _signature(feeds: Mapping[str, Any]) -> frozenset[Any]:
    """It matches a key only if all feeds are NumPy arrays that need no conversion."""
    return frozenset([type(x) is np.ndarray and (k, x.shape, x.dtype) for k, x in feeds.items()])
