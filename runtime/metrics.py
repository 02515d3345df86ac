"""Means of a graph's scalar outputs over many batches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from gradir.ir import Array, Graph, GraphError
from gradir.passes.training import is_training_step
from gradir.runtime.bad_indices import rows_of
from gradir.runtime.batches import Batch, batch_size_of
from gradir.runtime.epochs import Data, as_batches
from gradir.runtime.session import Session
from gradir.runtime.steps import scalar_outputs


@dataclass
class Means:
    """Each batch counts by its number of examples, so a ragged last one does not distort them."""

    sums: dict[str, float] = field(default_factory=dict)
    examples: int = 0

    def add(self, graph: Graph, examples: int, outputs: Mapping[str, Array]) -> None:
        sums = {name: float(outputs[name].item()) * examples for name in scalar_outputs(graph)}
        self.merge(Means(sums, examples))

    def merge(self, other: Means) -> None:
        self.examples += other.examples
        for name, total in other.sums.items():
            self.sums[name] = self.sums.get(name, 0.0) + total

    def result(self) -> dict[str, float]:
        return {name: total / self.examples for name, total in self.sums.items() if self.examples}


def evaluate(session: Session, data: Data, *, batch_size: int | None = None) -> dict[str, float]:
    """The mean of each scalar output over `data`, which is given as to `train`."""
    require_evaluation(session)
    batches = as_batches(data, session.graph.inputs, batch_size)
    with rows_of(batches.arrays, "the data"):
        return measure(session, batches.epoch(0)).result()


def measure(session: Session, batches: Iterable[Batch]) -> Means:
    means, graph = Means(), session.graph
    for batch in batches:
        outputs = session.run(batch)
        means.add(graph, batch_size_of(batch, graph.inputs), outputs)
    return means


def require_evaluation(session: Session) -> None:
    if not isinstance(session, Session):
        cause = f"evaluation needs a session, not a {type(session).__name__}"
        raise GraphError(cause, hint="make one with gr.compile")
    if is_training_step(session.graph):
        hint = "compile the inference graph: graph.with_state(session.state)"
        raise GraphError("evaluating a training step would train it", hint=hint)
    if not scalar_outputs(session.graph):
        raise GraphError("the graph has no scalar output to average", hint="add one with gr.mean")
