"""A compiled graph, with its state."""

from __future__ import annotations

import json
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
from numpy.typing import ArrayLike

from gradir.ir import Array, Graph
from gradir.ir.arrays import CopiedOnAccess, Memory
from gradir.ir.graph import fitting_state, require_graph
from gradir.ir.leaves import mapped_files
from gradir.ir.mapped import require_unchanged
from gradir.onnx.export import refuse_bfloat16_interface
from gradir.passes.backends import backend_for
from gradir.passes.pipeline import Options, fix_sizes, optimize
from gradir.passes.plan import Plan
from gradir.runtime.devices import require_device
from gradir.runtime.executable import Executable
from gradir.runtime.loading import CudaOptions, Settings, allocating
from gradir.runtime.planning import build_executable
from gradir.runtime.program import Program
from gradir.runtime.state import StateBuffers
from gradir.runtime.steps import RunningStep
from gradir.runtime.tuning import DeviceTimer
from gradir.runtime.varying import SizeLog

LEAST_UNCOPIED_BYTES = 16 << 20


class _Loan(NamedTuple):
    """A program that reads another session's state where it lies."""

    program: Program
    lender: Session
    lender_graph: Graph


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
        self.settings = Settings(threads=threads, cuda=Settings.cuda if cuda is None else cuda)
        backend = backend_for(require_device(device))
        timer = DeviceTimer(backend, self.settings) if tune else None
        self._options = Options(backend=backend, timer=timer, **options)
        self._size_logs: dict[str, SizeLog] = defaultdict(SizeLog)
        """For each of its programs, and for that of a session which shares its state."""
        self._files = mapped_files(graph.nodes)
        require_unchanged(self._files)
        graph = fix_sizes(graph, self._options.sizes)
        self._program = Program(graph, self._options, self.settings, self._size_logs["run"])
        self._is_bound = bool(graph.updates) or not backend.is_host
        with allocating():
            self._buffers = StateBuffers({k: graph.state[k] for k in graph.updates}, backend)
        self._lock = threading.RLock()
        self._running: RunningStep | None = None
        self._loan: _Loan | None = None
        self._borrowers: WeakSet[Session] = WeakSet()
        self._is_lending = False
        inputs = self.graph.inputs
        if graph.memory is not None and all(x.type.is_static for x in inputs.values()):
            # A memory mode that cannot be carried out is reported now, not by the first run.
            zeros = {k: np.zeros([*map(int, x.shape)], x.dtype) for k, x in inputs.items()}
            self._program.prepare(zeros, self._buffers)

    @property
    def graph(self) -> Graph:
        """The graph before optimisation. For the present values of its state, see `state`."""
        if self._loan:  # what it has borrowed is frozen state here, and so part of the graph
            with self._lock:
                self._settle()
        return self._program.graph

    @property
    def device(self) -> str:
        """Where the graph runs: "cpu", "cuda" or "cuda:N"."""
        return str(self._options.backend.target)

    @property
    def state(self) -> dict[str, Array]:
        """A copy of all state as it is now, parameters included."""
        with self._lock:
            self._settle()
            return self._finished_state()

    def load_state(self, state: Mapping[str, ArrayLike]) -> None:
        """Set the state tensors that `state` names. If one does not fit, none changes."""
        with self._lock:
            self._settle()
            self._recall_loans()
            given = fitting_state(self.graph, state)
            changing = self.graph.updates.keys() & given.keys()
            self._buffers.write({name: given.pop(name) for name in changing})
            if new := {k: v for k, v in given.items() if Memory(v) != Memory(self.graph.state[k])}:
                self._program = self._program.with_graph(self.graph.with_state(new))
                self._files = mapped_files(self.graph.nodes)

    def run(
        self, feeds: Mapping[str, Any] | None = None, *, on_device: bool = False
    ) -> dict[str, Any]:
        """The outputs for these inputs. A training step advances the state, unless it fails.

        A feed may be on the session's GPU already, if it exports DLPack. With `on_device` the
        outputs stay there, as new arrays that export DLPack. Otherwise they are NumPy arrays.
        """
        with self._lock:
            given = {} if feeds is None else feeds
            require_unchanged(self._files)
            if self._loan:
                return self._loan.program.step(given, self._loan.lender._buffers, on_device)
            if self._borrowers:
                self._recall_loans()
            if self._is_bound:
                if self._running:
                    self._settle()
                return self._program.step(given, self._buffers, on_device)
            arrays, executable = self._program.prepare(given, self._buffers)
        return executable.run(arrays)

    def optimized(self, sizes: Mapping[str, int]) -> Graph:
        """The optimised graph of standard ops, for these values of the named sizes."""
        return optimize(self._specialized(sizes), self._options)

    def plan(self, sizes: Mapping[str, int] | None = None) -> Plan:
        """What the next run launches, for these values of the named sizes.

        After a run with these sizes, it also has the fallbacks that compiling and loading took.
        """
        with self._lock:
            self._settle()
            return self._program.plan(sizes or {}, self._buffers)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {self.device} of {self._program.graph!r}>"

    def _specialized(self, sizes: Mapping[str, int]) -> Graph:
        with self._lock:
            self._settle()
            return self._program.specialized(sizes, self._buffers)

    def _build(self, sizes: Mapping[str, int], settings: Settings) -> Executable:
        """An executable like that of the next run, but with other settings."""
        return build_executable(self._specialized(sizes), self._options, settings)

    def _finished_state(self) -> dict[str, Array]:
        """The state without the work of a step that is still running."""
        with self._lock:
            changed = self._buffers.read()
            state = CopiedOnAccess({**self.graph.state, **changed})
            frozen = sum(x.nbytes for name, x in self.graph.state.items() if name not in changed)
            # Some libraries, such as JAX, take a dict's subclass for a single value.
            return state if frozen >= LEAST_UNCOPIED_BYTES else dict(state)

    def _views(self) -> dict[str, Array]:
        """The same without copies. The arrays are read-only, and valid until the next step."""
        with self._lock:
            return {**self.graph.state, **{k: x.view() for k, x in self._buffers.current.items()}}

    @property
    def _size_history(self) -> str:
        """The sizes that have chosen its plans so far, as JSON."""
        return json.dumps({role: log.as_json() for role, log in self._size_logs.items()})

    @_size_history.setter
    def _size_history(self, text: str) -> None:
        saved = json.loads(text)
        for role in {*saved, *self._size_logs}:
            self._size_logs[role].restore(saved.get(role, SizeLog().as_json()))

    def _settle(self) -> None:
        """Wait for the step that is running, so that nobody sees it half done."""
        if self._running:
            self._running.fetch()
            self._running = None
        if self._loan:
            lender, self._loan = self._loan.lender, None
            lender._borrowers.discard(self)
            self.load_state(lender._views())

    def _share_state(self, lender: Session) -> None:
        """As `load_state` of the lender's state, but what that trains is copied only if need be.

        That is when the lender's state changes outside `_lending`, or this session's is asked for.
        """
        with self._lock:
            if self._loan and self._loan[1:] == (lender, lender.graph):
                return
            if self._loan and self._loan.lender is lender:  # its frozen state has changed
                self._loan = None
            own, theirs = self.graph.variables, lender.graph.variables
            trained = [name for name in own if name in lender.graph.updates]
            is_alike = all(own[name].type == theirs[name].type for name in trained)
            if trained and (self.graph.updates or self.device != lender.device or not is_alike):
                self.load_state(lender._views())
                return
            frozen = (own.keys() & theirs.keys()) - {*trained}
            self.load_state({name: lender.graph.state[name] for name in frozen})
            if trained:
                self._borrow(lender, trained)

    def _borrow(self, lender: Session, names: Sequence[str]) -> None:
        own = self.graph.variables
        reading = self.graph.replace(updates={own[name]: own[name] for name in names})
        program = self._program.with_graph(reading, lender._size_logs["borrower"])
        self._loan = _Loan(program, lender, lender.graph)
        lender._borrowers.add(self)
        self._lock = lender._lock  # with two, a run could see half a step, or the two deadlock

    @contextmanager
    def _lending(self) -> Iterator[None]:
        """A session that borrows this one's state meanwhile follows its changes."""
        with self._lock:
            self._recall_loans()
        self._is_lending = True
        try:
            yield
        finally:
            self._is_lending = False

    def _recall_loans(self) -> None:
        for borrower in [] if self._is_lending else list(self._borrowers):
            with borrower._lock:
                borrower._settle()

    def _start(self, feeds: Mapping[str, Any], after: RunningStep | None) -> RunningStep:
        """Upload `feeds` while the step `after` runs, and launch theirs once it has succeeded."""
        with self._lock:
            require_unchanged(self._files)
            if self._program.switches or self._running is not after:
                self._settle()
            arrays, executable = self._program.prepare(feeds, self._buffers)
            side = self._running.next_side if self._running else self._buffers.side
            executable.upload(arrays, self._buffers, side)
            if after:
                after.require_success()
            step = self._running = RunningStep(executable, self._buffers)
            step.launch()
            if after:
                after.fetch()
            return step
