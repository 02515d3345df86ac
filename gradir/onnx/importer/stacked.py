"""An ONNX sequence of tensors of one shape, held as one tensor. Its length may be dynamic."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gradir import ops
from gradir.ir import Symbolic, Tensor
from gradir.onnx import limits
from gradir.onnx.importer.matching import always_agree
from gradir.onnx.importer.table import UntranslatableError

if TYPE_CHECKING:
    from gradir.onnx.importer.node import Value


@dataclass(frozen=True)
class StackedSequence:
    items: Tensor
    """The items along the first axis."""

    def __iter__(self) -> Iterator[Tensor]:
        length = self.items.shape[0]
        if isinstance(length, Symbolic) or length > limits.MAX_TRACKED_ELEMENTS:
            raise UntranslatableError("the length of its sequence must be fixed and small")
        return (self.items[index] for index in range(length))

    def after(self, earlier: Value) -> StackedSequence:
        """The sequence of the `earlier` items, and then these."""
        if earlier == []:
            return self
        return StackedSequence(_joined([stacked(earlier), self.items]))


def stacked(sequence: Value | Sequence[Tensor]) -> Tensor:
    """The items of a sequence along a new first axis."""
    if isinstance(sequence, StackedSequence):
        return sequence.items
    return _joined([ops.expand_dims(item, 0) for item in sequence])


def _joined(stacks: Sequence[Tensor]) -> Tensor:
    shape = stacks[0].shape[1:]
    for x in stacks:
        if x.ndim != len(shape) + 1 or not all(map(always_agree, x.shape[1:], shape)):
            raise UntranslatableError("the items of its sequence differ in shape")
    return ops.concatenate([x.reshape(x.shape[0], *shape) for x in stacks])
