"""The examples of a run, whichever kind of data they were read from."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from gradir.ir import Tensor
from gradir.runtime.batches import Batch, count_examples
from gradir.runtime.datasets import Dataset
from gradir.tools.commands.objective import LABELS, TARGET
from gradir.tools.datasets.classes import Classes


@dataclass(frozen=True)
class Examples:
    training: Batch | Dataset
    held_out: Batch | Dataset | None
    summary: str = ""
    classes: Classes = field(default_factory=Classes)
    batch_size: int | None = None
    """What suits them better than the usual default."""
    states: Container[str] = ()
    """The arrays that have the examples on their second axis."""

    def __len__(self) -> int:
        """The number to train on."""
        return self._count(self.training)

    def describe(self) -> list[str]:
        if not self.summary:
            return []
        held_out = f"; {self._count(self.held_out)} more are held out" if self.held_out else ""
        classes = [f"classes: {self.classes}"] if self.classes.names else []
        return [f"data: {self.summary}{held_out}", *classes]

    def _count(self, data: Batch | Dataset) -> int:
        return len(data) if isinstance(data, Dataset) else count_examples(data, self.states)


def data_inputs(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Without those that hold the right answers."""
    return {name: x for name, x in inputs.items() if name not in (LABELS, TARGET)}
