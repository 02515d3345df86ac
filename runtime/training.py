"""`train`: checks its arguments, opens the run's files, and starts the loop."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

from gradir.files import PathLike, sole_writer
from gradir.ir import GraphError, OptionError
from gradir.ir.errors import FeedError
from gradir.ir.options import require_count
from gradir.runtime.bad_indices import rows_of
from gradir.runtime.best import BestInMemory, BestOnDisk, Goal
from gradir.runtime.datasets import Dataset
from gradir.runtime.epochs import Data, as_batches
from gradir.runtime.evaluation import Validator, require_evaluation
from gradir.runtime.history import History, HistoryFile
from gradir.runtime.interrupts import deferred_interrupts
from gradir.runtime.loop import Callback, Loop, Records, Steering
from gradir.runtime.meters import Meter, Metrics, assign_metrics
from gradir.runtime.progress import ProgressBar
from gradir.runtime.resuming import Position, Run, RunFile
from gradir.runtime.session import Session
from gradir.runtime.sharding import ShardedSession, ranks_of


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
    save_frozen: bool = True,
    metrics: Metrics | None = None,
    history_file: PathLike | None = None,
    on_step: Callback | None = None,
    on_epoch: Callback | None = None,
    patience: int | None = None,
    keep_best: bool = False,
    minimize: str | None = None,
    maximize: str | None = None,
) -> History:
    """Run a training step over `data`, and return each scalar output's mean for each epoch.

    `data` is a dict of arrays or a `Dataset`, which is shuffled and cut into batches (of 32 by
    default); or an iterable of batches; or a function from the epoch's number, from 0, to one.
    `validation` is an inference session and its data: after each epoch the session receives the
    trained state, and its means join the history as `validation_<name>`. So do `metrics`, and
    `history_file` (.csv or .jsonl) gets a row for each epoch.

    The file `checkpoint` is written now and then (or every `checkpoint_every` steps), on Ctrl-C
    and at the end. With `resume`, training continues from it if it exists. `source` identifies what
    the run starts from, such as a model file's hash: another source's checkpoint is not resumed.
    Without `save_frozen`, it holds only the state that changes, and digests of the rest.

    `on_step` and `on_epoch` are called with a `Progress`. Training stops after `patience` epochs
    without a better value, and with `keep_best` the session ends with the best epoch's weights.
    `minimize` or `maximize` names that value: by default the validation loss, or else the loss.
    """
    _require_training(session)
    require_count("epochs", epochs)
    require_count("seed", seed, least=0)
    for name, count in {"checkpoint_every": checkpoint_every, "patience": patience}.items():
        if count is not None:
            require_count(name, count)
    for name, callback in {"on_step": on_step, "on_epoch": on_epoch}.items():
        if callback is not None and not callable(callback):
            raise OptionError(f"{name} must be a function, not a {type(callback).__name__}")
    if checkpoint is None and (resume or checkpoint_every):
        raise OptionError("resume and checkpoint_every need a checkpoint path")
    for given in [data, *(validation or ())]:
        if epochs > 1 and isinstance(given, Iterator):
            hint = "pass a function that takes the epoch's number and returns the batches"
            raise FeedError("an iterator is used up after one epoch", hint=hint)
    if seed and not (shuffle and isinstance(data, Mapping | Dataset)):
        warnings.warn("seed has no effect, since the loop does not shuffle this data", stacklevel=2)

    ranks = ranks_of(session)
    shards = session.shards if isinstance(session, ShardedSession) else None
    meter, validator = _meters(session, validation, metrics, batch_size, shards)
    order = int(seed) if shuffle else None
    batches = as_batches(data, session.graph.inputs, batch_size, order, shards, meter.extras)
    goal = None
    if patience or keep_best:
        goal = Goal.choose(minimize, maximize, meter.names + (validator.names if validator else []))
    elif minimize or maximize:
        warnings.warn("minimize and maximize need patience or keep_best", stacklevel=2)
    steering, records = Steering(on_step, on_epoch, goal, patience, keep_best), Records()

    def start() -> Position:
        records.history = None if history_file is None else HistoryFile(Path(history_file))
        if checkpoint is None:
            records.best = BestInMemory(session.graph) if keep_best else None
            return Position()
        stack.enter_context(sole_writer(path := Path(checkpoint)))
        fingerprints = {"data": batches.fingerprint()}
        fingerprints["validation data"] = validator.batches.fingerprint() if validator else ""
        run = Run(source, batches.settings, fingerprints)
        records.file = RunFile(path, session, run, checkpoint_every, save_frozen)
        position = records.file.start(resume)
        if keep_best:
            records.best = BestOnDisk(session.graph, records.file)
            stack.enter_context(sole_writer(records.best.waiting))
            records.best.start(position)
        return position

    with ExitStack() as stack:
        position = ranks.from_first(start)
        if position.step and isinstance(session, ShardedSession):
            session.take_first_state()
        if position.epoch > epochs and ranks.is_first:
            cause = f"{checkpoint} is past epoch {epochs} already, after epoch {position.epoch}"
            warnings.warn(f"nothing is trained: {cause}", stacklevel=2)
        stack.enter_context(rows_of(batches.arrays, "the data"))
        interrupts = stack.enter_context(deferred_interrupts(enabled=checkpoint is not None))
        visible = progress and ranks.is_first
        bar = stack.enter_context(ProgressBar(epochs, batches.count, visible=visible))
        Loop(
            session, ranks, batches, meter, validator, steering, records, position, bar, interrupts
        ).run(epochs)
    return position.history


def _meters(
    session: Session,
    validation: tuple[Session, Data] | None,
    metrics: Metrics | None,
    batch_size: int | None,
    shards: int | None,
) -> tuple[Meter, Validator | None]:
    if validation is None:
        return Meter(session, assign_metrics(metrics, [session.graph])[0]), None
    inference, data = validation
    require_evaluation(inference)
    own, validated = assign_metrics(metrics, [session.graph, inference.graph])
    size = batch_size and max(require_count("batch_size", batch_size) // (shards or 1), 1)
    return Meter(session, own), Validator(session, inference, data, size, validated)


def _require_training(session: Session) -> None:
    if not isinstance(session, Session):
        cause = f"training needs a session, not a {type(session).__name__}"
        raise GraphError(cause, hint="make one with gr.compile(gr.training_step(...))")
    if not session.graph.updates:
        raise GraphError("the graph updates nothing", hint="make it a gr.training_step")
