"""Adds up a session's scalar outputs and metrics over many batches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from gradir.ir import Array, Graph, OptionError
from gradir.ir.errors import FeedError, suggest
from gradir.passes.counts import count_graph
from gradir.runtime.batches import Batch, batch_size_of, require_batch
from gradir.runtime.datasets import Rows
from gradir.runtime.dlpack import to_host
from gradir.runtime.metrics import Metric
from gradir.runtime.session import Session
from gradir.runtime.sharding import ShardedSession, Watcher, ranks_of
from gradir.runtime.steps import scalar_outputs

Metrics: TypeAlias = Mapping[str, Metric]
Values: TypeAlias = dict[str, Any]
"""A float for each scalar output, and a float or an array for each metric."""


@dataclass
class Tally:
    """The sums from which an epoch's values follow."""

    sums: dict[str, float] = field(default_factory=dict)
    """Of each scalar output times its weight."""
    weights: dict[str, float] = field(default_factory=dict)
    totals: dict[str, Array] = field(default_factory=dict)
    """Of what each metric counts."""

    def merge(self, other: Tally) -> None:
        for name, total in other.totals.items():
            if name in self.totals and self.totals[name].shape != total.shape:
                shapes = f"{self.totals[name].shape} and then {total.shape}"
                raise OptionError(f"the metric {name!r} counts arrays of the shapes {shapes}")
        _add(self.sums, other.sums)
        _add(self.weights, other.weights)
        _add(self.totals, other.totals)

    def means(self) -> dict[str, float]:
        """A mean over no labels at all is NaN."""
        return {k: x / self.weights[k] if self.weights[k] else np.nan for k, x in self.sums.items()}


