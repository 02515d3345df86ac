"""The steps and epochs of a training run, and what happens between them."""

from __future__ import annotations

import math
import signal
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from gradir.ir import Array
from gradir.ir.errors import FeedError
from gradir.runtime.batches import Batch
from gradir.runtime.best import BestInMemory, BestOnDisk, Goal
from gradir.runtime.epochs import Batches
from gradir.runtime.evaluation import Validator
from gradir.runtime.health import SkippedSteps, sound_state
from gradir.runtime.history import HistoryFile, record_epoch
from gradir.runtime.meters import Meter, Tally, Values
from gradir.runtime.progress import Progress, ProgressBar
from gradir.runtime.ranks import Ranks
from gradir.runtime.resuming import Position, RunFile
from gradir.runtime.session import Session
from gradir.runtime.sharding import ShardedSession
from gradir.runtime.steps import RunningStep

Callback: TypeAlias = Callable[[Progress], object]


@dataclass(frozen=True)
class Steering:
    """What may end a run early, and which weights it ends with."""

    on_step: Callback | None
    on_epoch: Callback | None
    goal: Goal | None
    patience: int | None
    keep_best: bool


@dataclass
class Records:
    """What a run writes down. Only the first rank has any of it."""

    file: RunFile | None = None
    best: BestInMemory | BestOnDisk | None = None
    history: HistoryFile | None = None


class _Started(NamedTuple):
    step: RunningStep
    examples: int
    weights: Mapping[str, float]


