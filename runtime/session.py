"""A compiled graph, with its state."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike

from gradir.ir import Array, Graph, GraphError, OptionError, ShapeError
from gradir.ir.binding import bind
from gradir.ir.errors import FeedError
from gradir.passes.pipeline import Options, fix_sizes, optimize
from gradir.runtime.devices import require_device
from gradir.runtime.executable import Executable
from gradir.runtime.state import StateBuffers

_CACHED_SHAPES = 8


class Session:
    """Runs a graph, optimised for each set of shapes that it is fed. `gr.compile` makes one."""

    def __init__(
        self, graph: Graph, *, device: str = "auto", threads: int | None = None, **options: Any
    ) -> None:
        if not isinstance(graph, Graph):
            raise GraphError(
                f"only a graph can be compiled, not a {type(graph).__name__}",
                hint='write gr.Graph({"y": y})',
            )
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise OptionError(f"threads must be a positive integer, not {threads!r}")
        self._options = Options(target=require_device(device), **options)
        self._graph = fix_sizes(graph, self._options.sizes)
        self._threads = threads
        changing = {name: graph.state[name] for name in graph.updates}
        self._buffers = StateBuffers(changing, self._options.target)
        self._executables: OrderedDict[tuple[int, ...], Executable] = OrderedDict()
        self._lock = threading.RLock()

    @property
    def graph(self) -> Graph:
        """The graph before optimisation. For the present values of its state, see `state`."""
        return self._graph

    @property
    def device(self) -> str:
        """Where the graph runs: "cpu", "cuda" or "cuda:N"."""
        return str(self._options.target)

    @property
    def state(self) -> dict[str, Array]:
        """A copy of all state as it is now, parameters included."""
        with self._lock:
            changed = self._buffers.read()
            initial = self._graph.state
            return {k: changed[k] if k in changed else initial[k].copy() for k in initial}

    def load_state(self, state: Mapping[str, ArrayLike]) -> None:
        """Set the state tensors that `state` names. If one does not fit, none changes."""
        with self._lock:
            graph = self._graph.with_state(state)
            given = [name for name in graph.state if name in state]
            self._buffers.write({k: graph.state[k] for k in given if k in graph.updates})
            if any(name not in graph.updates for name in given):  # it is compiled in
                self._graph = graph
                self._executables.clear()

    def run(self, feeds: Mapping[str, ArrayLike] | None = None) -> dict[str, Array]:
        """The outputs for these inputs. A training step advances the state, unless it fails."""
        arrays, sizes = bind(self._graph.inputs, {} if feeds is None else feeds)
        with self._lock:
            executable = self._executable(sizes)
            if self._graph.updates:
                return executable.step(arrays, self._buffers)
        return executable.run(arrays)

    def _executable(self, sizes: Mapping[str, int]) -> Executable:
        key = tuple(sizes.values())
        if key not in self._executables:
            self._executables[key] = self._specialize(sizes)
            if len(self._executables) > _CACHED_SHAPES:
                self._executables.popitem(last=False)
        self._executables.move_to_end(key)
        return self._executables[key]

    def _specialize(self, sizes: Mapping[str, int]) -> Executable:
        try:
            graph = self._graph.with_sizes(sizes)
        except ShapeError as error:
            given = ", ".join(f"{name} = {size}" for name, size in sizes.items())
            raise FeedError(f"with {given}, {error.cause}", origin=error.origin) from None
        return Executable(optimize(graph, self._options), self._options.target, self._threads)
