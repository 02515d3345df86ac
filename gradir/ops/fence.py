"""The fence, which makes one computation wait for others in any ONNX runtime."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from gradir.ir import (
    BOOL,
    FLOAT32,
    Array,
    Emitter,
    Op,
    Tensor,
    TensorType,
    Trait,
    register_batching,
    register_gradient,
)
from gradir.ops.arithmetic import Add, Sub
from gradir.ops.elementwise import Cast, Identity, Xor
from gradir.ops.reduction import Sum
from gradir.ops.shape import Reshape
from gradir.ops.slicing import Slice


@dataclass(frozen=True)
class Fence(Op):
    """A copy of the first operand, which exists only once all the others do.

    ONNX has no control edges, and onnxruntime sees through Identity and Shape. So the lowering
    subtracts the sum of an empty slice of each awaited tensor: that changes no bit, not even of
    -0.0 or beside a NaN, and what is computed from the copy cannot be merged with the original.
    """

    traits = Trait.ORDERS
    foldable: ClassVar[bool] = False

    def infer(self, x: TensorType, first: TensorType, *others: TensorType) -> TensorType:
        return x

    def evaluate(self, x: Array, *awaited: Array) -> Array:
        return x

    def to_onnx(self, emit: Emitter, x: str, *awaited: str) -> str:
        # By default onnxruntime computes the operand that stands last in the file first.
        zeros = [_sum_of_nothing(emit, value) for value in reversed(awaited)]
        zero = emit.node("Sum", *zeros) if len(zeros) > 1 else zeros[0]
        dtype = emit.type_of(x).dtype
        if dtype != FLOAT32:
            zero = emit.node("Cast", zero, to=dtype)
        return emit.node("Xor" if dtype == BOOL else "Sub", x, zero)


@register_gradient(Fence, linear=True)
def _fence_gradient(
    op: Fence, g: Tensor, y: Tensor, x: Tensor, *awaited: Tensor
) -> tuple[Tensor | None, ...]:
    return (g, *[None] * len(awaited))


@register_batching(Fence)
def _batch_fence(op: Fence, *operands: Tensor, mapped: Sequence[bool]) -> Tensor:
    return op(*operands)


def restore_fence(tensor: Tensor) -> Tensor:
    """The fence of which `tensor` is the imported lowering, or else `tensor` itself."""
    if not isinstance(tensor.op, Sub | Xor) or tensor.inputs[1].ndim:
        return tensor
    x, zero = tensor.inputs
    awaited, terms = [], [zero]
    while terms:
        match terms.pop():
            case Tensor(Slice(), [whole]) as part if part.size == 0:
                was_scalar = isinstance(whole.op, Reshape) and not whole.inputs[0].ndim
                awaited.append(whole.inputs[0] if was_scalar else whole)
            case Tensor(Add() | Cast() | Identity() | Reshape() | Sum(), operands):
                terms += operands
            case _:
                return tensor
    return Fence()(x, *awaited)


def _sum_of_nothing(emit: Emitter, value: str) -> str:
    type = emit.type_of(value)
    if not type.ndim:
        value = emit.node("Reshape", value, emit.sizes([1]))
    empty = emit.node("Slice", value, emit.sizes([0]), emit.sizes([0]))
    if type.dtype != FLOAT32:
        empty = emit.node("Cast", empty, to=FLOAT32)
    return emit.node("ReduceSum", empty, keepdims=0)
