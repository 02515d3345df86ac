"""A function in its stable form, beside the pieces in which a file wrote it out."""

from __future__ import annotations

from collections.abc import Sequence

from gradir.ir import Node, ShapeError, Tensor, TensorType, register_batching, upstream
from gradir.ir.effects import Effect
from gradir.ops.batch_axis import all_mapped


class Stabilized(Effect):
    """Of the operands (stable, written, *arguments), the first.

    `stable` and `written` are the same function of the arguments. The second is never computed,
    and only keeps its named pieces in the graph. A gradient by one of them flows through it.
    """

    def infer(self, stable: TensorType, written: TensorType, *arguments: TensorType) -> TensorType:
        if stable != written:
            raise ShapeError(f"{stable} cannot stand for {written}")
        return stable


@register_batching(Stabilized)
def _batch_stabilized(op: Stabilized, *operands: Tensor, mapped: Sequence[bool]) -> Tensor:
    forms = all_mapped(operands[:2], mapped[:2]) if any(mapped[:2]) else operands[:2]
    return op(*forms, *operands[2:])


def written_pieces(node: Node) -> set[Tensor]:
    """The tensors that the stable form of a `Stabilized` node goes around."""
    _, written, *arguments = node.inputs
    return {y for piece in upstream([written], stop=arguments) for y in piece.outputs}
