"""A program: a graph with the executables that have been built from it."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from gradir.ir import Array, Graph, ShapeError
from gradir.ir.binding import bind
from gradir.ir.errors import FeedError
from gradir.passes.pipeline import Options
from gradir.passes.specialization import find_switches, specialize
from gradir.runtime.executable import Executable
from gradir.runtime.loading import Settings
from gradir.runtime.planning import build_executable
from gradir.runtime.state import StateBuffers

_CACHED_SHAPES = 8
Key: TypeAlias = tuple[frozenset[Any], tuple[bool, ...]]
"""The types of the feeds, and the values of the switches."""


class Program:
    """A graph, compiled for each set of shapes that it is fed. The state is the caller's."""

    def __init__(self, graph: Graph, options: Options, settings: Settings) -> None:
        self.graph, self.options, self.settings = graph, options, settings
        self._switches = find_switches(graph)
        self._executables: OrderedDict[Key, Executable] = OrderedDict()
        self._has_evicted = False

    def specialized(self, sizes: Mapping[str, int], state: StateBuffers) -> Graph:
        """The graph for these values of its named sizes, and for this state's switches."""
        try:
            graph = self.graph.with_sizes(sizes)
        except ShapeError as error:
            given = ", ".join(f"{name} = {size}" for name, size in sizes.items())
            raise FeedError(f"with {given}, {error.cause}", origin=error.origin) from None
        return specialize(graph, dict(zip(self._switches, self._positions(state), strict=True)))

    def prepare(self, feeds: Any, state: StateBuffers) -> tuple[Mapping[str, Array], Executable]:
        """The checked feeds, and their executable. Feeds like earlier ones need no checking."""
        positions = self._positions(state)
        key = (_signature(feeds), positions) if isinstance(feeds, dict) else None
        if key is None or key not in self._executables:
            feeds, sizes = bind(self.graph.inputs, feeds)
            key = _signature(feeds), positions
            if key not in self._executables:
                graph = self.specialized(sizes, state)
                self._executables[key] = build_executable(graph, self.options, self.settings)
                if len(self._executables) > _CACHED_SHAPES:
                    self._evict()
        self._executables.move_to_end(key)
        return feeds, self._executables[key]

    def step(self, feeds: Any, state: StateBuffers) -> dict[str, Array]:
        """The outputs. The next state is left in the spare buffers, for the caller to take up."""
        arrays, executable = self.prepare(feeds, state)
        return executable.step(arrays, state)

    def _positions(self, state: StateBuffers) -> tuple[bool, ...]:
        return tuple([bool(state.current[name].read()) for name in self._switches])

    def _evict(self) -> None:
        _, oldest = self._executables.popitem(last=False)
        if oldest.plan.kernels == "generated" and not self._has_evicted:
            self._has_evicted = True
            warnings.warn(
                f"this session has met more than {_CACHED_SHAPES} sets of input shapes, and "
                "compiles kernels for each; pad the inputs, or pass kernels='portable'",
                RuntimeWarning,
                stacklevel=2,
            )


def _signature(feeds: Mapping[str, Any]) -> frozenset[Any]:
    return frozenset([type(x) is np.ndarray and (k, x.shape, x.dtype) for k, x in feeds.items()])
