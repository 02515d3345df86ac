"""The training loop."""

from __future__ import annotations

import math
import signal
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from gradir.files import PathLike, sole_writer
from gradir.ir import Array, GraphError, OptionError
from gradir.ir.errors import FeedError, GradirError
from gradir.ir.options import require_count
from gradir.optim.optimizer import STEP_COUNT
from gradir.runtime.bad_indices import rows_of
from gradir.runtime.batches import Batch, batch_size_of, fixed_batch_size
from gradir.runtime.datasets import Dataset
from gradir.runtime.epochs import Batches, Data, as_batches
from gradir.runtime.interrupts import deferred_interrupts
from gradir.runtime.metrics import Means, measure, require_evaluation
from gradir.runtime.progress import ProgressBar
from gradir.runtime.ranks import Ranks
from gradir.runtime.resuming import History, Position, RunFile
from gradir.runtime.session import Session
from gradir.runtime.sharding import ShardedSession, ranks_of
from gradir.runtime.steps import RunningStep, scalar_outputs


def train(
    session: Session,
    data: Data,
    *,
    epochs: int = 1,
    batch_size: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    validation: tuple[Session, Data] | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: int | None = None,
    resume: bool = False,
    source: str = "",
    progress: bool = True,
) -> History:
    """Run a training step over `data`, and return each scalar output's mean for each epoch.

    `data` is a dict of arrays, which is shuffled and cut into batches (of 32 by default); or an
    iterable of batches; or a function from the epoch's number, from 0, to such an iterable.
    `validation` is an inference session and its data: after each epoch the session receives the
    trained state, and its means join the history as `validation_<name>`.

    The file `checkpoint` is written now and then (or every `checkpoint_every` steps), on Ctrl-C
    and at the end. With `resume`, training continues from it if it exists. `source` identifies what
    the run starts from, such as a model file's hash: another source's checkpoint is not resumed.
    """
    _require_training(session)
    require_count("epochs", epochs)
    require_count("seed", seed, least=0)
    if checkpoint_every is not None:
        require_count("checkpoint_every", checkpoint_every)
    if checkpoint is None and (resume or checkpoint_every):
        raise OptionError("resume and checkpoint_every need a checkpoint path")
    for given in [data, *(validation or ())]:
        if epochs > 1 and isinstance(given, Iterator):
            hint = "pass a function that takes the epoch's number and returns the batches"
            raise FeedError("an iterator is used up after one epoch", hint=hint)
    ranks = ranks_of(session)
    shards = session.shards if isinstance(session, ShardedSession) else None
    order = int(seed) if shuffle else None
    batches = as_batches(data, session.graph.inputs, batch_size, order, shards)
    validator = None
    if validation is not None:
        validator = _Validator(
            *validation, batch_size and max(batch_size // (shards or 1), 1), ranks
        )
    if seed and not (shuffle and isinstance(data, Mapping | Dataset)):
        warnings.warn("seed has no effect, since the loop does not shuffle this data", stacklevel=2)
    with ExitStack() as stack:
        file = None
        if checkpoint is not None:
            path = Path(checkpoint)
            ranks.from_first(lambda: stack.enter_context(sole_writer(path)))
            if ranks.is_first:
                file = RunFile(path, session, source, batches.settings, checkpoint_every)
        position = ranks.from_first(lambda: file.start(resume) if file else Position())
        if position.step and isinstance(session, ShardedSession):
            session.take_first_state()
        if position.epoch > epochs and ranks.is_first:
            cause = f"{checkpoint} is past epoch {epochs} already, after epoch {position.epoch}"
            warnings.warn(f"nothing is trained: {cause}", stacklevel=2)
        with (
            rows_of(batches.arrays, "the data"),
            deferred_interrupts(enabled=checkpoint is not None) as interrupts,
            ProgressBar(epochs, batches.count, visible=progress and ranks.is_first) as bar,
        ):
            _Loop(session, ranks, batches, validator, file, position, bar, interrupts).run(epochs)
    return position.history


class _Validator:
    def __init__(self, session: Session, data: Data, batch_size: int | None, ranks: Ranks) -> None:
        require_evaluation(session)
        self._session, self._ranks = session, ranks
        is_free = isinstance(data, Mapping | Dataset) and not fixed_batch_size(session.graph.inputs)
        size = batch_size if is_free else None
        self._batches = as_batches(data, session.graph.inputs, size)

    def means(self, state: dict[str, Array], epoch: int) -> dict[str, float]:
        self._session.load_state(state)
        own = islice(self._batches.epoch(epoch), self._ranks.rank, None, self._ranks.size)
        means = Means()
        with rows_of(self._batches.arrays, "the validation data"):
            measured = measure(self._session, own)
        for part in self._ranks.gather(measured):
            means.merge(part)
        return {f"validation_{name}": value for name, value in means.result().items()}


@dataclass
class _Loop:
    session: Session
    ranks: Ranks
    batches: Batches
    validator: _Validator | None
    file: RunFile | None
    at: Position
    bar: ProgressBar
    interrupts: list[int]
    unrecorded: tuple[RunningStep, int] | None = None
    """On a GPU, the step that the position counts but the means lack, and its batch size."""

    def run(self, epochs: int) -> None:
        if self.at.step:
            self.bar.say(f"resuming after step {self.at.step}")
        try:
            self._run(epochs)
        finally:  # if a later batch is bad, this step's failure is still the first
            self._catch_up()

    def _run(self, epochs: int) -> None:
        first_step, updates_before = self.at.step, self._updates_made()
        is_whole_epoch = self.at.batch == 0 and self.at.epoch < epochs
        for _ in self._advance(epochs):
            if self.ranks.any(bool(self.interrupts)):
                self.ranks.from_first(lambda: self._save(finished=False))
                self.bar.say(f"stopped after step {self.at.step}; the checkpoint is written")
                if not self.interrupts:  # the signal went to another rank
                    self.interrupts.append(signal.SIGINT)
                return
            if self.file and self.file.is_due(self.at):
                self._save(finished=False)
        updates = self._updates_made()
        if updates == 0 or (is_whole_epoch and updates is not None and updates == updates_before):
            steps = self.at.step - first_step if updates else self.at.step
            raise GradirError(
                f"nothing was learned: all {steps} steps were skipped, as their gradients or "
                "statistics were not finite",
                hint="look for NaN in the data, lower the loss scale, or use precision='float32'",
            )
        self.ranks.from_first(lambda: self._save(finished=self.at.batch == 0))

    def _updates_made(self) -> int | None:
        """The optimizer's count of steps, which leaves out skipped ones. None if it has none."""
        count = self.session._buffers.current.get(STEP_COUNT)
        return None if count is None else int(count.read())

    def _advance(self, epochs: int) -> Iterator[None]:
        """Train, and pause wherever the position and the state agree."""
        at, session = self.at, self.session
        is_plain = getattr(session.run, "__func__", None) is Session.run  # or else call the user's
        take_step = self._start_step if is_plain and session.device != "cpu" else self._run_step
        while at.epoch < epochs:
            for batch in self.batches.epoch(at.epoch, at.batch):
                take_step(batch)
                self.bar.show_batch(at.epoch, at.batch, at.means.result())
                yield
            self._catch_up()
            self._finish_epoch()
            yield

    def _run_step(self, batch: Batch) -> None:
        outputs = self.session.run(batch)
        self.at.batch, self.at.step = self.at.batch + 1, self.at.step + 1
        self._record(outputs, batch_size_of(batch, self.session.graph.inputs))

    def _start_step(self, batch: Batch) -> None:
        """Leave the GPU working on this batch, and meanwhile record the step before."""
        previous, examples = self.unrecorded or (None, 0)
        step = self.session._start(batch, previous)
        self.unrecorded = None
        if previous:
            self._record(previous.scalars(), examples)
        self.unrecorded = step, batch_size_of(batch, self.session.graph.inputs)
        self.at.batch, self.at.step = self.at.batch + 1, self.at.step + 1

    def _catch_up(self) -> None:
        if self.unrecorded:
            (step, examples), self.unrecorded = self.unrecorded, None
            with self.session._lock:
                self.session._settle()
            self._record(step.scalars(), examples)

    def _record(self, outputs: Mapping[str, Array], examples: int) -> None:
        graph = self.session.graph
        self.at.means.add(graph, examples, outputs)
        if not all(math.isfinite(outputs[name].item()) for name in scalar_outputs(graph)):
            self._sound_state()

    def _finish_epoch(self) -> None:
        at = self.at
        if not at.batch:
            raise FeedError(f"the data gave no batches in epoch {at.epoch + 1}")
        means = at.means.result()
        if self.validator:
            means |= self.validator.means(self._sound_state(), at.epoch)
        for name, value in means.items():
            at.history.setdefault(name, []).append(value)
        self.bar.show_epoch(at.epoch, means)
        at.epoch, at.batch, at.means = at.epoch + 1, 0, Means()

    def _save(self, *, finished: bool) -> None:
        self._catch_up()
        state = self._sound_state()
        if self.file:
            self.file.save(state, self.at, finished=finished)

    def _sound_state(self) -> dict[str, Array]:
        """The state, unless training has ruined it. A skipped float16 step has not."""
        state, graph = self.session._finished_state(), self.session.graph
        for name in sorted(graph.updates, key=lambda name: name not in graph.parameters):
            value = state[name]
            # An infinity that was there from the start, as in a mask, is no harm.
            if not (np.isfinite(value) | (value == graph.state[name])).all():
                raise GradirError(
                    f"training diverged: {name!r} is not finite after step {self.at.step}",
                    hint="lower the learning rate, or look for NaN in the data",
                )
        return state


def _require_training(session: Session) -> None:
    if not isinstance(session, Session):
        cause = f"training needs a session, not a {type(session).__name__}"
        raise GraphError(cause, hint="make one with gr.compile(gr.training_step(...))")
    if not session.graph.updates:
        raise GraphError("the graph updates nothing", hint="make it a gr.training_step")
