"""A compiled graph, with its state."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from gradir.ir import Array, Graph, ShapeError
from gradir.ir.binding import bind
from gradir.ir.errors import FeedError
from gradir.ir.graph import require_graph
from gradir.passes.pipeline import Options, fix_sizes, optimize
from gradir.passes.precision.refresh import REFRESH, assume_refresh
from gradir.runtime.devices import require_device
from gradir.runtime.executable import Executable
from gradir.runtime.loading import CudaOptions, Settings
from gradir.runtime.state import StateBuffers
from gradir.runtime.tuning import DeviceTimer

_CACHED_SHAPES = 8
Signature: TypeAlias = frozenset[Any]


class Session:
    """Runs a graph, optimised for each set of shapes that it is fed. `gr.compile` makes one."""

    def __init__(
        self,
        graph: Graph,
        *,
        device: str = "auto",
        threads: int | None = None,
        cuda: CudaOptions | None = None,
        tune: bool = False,
        **options: Any,
    ) -> None:
        require_graph(graph, "compiled")
        self.settings = Settings(threads=threads, cuda=CudaOptions() if cuda is None else cuda)
        target = require_device(device)
        timer = DeviceTimer(target, self.settings) if tune else None
        self._options = Options(target=target, timer=timer, **options)
        self._graph = fix_sizes(graph, self._options.sizes)
        self._is_bound = bool(graph.updates) or self._options.target.is_cuda
        changing = {name: graph.state[name] for name in graph.updates}
        self._buffers = StateBuffers(changing, self._options.target)
        self._executables: OrderedDict[tuple[Signature, bool], Executable] = OrderedDict()
        self._lock = threading.RLock()
        inputs = self._graph.inputs
        if graph.memory is not None and all(x.type.is_static for x in inputs.values()):
            # A memory mode that cannot be carried out is reported now, not by the first run.
            self._prepare({k: np.zeros([*map(int, x.shape)], x.dtype) for k, x in inputs.items()})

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
        with self._lock:
            arrays, executable = self._prepare({} if feeds is None else feeds)
            if self._is_bound:
                return executable.step(arrays, self._buffers)
        return executable.run(arrays)

    def optimized(self, sizes: Mapping[str, int]) -> Graph:
        """The graph that runs when the named sizes have these values."""
        try:
            graph = self._graph.with_sizes(sizes)
        except ShapeError as error:
            given = ", ".join(f"{name} = {size}" for name, size in sizes.items())
            raise FeedError(f"with {given}, {error.cause}", origin=error.origin) from None
        if REFRESH in graph.updates:
            graph = assume_refresh(graph, self._refreshes())
        return optimize(graph, self._options)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {self.device} of {self._graph!r}>"

    def _refreshes(self) -> bool:
        """Whether the next step takes adaptive loss scaling's statistics."""
        flag = self._buffers.sets[self._buffers.current].get(REFRESH)
        return flag is not None and bool(flag.read())

    def _prepare(self, feeds: Any) -> tuple[Mapping[str, Array], Executable]:
        """Check the feeds, unless they look like earlier ones that needed no conversion."""
        refresh = self._refreshes()
        key = (_signature(feeds), refresh) if isinstance(feeds, dict) else None
        if key is None or key not in self._executables:
            feeds, sizes = bind(self._graph.inputs, feeds)
            key = _signature(feeds), refresh
            if key not in self._executables:
                graph = self.optimized(sizes)
                self._executables[key] = Executable(graph, self._options.target, self.settings)
                if len(self._executables) > _CACHED_SHAPES:
                    self._executables.popitem(last=False)
        self._executables.move_to_end(key)
        return feeds, self._executables[key]


def _signature(feeds: Mapping[str, Any]) -> Signature:
    return frozenset([type(x) is np.ndarray and (k, x.shape, x.dtype) for k, x in feeds.items()])
