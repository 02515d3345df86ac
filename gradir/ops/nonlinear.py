"""Activations beyond relu. Those that onnxruntime computes in one pass are ops of their own."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from gradir.ir import FLOAT64, Array, Emitter, Scalar, Tensor, TensorLike, Trait
from gradir.ir.evaluate import evaluate_function
from gradir.ir.scalars import call, greater_of, select
from gradir.ops.activation import Relu, Step
from gradir.ops.arithmetic import abs, minimum
from gradir.ops.creation import as_operands
from gradir.ops.elementwise import CHEAP_ELEMENTWISE
from gradir.ops.transcendental import Smooth, erf, exp, log, sigmoid

# With tanh, gelu(x) = x * sigmoid(_LINEAR * x + _CUBIC * x^3).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


class FusedActivation(Smooth):
    """Has a kernel for float32 and float16. Its formula gives its value, and serves float64."""

    traits = Trait.ELEMENTWISE | Trait.BOUNDED

    def formula(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def onnx_attributes(self) -> dict[str, Any]:
        return self.attributes()

    def evaluate(self, x: Array) -> Array:
        return evaluate_function(self.formula, x)

    def to_onnx(self, emit: Emitter, x: str) -> str:
        if emit.type_of(x).dtype == FLOAT64:
            return emit.inline(self.formula, x)
        return emit.node(self.kind, x, **self.onnx_attributes())


@dataclass(frozen=True)
class LeakyRelu(FusedActivation):
    traits = CHEAP_ELEMENTWISE | Trait.BOUNDED
    alpha: float

    def formula(self, x: Tensor) -> Tensor:
        return Relu()(x) + minimum(x, 0) * self.alpha

    def expression(self, x: Scalar) -> Scalar:
        return select(x < 0, x * self.alpha, x)

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        # Where y has the sign of x, reading y lets x be freed.
        positive = Step()(y if self.alpha >= 0 else x)
        return g * (positive * (1 - self.alpha) + self.alpha)


@dataclass(frozen=True)
class Elu(FusedActivation):
    alpha: float

    def formula(self, x: Tensor) -> Tensor:
        return Relu()(x) + (exp(minimum(x, 0)) - 1) * self.alpha

    def expression(self, x: Scalar) -> Scalar:
        return select(x < 0, (call("exp", x) - 1) * self.alpha, x)

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        # The limit touches only positive x, where an infinite y would make the product NaN.
        positive, finite = Step()(x), minimum(y, math.fabs(self.alpha))
        return g * (positive + (1 - positive) * (finite + self.alpha))


class Softplus(FusedActivation):
    def formula(self, x: Tensor) -> Tensor:
        return Relu()(x) + log(1 + exp(-abs(x)))

    def expression(self, x: Scalar) -> Scalar:
        return greater_of(x, 0) + call("log1p", call("exp", -call("fabs", x)))

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        return g * sigmoid(x)


@dataclass(frozen=True)
class Gelu(FusedActivation):
    approximate: bool

    def onnx_attributes(self) -> dict[str, Any]:
        return {"approximate": "tanh" if self.approximate else "none"}

    def formula(self, x: Tensor) -> Tensor:
        return x * (self._gate(x) if self.approximate else (erf(x * math.sqrt(0.5)) + 1) * 0.5)

    def expression(self, x: Scalar) -> Scalar:
        if self.approximate:
            return x / (call("exp", x * (x * x * -_CUBIC - _LINEAR)) + 1)
        return x * ((call("erf", x * math.sqrt(0.5)) + 1) * 0.5)

    def chain(self, g: Tensor, y: Tensor, x: Tensor) -> Tensor:
        if self.approximate:
            gate = self._gate(x)
            return g * (gate + y * (1 - gate) * (x * x * (3 * _CUBIC) + _LINEAR))
        u = x * math.sqrt(0.5)
        density = exp(math.log(2 / math.sqrt(math.pi)) - u * u)  # its factor costs no pass here
        return g * ((erf(u) + u * density + 1) * 0.5)

    @staticmethod
    def _gate(x: Tensor) -> Tensor:
        return sigmoid(x * (x * x * _CUBIC + _LINEAR))


def leaky_relu(x: TensorLike, alpha: float) -> Tensor:
    """`x` where it is positive, else `alpha * x`. The slope at 0 is `alpha`."""
    return LeakyRelu(float(alpha)).of(x)


def elu(x: TensorLike, alpha: float = 1.0) -> Tensor:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    return Elu(float(alpha)).of(x)


def softplus(x: TensorLike) -> Tensor:
    """log(1 + exp(x)), without overflow."""
    return Softplus().of(x)


def gelu(x: TensorLike, approximate: bool = False) -> Tensor:
    """`x` times the normal distribution function at `x`, or its approximation by tanh."""
    return Gelu(bool(approximate)).of(x)


def silu(x: TensorLike, beta: float = 1.0) -> Tensor:
    """x * sigmoid(beta * x)."""
    (x,) = as_operands(x)
    return x * sigmoid(x if beta == 1 else x * beta)
