"""A training step that a GPU works on while the host prepares the next."""

from __future__ import annotations

from collections.abc import Mapping

from gradir.ir import Array, Graph
from gradir.runtime.executable import Executable
from gradir.runtime.state import StateBuffers


class RunningStep:
    """It writes only the spare set of the state, which is taken up once its checks have held.

    Its methods need the session's lock.
    """

    def __init__(self, executable: Executable, state: StateBuffers) -> None:
        self._executable, self._state, self._side = executable, state, state.side
        self.next_side = 1 - state.side if executable.swaps else state.side
        self._is_launched = self._is_finished = False
        self._failure: Exception | None = None
        self._scalars: Mapping[str, Array] | None = None

    def launch(self) -> None:
        """Start on the feeds that have been uploaded for the state's present side."""
        self._executable.launch(self._state)
        self._is_launched = True

    def finish(self) -> None:
        """Wait for the device, and advance the state unless the step has failed."""
        if self._is_finished:
            return
        try:
            self._executable.wait(self._side)
            if self._is_launched:  # or else an interrupt has cut the launch short
                self._executable.check(self._side)
                self._state.side = self.next_side
        except Exception as error:  # it is the starter's to see, whoever happens to wait
            self._failure = error
        self._is_finished = True

    def require_success(self) -> None:
        self.finish()
        if self._failure:
            raise self._failure

    def fetch(self) -> None:
        """Finish, and copy the scalar outputs before a later run overwrites them."""
        self.finish()
        if self._scalars is None and self._is_launched and not self._failure:
            names = scalar_outputs(self._executable.plan.graph)
            self._scalars = self._executable.read(self._side, names)

    def scalars(self) -> Mapping[str, Array]:
        self.fetch()
        self.require_success()
        return self._scalars or {}


def scalar_outputs(graph: Graph) -> list[str]:
    return [name for name, tensor in graph.outputs.items() if tensor.size == 1]
