"""Where a training run stands, and the checkpoint from which it can continue."""

from __future__ import annotations

import dataclasses
import time
import warnings
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gradir.ir import Array, Graph, upstream
from gradir.ir.arrays import Memory
from gradir.ir.errors import FileError
from gradir.onnx.conventions import WEIGHT_RULES
from gradir.release import release
from gradir.runtime.checkpoints import Checkpoint, Digests, frozen_names, without
from gradir.runtime.history import History
from gradir.runtime.meters import Tally
from gradir.runtime.session import Session

_SECONDS_BETWEEN_SAVES = 30
_WORK_PER_SAVE = 50  # training time between saves, as a multiple of the time that a save takes


@dataclass
class Position:
    """The next batch to train on, and what has been measured so far."""

    epoch: int = 0
    batch: int = 0
    step: int = 0
    tally: Tally = field(default_factory=Tally)
    by_examples: bool = False
    """Whether this epoch's tally began with every mean weighted by examples."""
    history: History = field(default_factory=dict)
    best_epoch: int | None = None
    """The epoch whose weights are kept."""
    best_checksum: str = ""
    """That of the file which holds them."""
    sizes: list[list[str]] = field(default_factory=list)
    """For each rank, the input sizes that its sessions have met. They decide on their plans."""


@dataclass(frozen=True)
class Run:
    """What a run must keep in order to continue."""

    source: str
    settings: Mapping[str, Any]
    """Those that decide the batches."""
    data: Mapping[str, str]
    """The fingerprints of the data and of the validation data, where they are known."""


