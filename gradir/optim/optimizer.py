"""What all optimizers share: the step count, the learning rate, clipping and weight decay."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import reduce
from operator import add
from typing import ClassVar

import numpy as np

from gradir import ops
from gradir.ir import FLOAT32, DType, Role, Tensor, derived_from
from gradir.ir.arrays import freeze
from gradir.ir.naming import select_tensors
from gradir.ir.options import require_non_negative, require_positive
from gradir.ir.origin import Origin, current_origin, new_site
from gradir.optim.schedules import Rate, rate_at, require_rate

_NAME = "optimizer"
STEP_COUNT = f"{_NAME}.step"
_LEAST_NORM = 1e-6


@dataclass
class Step:
    """One step in the making. All its arithmetic has the type of `rate`."""

    rate: Tensor
    updates: dict[Tensor, Tensor] = field(default_factory=dict)
    _weights: dict[str, Tensor] = field(default_factory=dict)

    def decayed_sum(self, owner: str, name: str, term: Tensor, decay: float) -> Tensor:
        """The next value of the state `<owner>.<name>`: `decay` times the last, plus `term`."""
        zeros = freeze(np.zeros(term.shape, term.dtype))  # never written, they take no memory
        total = ops.state(f"{owner}.{name}", zeros, term.dtype)
        self.updates[total] = total * decay + term
        return self.updates[total]

    def total_weight(self, name: str, decay: float) -> Tensor:
        """The decayed sum of ones, which turns any other into an unbiased average."""
        if name not in self._weights:
            with derived_from(_shared_origin()):
                one = ops.ones_like(self.rate)
                self._weights[name] = self.decayed_sum(_NAME, name, one, decay)
        return self._weights[name]


@dataclass(frozen=True)
class Optimizer:
    """The base of the optimizers.

    `learning_rate` is a number, a scalar tensor, or a function of the number of steps taken.
    `clip_norm` scales all gradients down together, so that their norm is at most that.
    `weight_decay` then adds that multiple of each parameter to its gradient, except for the
    parameters that the names or globs in `no_decay` match.
    """

    learning_rate: Rate
    _: KW_ONLY
    weight_decay: float = 0.0
    no_decay: str | Sequence[str] = ()
    clip_norm: float | None = None

    _decouples_decay: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require_rate(self.learning_rate)
        require_non_negative("weight_decay", self.weight_decay)
        if self.no_decay and not self.weight_decay:
            warnings.warn("no_decay has no effect, since weight_decay is 0", stacklevel=4)
        if self.clip_norm is not None:
            require_positive("clip_norm", self.clip_norm)

    def updates(self, gradients: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """Given each parameter's gradient, the next value of each and of the optimizer's state."""
        dtype = np.result_type(FLOAT32, *{w.dtype for w in gradients})
        trained = {str(w.name): w for w in gradients}
        exempt = set(select_tensors(self.no_decay, trained, "trained parameter"))
        with derived_from(_shared_origin()):
            count = ops.state(STEP_COUNT, 0)
            step = Step(rate_at(self.learning_rate, count.astype(dtype)), {count: count + 1})
            scale = self._clipping_scale(gradients, dtype)
        for w, gradient in gradients.items():
            with derived_from(w.origin.as_role(Role.UPDATE)):
                value, g = w.astype(dtype), gradient.astype(dtype)
                g = g if scale is None else g * scale
                if self.weight_decay and w.name not in exempt:
                    if self._decouples_decay:
                        value = value * (1 - step.rate * self.weight_decay)
                    else:
                        g = g + value * self.weight_decay
                step.updates[w] = (value - self._descent(str(w.name), g, step)).astype(w.dtype)
        return step.updates

    def _descent(self, name: str, g: Tensor, step: Step) -> Tensor:
        """What to subtract from the parameter called `name`."""
        raise NotImplementedError

    def _clipping_scale(self, gradients: Mapping[Tensor, Tensor], dtype: DType) -> Tensor | None:
        if self.clip_norm is None:
            return None
        squares = [ops.sum(ops.square(g.astype(dtype))) for g in gradients.values()]
        return ops.minimum(self.clip_norm / (ops.sqrt(reduce(add, squares)) + _LEAST_NORM), 1)


def _shared_origin() -> Origin:
    return Origin(_NAME, current_origin().source, new_site(), Role.UPDATE)
