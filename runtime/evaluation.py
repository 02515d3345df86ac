"""Measures an inference session over data, alone or after each epoch of training."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from gradir.ir import GraphError
from gradir.ir.errors import FeedError, GradirError, suggest
from gradir.passes.training import is_training_step
from gradir.runtime.bad_indices import rows_of
from gradir.runtime.batches import Batch, fixed_batch_size
from gradir.runtime.datasets import Dataset
from gradir.runtime.epochs import Data, as_batches
from gradir.runtime.meters import Meter, Metrics, Tally, Values, assign_metrics
from gradir.runtime.session import Session
from gradir.runtime.sharding import ranks_of

_PREFIX = "validation_"


def evaluate(
    session: Session, data: Data, *, batch_size: int | None = None, metrics: Metrics | None = None
) -> Values:
    """The mean of each scalar output over `data`, and each metric. Both are given as to `train`."""
    require_evaluation(session)
    meter = _meter(session, assign_metrics(metrics, [session.graph])[0])
    batches = as_batches(data, session.graph.inputs, batch_size, extras=meter.extras)
    with rows_of(batches.arrays, "the data"):
        return meter.values(_measure(meter, batches.epoch(0)))


class Validator:
    """Measures the state of a training session. Its ranks take turns with the batches."""

    def __init__(
        self, trained: Session, session: Session, data: Data, size: int | None, metrics: Metrics
    ) -> None:
        own, theirs = session.graph.variables, trained.graph.variables
        if own and own.keys().isdisjoint(theirs):
            cause = "the validation session shares no state with the training step"
            raise FeedError(cause, hint=suggest(next(iter(own)), theirs))
        self._trained, self.session = trained, session
        self._meter = _meter(session, metrics, trained)
        self.names = [_PREFIX + name for name in self._meter.names]
        inputs = session.graph.inputs
        is_free = isinstance(data, Mapping | Dataset) and not fixed_batch_size(inputs)
        self.batches = as_batches(
            data, inputs, size if is_free else None, extras=self._meter.extras
        )

    def values(self, epoch: int) -> Values:
        self.session._share_state(self._trained)
        ranks, whole = ranks_of(self._trained), Tally()
        own: Tally | GradirError
        try:
            with rows_of(self.batches.arrays, "the validation data"):
                own = _measure(self._meter, self.batches.epoch(epoch, ranks.rank, ranks.size))
        except GradirError as error:
            own = error
        for part in ranks.gather(own):
            if isinstance(part, GradirError):
                raise part
            whole.merge(part)
        return {_PREFIX + name: value for name, value in self._meter.values(whole).items()}


def require_evaluation(session: Session) -> None:
    if not isinstance(session, Session):
        cause = f"evaluation needs a session, not a {type(session).__name__}"
        raise GraphError(cause, hint="make one with gr.compile")
    if is_training_step(session.graph):
        hint = "compile the inference graph: graph.with_state(session.state)"
        raise GraphError("evaluating a training step would train it", hint=hint)


def _meter(session: Session, metrics: Metrics, owner: Session | None = None) -> Meter:
    if not (meter := Meter(session, metrics, owner)).names:
        raise GraphError("the graph has no scalar output to average", hint="add one with gr.mean")
    return meter


def _measure(meter: Meter, batches: Iterable[Batch]) -> Tally:
    tally = Tally()
    for batch in batches:
        tally.merge(meter.run(batch)[1])
    return tally
