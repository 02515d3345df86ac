"""The update rules. They follow PyTorch's formulas."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

import numpy as np

from gradir import ops
from gradir.ir import Role, Tensor, derived_from
from gradir.ir.origin import current_origin


@dataclass(frozen=True)
class Optimizer:
    learning_rate: float

    def updates(self, gradients: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """The next value of each parameter, and of the optimizer's own state."""
        with derived_from(current_origin().as_role(Role.UPDATE)):
            step = ops.state("optimizer.step", 0)
            updates = {step: step + 1}
        for w, g in gradients.items():
            with derived_from(w.origin.as_role(Role.UPDATE)):
                updates |= self._update(w, g, updates[step].astype(w.dtype))
        return updates

    def _update(self, w: Tensor, g: Tensor, step: Tensor) -> dict[Tensor, Tensor]:
        raise NotImplementedError


@dataclass(frozen=True)
class SGD(Optimizer):
    momentum: float = 0.0

    def _update(self, w: Tensor, g: Tensor, step: Tensor) -> dict[Tensor, Tensor]:
        if not self.momentum:
            return {w: w - g * self.learning_rate}
        velocity = _slot(w, "velocity")
        g = velocity * self.momentum + g
        return {velocity: g, w: w - g * self.learning_rate}


@dataclass(frozen=True)
class Adam(Optimizer):
    learning_rate: float = 1e-3
    _: KW_ONLY
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    def _update(self, w: Tensor, g: Tensor, step: Tensor) -> dict[Tensor, Tensor]:
        first, second = _slot(w, "first_moment"), _slot(w, "second_moment")
        m = first * self.beta1 + g * (1 - self.beta1)
        v = second * self.beta2 + ops.square(g) * (1 - self.beta2)
        correction = ops.sqrt(1 - self.beta2**step)
        rate = self.learning_rate * correction / (1 - self.beta1**step)
        return {first: m, second: v, w: w - m / (ops.sqrt(v) + correction * self.epsilon) * rate}


def _slot(w: Tensor, name: str) -> Tensor:
    return ops.state(f"{w.name}.{name}", np.zeros(w.shape), w.dtype)