class RunFile:
    """The checkpoint of one run."""

    def __init__(
        self,
        path: Path,
        session: Session,
        run: Run,
        every: int | None,
        save_frozen: bool,
    ) -> None:
        self.path, self._session = path, session
        self._run, self._every, self._save_frozen = run, every, save_frozen
        self._model = {"release": release(), "structure": _structure(session.graph)}
        self._weight_rules = WEIGHT_RULES
        self._initial = session.graph.state
        self._digests = Digests(self._initial)
        self._loaded_earlier: set[str] = set()
        """The frozen state that was loaded before the run was resumed, maybe into this session."""
        self._saved_at, self._save_took = time.monotonic(), 0.0

    def start(self, resume: bool) -> Position:
        """Continue from the file, or else make sure that replacing it loses no work."""
        if not self.path.exists():
            return Position()
        checkpoint = Checkpoint.read(self.path, self._session.graph)
        if resume:
            self._require_fit(checkpoint)
        run = self._own_run(checkpoint)
        if not resume:
            if not run["finished"]:
                cause = f"{self.path} holds an unfinished run"
                raise FileError(cause, hint="resume it, or delete the file to start again")
            return Position()
        self._require_same_run(run)
        checkpoint.require_frozen(self._digests, self.path)
        self._run = dataclasses.replace(self._run, source=self._run.source or run["source"])
        self._weight_rules, self._loaded_earlier = run["weight_rules"], {*run.get("loaded", ())}
        checkpoint.restore(self._session)
        return Position(**run["position"] | {"tally": Tally(**run["position"]["tally"])})

    def is_due(self, position: Position) -> bool:
        if self._every:
            return position.step % self._every == 0
        waited = time.monotonic() - self._saved_at
        is_cheap = waited > _WORK_PER_SAVE * self._save_took
        return is_cheap and (position.batch == 0 or waited > _SECONDS_BETWEEN_SAVES)

    def save(self, state: Mapping[str, Array], position: Position, *, finished: bool) -> None:
        began = time.monotonic()
        run = vars(self._run) | {
            "model": self._model,
            "weight_rules": self._weight_rules,
            "position": vars(position) | {"tally": vars(position.tally)},
            "finished": finished,
            "loaded": sorted(self._loaded()),
        }
        frozen = {} if self._save_frozen else self.digests_of_frozen(state)
        Checkpoint(without(state, frozen), frozen, self._session._size_history, run).write(
            self.path
        )
        self._saved_at = time.monotonic()
        self._save_took = self._saved_at - began

    def digests_of_frozen(self, state: Mapping[str, Array]) -> dict[str, str]:
        """Of the state that a new session has anyway: not of what was loaded into this one."""
        names, loaded = frozen_names(self._session.graph), self._loaded()
        return {name: self._digests[name] for name in names if name in state and name not in loaded}

    def _loaded(self) -> set[str]:
        """The frozen state that has been set since the run began."""
        graph, initial = self._session.graph, self._initial
        new = {k for k in frozen_names(graph) if Memory(graph.state[k]) != Memory(initial[k])}
        return new | self._loaded_earlier

    def _require_fit(self, checkpoint: Checkpoint) -> None:
        """An earlier release may have chosen other arrays of an imported model as parameters."""
        graph, rules = self._session.graph, checkpoint.run.get("weight_rules", WEIGHT_RULES)
        if rules == WEIGHT_RULES:
            checkpoint.require_fit(graph, self.path)
            return
        hint = f"an earlier release began it, so load an ONNX model with weight_rules={rules}"
        try:
            checkpoint.require_fit(graph, self.path)
        except FileError as error:
            raise FileError(error.cause, hint=hint) from None
        for name in frozen_names(graph):
            old, new = checkpoint.state.get(name), graph.state[name]
            if name not in graph.parameters and old is not None and not np.array_equal(old, new):
                cause = f"the run in {self.path} trained {name!r}, which is now fixed"
                warnings.warn(f"{cause}: {hint}", stacklevel=4)

    def _own_run(self, checkpoint: Checkpoint) -> Mapping[str, Any]:
        if not (run := checkpoint.run):
            hint = "read it with load_checkpoint, and train with another path"
            raise FileError(f"{self.path} holds state, but no training run", hint=hint)
        # Another release may build the same model from other ops.
        is_comparable = run["model"] and run["model"]["release"] == self._model["release"]
        if is_comparable and run["model"] != self._model:
            raise FileError(
                f"{self.path} belongs to another model: the layers differ",
                hint="choose another path, or delete the file",
            )
        return run

    def _require_same_run(self, run: Mapping[str, Any]) -> None:
        if self._run.source and run["source"] not in ("", self._run.source):
            raise FileError(
                f"{self.path} is of a run that started from another source model",
                hint="resume with that model, or choose another path",
            )
        for name, value in self._run.settings.items():
            if (before := run["settings"].get(name)) != value:
                raise FileError(f"{self.path} is of a run with {name} {before}, not {value}")
        for name, fingerprint in self._run.data.items():
            if fingerprint and run["data"].get(name, "") not in ("", fingerprint):
                cause = f"the {name} differs from that of the run in {self.path}"
                warnings.warn(f"{cause}, which continues on the new {name}", stacklevel=2)


def weight_rules(checkpoint: Path) -> int:
    """The rules by which the run of this checkpoint, if there is one, chose a file's parameters."""
    run = Checkpoint.read(checkpoint).run if checkpoint.exists() else {}
    return int(run.get("weight_rules", WEIGHT_RULES))


def best_path(checkpoint: Path) -> Path:
    """Where a run with this checkpoint keeps its best weights."""
    return checkpoint.with_name(f"{checkpoint.stem}.best{checkpoint.suffix}")


def _structure(graph: Graph) -> str:
    """Tells models apart by their ops and parameters, whatever the weights and the optimizer."""
    ops = [node.op for node in upstream(graph.outputs.values())]
    parts = [f"{name} {tensor.type}" for name, tensor in graph.parameters.items()]
    parts += [f"{op.kind} {op.attributes().get('window')}" for op in ops]  # strides, rates, padding
    return f"{zlib.crc32(repr(sorted(parts)).encode()):08x}"
