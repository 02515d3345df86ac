"""Learning-rate schedules: functions of the number of steps taken so far, a float scalar."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import TypeAlias

from gradir import ops
from gradir.ir import OptionError, Tensor, TensorLike
from gradir.ir.options import require_count, require_non_negative, require_positive

Schedule: TypeAlias = Callable[[Tensor], TensorLike]
Rate: TypeAlias = float | Tensor | Schedule


def linear_decay(rate: float, steps: int, final: float = 0.0) -> Schedule:
    """A straight line from `rate` to `final`, which is reached after `steps` and then kept."""
    require_non_negative("rate", rate)
    require_non_negative("final", final)
    require_count("steps", steps)
    return lambda step: final + (rate - final) * (1 - ops.minimum(step / steps, 1))


def cosine_decay(rate: float, steps: int, final: float = 0.0) -> Schedule:
    """Half a cosine wave from `rate` to `final`, which is reached after `steps` and then kept."""
    require_non_negative("rate", rate)
    require_non_negative("final", final)
    require_count("steps", steps)
    angle = linear_decay(math.pi / 2, steps)
    return lambda step: final + (rate - final) * ops.square(ops.sin(angle(step)))


def exponential_decay(rate: float, steps: int, factor: float) -> Schedule:
    """`rate`, shrinking smoothly by `factor` in every `steps`."""
    require_non_negative("rate", rate)
    require_count("steps", steps)
    require_positive("factor", factor)
    return lambda step: rate * ops.exp(step * (math.log(factor) / steps))


def step_decay(rate: float, boundaries: Iterable[int], factor: float = 0.1) -> Schedule:
    """`rate`, multiplied by `factor` whenever the steps taken reach one of the `boundaries`."""
    require_non_negative("rate", rate)
    require_positive("factor", factor)
    if not isinstance(boundaries, Iterable):
        raise OptionError(f"boundaries must be a list of step counts, not {boundaries!r}")
    counts = list(boundaries)
    for count in counts:
        require_count("boundary", count)
    return lambda step: rate * factor ** ops.sum((step >= counts).astype(step.dtype))


def warmup(rate: Rate, steps: int) -> Schedule:
    """A straight rise from `1 / steps` of `rate` to all of it. A schedule starts after the rise."""
    require_rate(rate)
    require_count("steps", steps)
    return lambda step: (
        rate_at(rate, ops.maximum(step - steps, 0)) * ops.minimum((step + 1) / steps, 1)
    )


def require_rate(rate: Rate) -> None:
    if not (callable(rate) or isinstance(rate, Tensor)):
        require_non_negative("learning_rate", rate)


def rate_at(rate: Rate, step: Tensor) -> Tensor:
    """The learning rate after `step` steps, as a scalar of the same type."""
    value = ops.cast(rate(step) if callable(rate) else rate, step.dtype)
    if value.size != 1:
        raise OptionError(f"the learning rate must be a scalar, not {value.type}")
    return value.reshape(())
