"""A compiled graph, with its state."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gradir.ir import Array, Graph
from gradir.ir.graph import require_graph
from gradir.onnx.export import refuse_bfloat16_interface
from gradir.passes.backends import backend_for
from gradir.passes.pipeline import Options, fix_sizes, optimize
from gradir.passes.plan import Plan
from gradir.runtime.devices import require_device
from gradir.runtime.loading import CudaOptions, Settings
from gradir.runtime.planning import make_plan
from gradir.runtime.program import Program
from gradir.runtime.state import StateBuffers
from gradir.runtime.tuning import DeviceTimer


class Session:
    """A graph with its state, compiled for the shapes that it is fed. `gr.compile` makes one."""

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
        refuse_bfloat16_interface(graph)
        self.settings = Settings(threads=threads, cuda=CudaOptions() if cuda is None else cuda)
        backend = backend_for(require_device(device))
        timer = DeviceTimer(backend, self.settings) if tune else None
        self._options = Options(backend=backend, timer=timer, **options)
        self._program = Program(fix_sizes(graph, self._options.sizes), self._options, self.settings)
        self._is_bound = bool(graph.updates) or not backend.is_host
        self._buffers = StateBuffers({name: graph.state[name] for name in graph.updates}, backend)
        self._lock = threading.RLock()
        inputs = self.graph.inputs
        if graph.memory is not None and all(x.type.is_static for x in inputs.values()):
            # A memory mode that cannot be carried out is reported now, not by the first run.
            zeros = {k: np.zeros([*map(int, x.shape)], x.dtype) for k, x in inputs.items()}
            self._program.prepare(zeros, self._buffers)

    @property
    def graph(self) -> Graph:
        """The graph before optimisation. For the present values of its state, see `state`."""
        return self._program.graph

    @property
    def device(self) -> str:
        """Where the graph runs: "cpu", "cuda" or "cuda:N"."""
        return str(self._options.backend.target)

    @property
    def state(self) -> dict[str, Array]:
        """A copy of all state as it is now, parameters included."""
        with self._lock:
            changed = self._buffers.read()
            initial = self.graph.state
            return {k: changed[k] if k in changed else initial[k].copy() for k in initial}

    def load_state(self, state: Mapping[str, ArrayLike]) -> None:
        """Set the state tensors that `state` names. If one does not fit, none changes."""
        with self._lock:
            graph = self.graph.with_state(state)
            given = [name for name in graph.state if name in state]
            self._buffers.write({k: graph.state[k] for k in given if k in graph.updates})
            if any(name not in graph.updates for name in given):  # it is compiled in
                self._program = Program(graph, self._options, self.settings)

    def run(self, feeds: Mapping[str, ArrayLike] | None = None) -> dict[str, Array]:
        """The outputs for these inputs. A training step advances the state, unless it fails."""
        with self._lock:
            given = {} if feeds is None else feeds
            if self._is_bound:
                outputs = self._program.step(given, self._buffers)
                self._buffers.swap()
                return outputs
            arrays, executable = self._program.prepare(given, self._buffers)
        return executable.run(arrays)

    def optimized(self, sizes: Mapping[str, int]) -> Graph:
        """The optimised graph of standard ops, for these values of the named sizes."""
        return optimize(self._program.specialized(sizes, self._buffers), self._options)

    def plan(self, sizes: Mapping[str, int] | None = None) -> Plan:
        """What the next run launches, for these values of the named sizes."""
        return make_plan(self._program.specialized(sizes or {}, self._buffers), self._options)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {self.device} of {self.graph!r}>"