@dataclass
class Loop:
    session: Session
    ranks: Ranks
    batches: Batches
    meter: Meter
    validator: Validator | None
    steering: Steering
    records: Records
    at: Position
    bar: ProgressBar
    interrupts: list[int]
    _unrecorded: _Started | None = None
    """On a GPU, the step that the position counts but the tally lacks."""
    _is_stopped: bool = False
    _has_new_best: bool = False

    def run(self, epochs: int) -> None:
        if self.at.step:
            self.bar.say(f"resuming after step {self.at.step}")
            self._write_history()
        if sizes := self.at.sizes:
            for session, met in zip(
                self._sessions(), sizes[self.ranks.rank % len(sizes)], strict=False
            ):
                session._size_history = met
        try:
            with self.session._lending():
                self._run(epochs)
        finally:  # if a later batch is bad, this step's failure is still the first
            self._catch_up()

    def _run(self, epochs: int) -> None:
        skipped = SkippedSteps(self.session, self.at)
        for _ in self._advance(epochs):
            is_interrupted, is_stopped = self._confer()
            if is_interrupted:
                self.ranks.from_first(lambda: self._save(finished=False))
                self.bar.say(f"stopped after step {self.at.step}; the checkpoint is written")
                if not self.interrupts:  # the signal went to another rank
                    self.interrupts.append(signal.SIGINT)
                return
            if is_stopped:
                self.bar.say(f"stopped after step {self.at.step}")
                break
            if self.records.file and (self._has_new_best or self.records.file.is_due(self.at)):
                self._save(finished=False)
        self._catch_up()
        skipped.require_updates(self.at)
        self.ranks.from_first(lambda: self._save(finished=self.at.batch == 0))
        if self.steering.goal and self.steering.keep_best:
            self._restore_best(self.steering.goal)

    def _confer(self) -> tuple[bool, bool]:
        """Whether any rank was interrupted, and whether any was told to stop."""
        if self.ranks.size == 1:
            return bool(self.interrupts), self._is_stopped
        own = bool(self.interrupts), self._is_stopped, self._sizes_met()
        interrupted, stopped, sizes = zip(*self.ranks.gather(own), strict=True)
        self.at.sizes = list(sizes)  # the first rank may write a checkpoint without asking
        return any(interrupted), any(stopped)

    def _sessions(self) -> list[Session]:
        return [self.session, self.validator.session] if self.validator else [self.session]

    def _sizes_met(self) -> list[str]:
        return [session._size_history for session in self._sessions()]

    def _advance(self, epochs: int) -> Iterator[None]:
        """Train, and pause wherever the position and the state agree."""
        at, session = self.at, self.session
        is_plain = getattr(session.run, "__func__", None) is Session.run  # or else call the user's
        can_overlap = is_plain and self.meter.needs_only_scalars and not self.steering.on_step
        take_step = self._start_step if can_overlap and session.device != "cpu" else self._run_step
        while at.epoch < epochs and not self._is_out_of_patience():
            for batch in self.batches.epoch(at.epoch, at.batch):
                take_step(batch)
                self.bar.show_batch(at.epoch, at.batch, at.tally.means())
                yield
            self._catch_up()
            self._finish_epoch()
            yield

    def _run_step(self, batch: Batch) -> None:
        at = self.at
        outputs, tally = self.meter.run(batch, by_examples=at.by_examples)
        at.batch, at.step = at.batch + 1, at.step + 1
        scalars = self._record(outputs, tally)
        self._call(self.steering.on_step, at.epoch + 1, scalars)

    def _start_step(self, batch: Batch) -> None:
        """Leave the GPU working on this batch, and meanwhile record the step before."""
        previous = self._unrecorded
        step = self.session._start(batch, previous.step if previous else None)
        self._unrecorded = None
        if previous:
            self._record_started(previous)
        weights = {} if self.at.by_examples else self.meter.weights(batch)
        self._unrecorded = _Started(step, self.meter.examples(batch), weights)
        self.at.batch, self.at.step = self.at.batch + 1, self.at.step + 1

    def _catch_up(self) -> None:
        if started := self._unrecorded:
            self._unrecorded = None
            with self.session._lock:
                self.session._settle()
            self._record_started(started)

    def _record_started(self, started: _Started) -> None:
        outputs = started.step.scalars()
        self._record(outputs, self.meter.tally(outputs, started.examples, started.weights))

    def _record(self, outputs: Mapping[str, Array], tally: Tally) -> Values:
        """Add a step to the epoch's tally, and return its scalar outputs."""
        self.at.tally.merge(tally)
        scalars = {name: float(outputs[name].item()) for name in tally.sums}
        if not all(map(math.isfinite, scalars.values())):
            sound_state(self.session, self.at.step)
        return scalars

    def _finish_epoch(self) -> None:
        at = self.at
        if not at.batch:
            raise FeedError(f"the data gave no batches in epoch {at.epoch + 1}")
        values = self.meter.values(at.tally)
        if self.validator:
            sound_state(self.session, at.step)
            values |= self.validator.values(at.epoch)
        record_epoch(at.history, at.epoch, values)
        self.bar.show_epoch(at.epoch, values)
        if self.steering.goal and self.steering.keep_best:
            self._keep_if_best(self.steering.goal)
        at.epoch, at.batch, at.tally, at.by_examples = at.epoch + 1, 0, Tally(), False
        self._write_history()
        self._call(self.steering.on_epoch, at.epoch, values)

    def _call(self, callback: Callback | None, epoch: int, values: Values) -> None:
        if callback:
            callback(Progress(epoch, self.at.step, values, self.at.history, self._stop))

    def _stop(self) -> None:
        self._is_stopped = True

    def _is_out_of_patience(self) -> bool:
        goal, patience = self.steering.goal, self.steering.patience
        if not goal or not patience or self.at.batch:
            return False
        if (waited := goal.epochs_since_best(self.at.history)) >= patience:
            self.bar.say(f"stopped early: {goal.name} has not improved for {waited} epochs")
        return waited >= patience

    def _keep_if_best(self, goal: Goal) -> None:
        at, best = self.at, self.records.best
        if goal.cost(at.history, at.epoch) < goal.cost(at.history, at.best_epoch):
            at.best_epoch, self._has_new_best = at.epoch, True
            self.ranks.from_first(
                lambda: best and best.keep(sound_state(self.session, at.step), at)
            )

    def _restore_best(self, goal: Goal) -> None:
        at, best = self.at, self.records.best
        if (epoch := goal.best_epoch(at.history)) != at.best_epoch and epoch is not None:
            cause = f"epoch {epoch + 1} had the best {goal.name}, but its weights were not kept"
            self.ranks.from_first(lambda: warnings.warn(cause, stacklevel=2))
        if at.best_epoch is None:
            return
        self.ranks.from_first(lambda: best and best.restore(self.session))
        if isinstance(self.session, ShardedSession):
            self.session.take_first_state()
        if self.validator:
            self.validator.session._share_state(self.session)
        value = at.history.get(goal.name, [math.nan] * at.epoch)[at.best_epoch]
        self.bar.say(f"kept the weights of epoch {at.best_epoch + 1}: {goal.name} {value:.4g}")

    def _write_history(self) -> None:
        file, at = self.records.history, self.at
        self.ranks.from_first(lambda: file.update(at.history, at.epoch) if file else None)

    def _save(self, *, finished: bool) -> None:
        self._catch_up()
        state = sound_state(self.session, self.at.step)
        if self.records.file:
            self.at.sizes[:1] = [self._sizes_met()]
            self.records.file.save(state, self.at, finished=finished)
            if isinstance(self.records.best, BestOnDisk) and self._has_new_best:
                self.records.best.confirm()
            self._has_new_best = False