class Meter:
    """Runs a session, and tallies each batch.

    A mean weighs as much as what it counts, be that examples, tokens or labels, so that an epoch's
    value does not depend on how it is cut into batches.
    """

    def __init__(self, session: Session, metrics: Metrics, owner: Session | None = None) -> None:
        """`owner` is the session that holds the state, if `session` only shares it."""
        self._session, self._metrics, self._owner = session, metrics, owner or session
        graph = session.graph
        self._inputs = graph.inputs  # asking a session for its graph ends the sharing
        self._counting = {name: metric for name, metric in metrics.items() if metric.count}
        read = dict.fromkeys(name for metric in self._counting.values() for name in metric.reads)
        self._outputs = [name for name in read if name in graph.outputs]
        self.extras = [name for name in read if name not in {**graph.outputs, **graph.inputs}]
        """What the metrics read from the data, though the session does not take it."""
        self._scalars = scalar_outputs(graph)
        self.names = [*self._scalars, *metrics]
        counts = count_graph(graph)
        self._reads_state = bool(counts and counts.variables)
        self._counted_inputs = list(counts.inputs) if counts else []
        device = session.device if self._reads_state else "cpu"
        threads = session.settings.threads if self._reads_state else 1
        self._counter = counts and Session(
            counts, device=device, threads=threads, kernels="portable"
        )

    @property
    def needs_only_scalars(self) -> bool:
        """Whether a batch can be tallied from them, while the session works on the next."""
        return not self._counting and not self._reads_state

    def run(self, batch: Batch, *, by_examples: bool = False) -> tuple[Mapping[str, Array], Tally]:
        """The session's outputs for the batch, and its tally."""
        if isinstance(self._session, ShardedSession):
            outputs, counted = self._run_shards(self._session, batch)
        else:
            weights = self.weights(batch) if self._reads_state else None
            outputs = self._session.run(self._feeds(batch))
            weights = self.weights(batch) if weights is None else weights
            counted = Tally(weights=weights, totals=self._totals(batch, outputs))
        weights = {} if by_examples else counted.weights
        tally = self.tally(outputs, self.examples(batch), weights)
        tally.totals = counted.totals
        return outputs, tally

    def examples(self, batch: Batch) -> int:
        if isinstance(batch, Rows):
            return len(batch.rows)
        return batch_size_of(batch, self._inputs)

    def weights(self, batch: Batch) -> dict[str, float]:
        """The counts of the means that are not over the examples. They may read the state."""
        if not self._counter:
            return {}
        require_batch(batch)
        feeds = {name: batch[name] for name in self._counted_inputs if name in batch}
        if self._reads_state:
            self._counter._share_state(self._owner)
        else:
            feeds = {name: to_host(f"input {name!r}", value) for name, value in feeds.items()}
        return {name: count.item() for name, count in self._counter.run(feeds).items()}

    def tally(
        self, outputs: Mapping[str, Array], examples: int, weights: Mapping[str, float]
    ) -> Tally:
        own = {name: weights.get(name, examples) for name in self._scalars}
        # A mean over no labels may well be NaN.
        return Tally({k: float(outputs[k].item()) * n if n else 0.0 for k, n in own.items()}, own)

    def values(self, tally: Tally) -> Values:
        means = tally.means()
        values: Values = dict(means)
        for name, metric in self._metrics.items():
            given = [tally.totals.get(name)] if metric.count else map(means.get, metric.reads)
            operands = list(given)
            with np.errstate(all="ignore"):
                is_measured = all(operand is not None for operand in operands)
                value = np.array(metric.result(*operands) if is_measured else np.nan)
            values[name] = value if value.ndim else float(value)
        return values

    def _run_shards(self, session: ShardedSession, batch: Batch) -> tuple[Values, Tally]:
        if not (self._counter or self._counting):
            return session.run(batch), Tally()
        own, whole = Tally(), Tally()

        def count(shard: Batch, outputs: Mapping[str, Array]) -> None:
            own.merge(Tally(weights=self.weights(shard), totals=self._totals(shard, outputs)))

        with session._watched(Watcher(count, self._outputs, self.extras)):
            outputs = session.run(batch)
        for part in ranks_of(session).gather(own):
            whole.merge(part)
        return outputs, whole

    def _feeds(self, batch: Batch) -> Batch:
        if not self.extras:
            return batch
        require_batch(batch)
        return {name: value for name, value in batch.items() if name not in self.extras}

    def _totals(self, batch: Batch, outputs: Mapping[str, Array]) -> dict[str, Array]:
        def read(name: str) -> Array:
            if name not in outputs and name not in batch:
                hint = suggest(name, [*outputs, *batch])
                raise FeedError(f"a metric reads {name!r}, which the batch lacks", hint=hint)
            return to_host(repr(name), outputs[name] if name in outputs else batch[name])

        totals = {}
        for name, metric in self._counting.items():
            assert metric.count
            counted = np.asarray(metric.count(*map(read, metric.reads)))
            if counted.dtype.kind not in "biuf":
                raise OptionError(f"the metric {name!r} must count numbers, not {counted.dtype}")
            totals[name] = counted.astype(np.float64 if counted.dtype.kind == "f" else np.int64)
        return totals


def assign_metrics(metrics: Metrics | None, graphs: Sequence[Graph]) -> list[dict[str, Metric]]:
    """For each graph, the metrics for which it has the outputs. Every metric must suit one."""
    metrics = {} if metrics is None else metrics
    if not isinstance(metrics, Mapping) or not all(isinstance(m, Metric) for m in metrics.values()):
        hint = 'write metrics={"iou": Metric.mean_iou()}'
        raise OptionError("metrics must be a dict from names to metrics", hint=hint)
    outputs = [name for graph in graphs for name in graph.outputs]
    assigned: list[dict[str, Metric]] = [{} for _ in graphs]
    for name, metric in metrics.items():
        if any(name in scalar_outputs(graph) for graph in graphs):
            raise OptionError(f"the metric {name!r} has the name of an output")
        needed = {read for read in metric.reads if read in outputs or not metric.count}
        for graph, own in zip(graphs, assigned, strict=True):
            if needed and needed <= {*(graph.outputs if metric.count else scalar_outputs(graph))}:
                own[name] = metric
        if not any(name in own for own in assigned):
            kind = "outputs" if metric.count else "scalar outputs"
            raise OptionError(
                f"the metric {name!r} reads {_listed(metric.reads)}, but finds no such {kind}",
                hint=f"the outputs are {_listed(dict.fromkeys(outputs))}",
            )
    return assigned


def _add(sums: dict[str, Any], terms: Mapping[str, Any]) -> None:
    for name, term in terms.items():
        sums[name] = sums[name] + term if name in sums else term


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))
