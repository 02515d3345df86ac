"""Finds a run's best epoch, and keeps its weights."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gradir.ir import Array, Graph, OptionError, Role
from gradir.ir.errors import FileError, suggest
from gradir.runtime.checkpoints import Checkpoint, checksum_of, without
from gradir.runtime.history import History
from gradir.runtime.resuming import Position, RunFile, best_path
from gradir.runtime.session import Session

_BEST = {"best": True}  # in place of a run, which tells the file from any other checkpoint


@dataclass(frozen=True)
class Goal:
    """The value of the history that a run should make least or greatest."""

    name: str
    sign: int
    """1 to minimise, -1 to maximise."""

    @classmethod
    def choose(cls, minimize: str | None, maximize: str | None, names: Sequence[str]) -> Goal:
        """By default it is the validation loss if there is validation, and otherwise the loss."""
        if minimize is not None and maximize is not None:
            raise OptionError("give minimize or maximize, not both")
        is_validated = any(name.startswith("validation_") for name in names)
        name = maximize or minimize or ("validation_loss" if is_validated else "loss")
        if name not in names:
            raise OptionError(
                f"the history will have no {name!r} to {'maximize' if maximize else 'minimize'}",
                hint=suggest(name, names),
            )
        return cls(name, -1 if maximize else 1)

    def cost(self, history: History, epoch: int | None) -> float:
        """The lower, the better. An epoch without a value is the worst."""
        column = history.get(self.name, [])
        value = column[epoch] if epoch is not None and epoch < len(column) else math.nan
        if not isinstance(value, float):
            raise OptionError(f"{self.name!r} is an array, so no epoch has the best")
        return math.inf if math.isnan(value) else self.sign * value

    def best_epoch(self, history: History) -> int | None:
        """The first of the best, if any has a value."""
        epochs = range(len(history.get(self.name, [])))
        return min([None, *epochs], key=lambda epoch: self.cost(history, epoch))

    def epochs_since_best(self, history: History) -> int:
        best = self.best_epoch(history)
        return len(history.get(self.name, [])) - (0 if best is None else best + 1)


class BestInMemory:
    """For a run without a checkpoint. It costs one copy of the weights that change."""

    def __init__(self, graph: Graph) -> None:
        self._names = [name for name in _model_state(graph) if name in graph.updates]
        self._weights: dict[str, Array] = {}

    def keep(self, state: Mapping[str, Array], position: Position) -> None:
        for name in self._names:
            self._weights[name] = state[name].copy()

    def restore(self, session: Session) -> None:
        session.load_state(self._weights)


class BestOnDisk:
    """A file beside the run's checkpoint.

    New weights wait under another name until the checkpoint refers to them. So whenever the
    process is killed, the weights that its checkpoint calls the best exist.
    """

    def __init__(self, graph: Graph, file: RunFile) -> None:
        self._names, self._file = _model_state(graph), file
        self._path = best_path(file.path)
        self.waiting = self._path.with_name(f"{self._path.name}.next")

    def start(self, position: Position) -> None:
        """Find the weights that a resumed run has kept, and refuse to replace another file."""
        for path in (self._path, self.waiting):
            if path.exists() and Checkpoint.read(path).run != _BEST:
                cause = f"{path} is in the way of the best weights"
                raise FileError(cause, hint="move it, or choose another checkpoint path")
        if self.waiting.exists() and checksum_of(self.waiting) == position.best_checksum:
            self.confirm()
        self.waiting.unlink(missing_ok=True)
        found = self._path.exists() and position.best_checksum == checksum_of(self._path)
        if position.best_epoch is not None and not found:
            cause = f"the weights of epoch {position.best_epoch + 1} are no longer in {self._path}"
            warnings.warn(f"{cause}, so the best of the epochs to come is kept", stacklevel=2)
            position.best_epoch, position.best_checksum = None, ""

    def keep(self, state: Mapping[str, Array], position: Position) -> None:
        weights = {name: state[name] for name in self._names}
        frozen = self._file.digests_of_frozen(weights)
        checkpoint = Checkpoint(without(weights, frozen), frozen, run=_BEST)
        position.best_checksum = checkpoint.write(self.waiting)

    def confirm(self) -> None:
        """Call it once the run's checkpoint is written."""
        try:
            self.waiting.replace(self._path)
        except OSError as error:
            raise FileError(f"cannot write {self._path}: {error.strerror}") from None

    def restore(self, session: Session) -> None:
        Checkpoint.read(self._path).restore(session)


def _model_state(graph: Graph) -> list[str]:
    """The parameters, moving averages and the like, without the optimizer's state."""
    return [name for name, x in graph.variables.items() if x.origin.role is Role.FORWARD]
