"""Effects that ride on the dataflow, so that a graph finds them by traversal.

Both ops pass their first operand, the carrier, through unchanged.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from gradir.ir.emitter import Emitter
from gradir.ir.errors import DTypeError, ShapeError
from gradir.ir.op import Op
from gradir.ir.registry import register_gradient
from gradir.ir.tensor import Node, Tensor
from gradir.ir.traits import Trait
from gradir.ir.types import BOOL, Array, TensorType


class Effect(Op):
    traits = Trait.VIEW
    foldable: ClassVar[bool] = False

    def evaluate(self, carrier: Array, *others: Array) -> Array:
        return carrier

    def to_onnx(self, emit: Emitter, carrier: str, *others: str) -> str:
        return carrier


@dataclass(frozen=True)
class Assign(Effect):
    """After the run, the state takes the value."""

    chains: bool = False
    """Whether it may follow another update of that state, as those of a called graph may."""

    def infer(self, carrier: TensorType, state: TensorType, value: TensorType) -> TensorType:
        if state != value:
            raise ShapeError(f"cannot update state of type {state} with {value}")
        return carrier


@dataclass(frozen=True)
class Check(Effect):
    """If the condition is false, a session raises `message` and keeps its state, or only warns.

    ONNX has no assertions, so saved files leave checks out.
    """

    message: str
    fatal: bool = True

    def infer(self, carrier: TensorType, condition: TensorType) -> TensorType:
        if condition != TensorType(BOOL, ()):
            raise DTypeError(f"a check needs a boolean scalar, not {condition}")
        return carrier


@register_gradient(Effect, linear=True)
def _effect_gradient(
    op: Effect, g: Tensor, y: Tensor, carrier: Tensor, *others: Tensor
) -> tuple[Tensor | None, ...]:
    return (g, *[None] * len(others))


def value_operands(node: Node) -> tuple[Tensor, ...]:
    """The operands that the node's results are made of. Of an effect, that is the carrier alone."""
    return node.inputs[:1] if isinstance(node.op, Effect) else node.inputs
