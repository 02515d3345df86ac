"""The update rules, which give PyTorch's results.

onnxruntime makes one pass over memory for each elementwise op. So a moving average is kept as a
decayed sum, `s = decay * s + x`, and the factor that this leaves out moves into the scalars.
"""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from gradir import ops
from gradir.ir import OptionError, Tensor
from gradir.ir.options import require_fraction, require_positive
from gradir.optim.optimizer import Optimizer, Step
from gradir.optim.schedules import Rate


@dataclass(frozen=True)
class SGD(Optimizer):
    """Gradient descent, optionally with classical or Nesterov momentum."""

    momentum: float = 0.0
    _: KW_ONLY
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fraction("momentum", self.momentum)
        if self.nesterov and not self.momentum:
            raise OptionError("nesterov needs a momentum", hint="try momentum=0.9")

    def _descent(self, name: str, g: Tensor, step: Step) -> Tensor:
        if self.momentum:
            velocity = step.decayed_sum(name, "velocity", g, self.momentum)
            g = g + velocity * self.momentum if self.nesterov else velocity
        return g * step.rate


@dataclass(frozen=True)
class Adam(Optimizer):
    """Steps along the gradient's moving average, divided by its root mean square."""

    learning_rate: Rate = 1e-3
    _: KW_ONLY
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fraction("beta1", self.beta1)
        require_fraction("beta2", self.beta2)
        require_positive("epsilon", self.epsilon)

    def _descent(self, name: str, g: Tensor, step: Step) -> Tensor:
        gradients = step.decayed_sum(name, "gradient_sum", g, self.beta1)
        squares = step.decayed_sum(name, "square_sum", ops.square(g), self.beta2)
        root = ops.sqrt(step.total_weight("square_weight", self.beta2))
        rate = step.rate * root / step.total_weight("gradient_weight", self.beta1)
        return gradients / (ops.sqrt(squares) + root * self.epsilon) * rate


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam whose weight decay shrinks the parameters directly, not through the gradient."""

    _: KW_ONLY
    weight_decay: float = 0.01

    _decouples_decay: ClassVar[bool] = True


@dataclass(frozen=True)
class RMSProp(Optimizer):
    """Divides the gradient by its root mean square, or if `centered` by its deviation."""

    learning_rate: Rate = 1e-2
    _: KW_ONLY
    decay: float = 0.99
    momentum: float = 0.0
    centered: bool = False
    epsilon: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        require_fraction("decay", self.decay)
        require_fraction("momentum", self.momentum)
        require_positive("epsilon", self.epsilon)

    def _descent(self, name: str, g: Tensor, step: Step) -> Tensor:
        squares = step.decayed_sum(name, "square_sum", ops.square(g), self.decay)
        if self.centered:
            gradients = step.decayed_sum(name, "gradient_sum", g, self.decay)
            # Rounding could make the variance of a steady gradient negative.
            squares = ops.maximum(squares - ops.square(gradients) * (1 - self.decay), 0)
        root = math.sqrt(1 - self.decay)
        direction = g / (ops.sqrt(squares) + self.epsilon / root)
        if self.momentum:
            direction = step.decayed_sum(name, "velocity", direction, self.momentum)
        return direction * (step.rate / root)
