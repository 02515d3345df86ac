"""Where a training run stands, and the checkpoint from which it can continue."""

from __future__ import annotations

import dataclasses
import json
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from gradir.ir import Array, Graph, upstream
from gradir.ir.errors import FileError
from gradir.release import release
from gradir.runtime.checkpoints import Checkpoint
from gradir.runtime.metrics import Means
from gradir.runtime.session import Session

History: TypeAlias = dict[str, list[float]]
_SECONDS_BETWEEN_SAVES = 30
_WORK_PER_SAVE = 50  # training time between saves, as a multiple of the time that a save takes


@dataclass
class Position:
    """The next batch to train on, and what has been measured so far."""

    epoch: int = 0
    batch: int = 0
    step: int = 0
    means: Means = field(default_factory=Means)
    history: History = field(default_factory=dict)


class RunFile:
    """The checkpoint of one run. Its `source` and the `settings` of its batches may not change."""

    def __init__(
        self,
        path: Path,
        session: Session,
        source: str,
        settings: Mapping[str, Any],
        every: int | None,
    ) -> None:
        self._source = source
        self._path, self._session, self._settings, self._every = path, session, settings, every
        self._model = {"release": release(), "structure": _structure(session.graph)}
        self._saved_at, self._save_took = time.monotonic(), 0.0

    def start(self, resume: bool) -> Position:
        """Continue from the file, or else make sure that replacing it loses no work."""
        if not self._path.exists():
            return Position()
        checkpoint = Checkpoint.read(self._path)
        if resume:
            checkpoint.require_fit(self._session.graph, self._path)
        run = self._own_run(checkpoint)
        if not resume:
            if not run["finished"]:
                cause = f"{self._path} holds an unfinished run"
                raise FileError(cause, hint="resume it, or delete the file to start again")
            return Position()
        if self._source and run.get("source") not in (None, "", self._source):
            raise FileError(
                f"{self._path} is of a run that started from another source model",
                hint="resume with that model, or choose another path",
            )
        self._source = self._source or run.get("source", "")
        for name, value in self._settings.items():
            if (before := run["settings"].get(name)) != value:
                raise FileError(f"{self._path} is of a run with {name} {before}, not {value}")
        self._session.load_state(checkpoint.state)
        return Position(**run["position"] | {"means": Means(**run["position"]["means"])})

    def is_due(self, position: Position) -> bool:
        if self._every:
            return position.step % self._every == 0
        waited = time.monotonic() - self._saved_at
        is_cheap = waited > _WORK_PER_SAVE * self._save_took
        return is_cheap and (position.batch == 0 or waited > _SECONDS_BETWEEN_SAVES)

    def save(self, state: Mapping[str, Array], position: Position, *, finished: bool) -> None:
        began = time.monotonic()
        run = {
            "model": self._model,
            "source": self._source,
            "settings": self._settings,
            "position": dataclasses.asdict(position),
            "finished": finished,
        }
        Checkpoint(state, json.dumps(run)).write(self._path)
        self._saved_at = time.monotonic()
        self._save_took = self._saved_at - began

    def _own_run(self, checkpoint: Checkpoint) -> dict[str, Any]:
        if not checkpoint.run:
            hint = "read it with load_checkpoint, and train with another path"
            raise FileError(f"{self._path} holds state, but no training run", hint=hint)
        run: dict[str, Any] = json.loads(checkpoint.run)
        # Another release may build the same model from other ops. So may one of the same number,
        # if it is from before runs had a source.
        is_comparable = run["model"]["release"] == self._model["release"] and "source" in run
        if is_comparable and run["model"] != self._model:
            raise FileError(
                f"{self._path} belongs to another model: the layers differ",
                hint="choose another path, or delete the file",
            )
        return run


def _structure(graph: Graph) -> str:
    """Tells models apart by their ops and parameters, whatever the weights and the optimizer."""
    ops = [node.op for node in upstream(graph.outputs.values())]
    parts = [f"{name} {tensor.type}" for name, tensor in graph.parameters.items()]
    parts += [f"{op.kind} {op.attributes().get('window')}" for op in ops]  # strides, rates, padding
    return f"{zlib.crc32(repr(sorted(parts)).encode()):08x}"
