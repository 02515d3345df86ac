"""Activations that are kept whole, because onnxruntime has a fast kernel for each."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from gradir.ir import (
    FLOAT32,
    Array,
    Emitter,
    Op,
    Scalar,
    Tensor,
    TensorType,
    Trait,
    register_gradient,
    register_zero_gradient,
)
from gradir.ir.scalars import greater_of
from gradir.ir.types import require_kind
from gradir.ops.creation import constant
from gradir.ops.elementwise import CHEAP_ELEMENTWISE, EXACT_ELEMENTWISE, Elementwise, Where
from gradir.ops.transcendental import exp


class Relu(Elementwise):
    kinds = "f"
    traits = EXACT_ELEMENTWISE

    def expression(self, x: Scalar) -> Scalar:
        return greater_of(x, 0)

    def evaluate(self, x: Array) -> Array:
        result: Array = np.maximum(x, 0)
        return result


class ReluGradient(Where):
    """ReLU's gradient, where(y > 0, g, 0). Unlike any other selection, it may become a product."""

    onnx_name = "Where"


@register_gradient(Relu, linear=True)
def _relu_gradient(op: Relu, g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
    # Testing y lets x be freed, and selecting keeps the infinite slope of sqrt(relu(x)) out.
    return (ReluGradient()(y > 0, g, constant(0, g.dtype)),)


class Step(Elementwise):
    """1 where x is positive, else 0."""

    kinds = "f"
    traits = CHEAP_ELEMENTWISE

    def expression(self, x: Scalar) -> Scalar:
        return (x > 0).astype(x.dtype)

    def evaluate(self, x: Array) -> Array:
        return x > 0

    def to_onnx(self, emit: Emitter, x: str) -> str:
        dtype = emit.type_of(x).dtype
        if dtype == FLOAT32:  # one pass over memory; it saturates for every normal float
            return emit.node("HardSigmoid", x, alpha=2.0**127, beta=0.0)
        return emit.node("Cast", emit.node("Greater", x, emit.constant(0, dtype)), to=dtype)


register_zero_gradient(Step)


@dataclass(frozen=True)
class AlongAxis(Op):
    """A float function of each vector along `axis`, with a result of the same shape."""

    traits = Trait.ALONG_AXES | Trait.FINITE_AT_ZERO
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        require_kind(f"apply {self.kind} to", x, "f")
        return x

    def to_onnx(self, emit: Emitter, x: str) -> str:
        return emit.node(self.kind, x, axis=self.axis)


class Softmax(AlongAxis):
    def evaluate(self, x: Array) -> Array:
        result: Array = np.exp(LogSoftmax(self.axis).evaluate(x))
        return result


@register_gradient(Softmax, linear=True)
def _softmax_gradient(op: Softmax, g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
    return (y * (g - (g * y).sum(op.axis, keepdims=True)),)


class LogSoftmax(AlongAxis):
    def evaluate(self, x: Array) -> Array:
        shifted = x - x.max(self.axis, keepdims=True)
        result: Array = shifted - np.log(np.exp(shifted).sum(self.axis, keepdims=True))
        return result


@register_gradient(LogSoftmax, linear=True)
def _log_softmax_gradient(op: LogSoftmax, g: Tensor, y: Tensor, x: Tensor) -> tuple[Tensor]:
    return (g - exp(y) * g.sum(op.axis, keepdims=True),)
