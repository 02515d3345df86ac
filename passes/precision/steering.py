"""The state of loss scaling that a step's outcome steers. It changes in a skipped step too."""

from __future__ import annotations

from gradir import ops
from gradir.ir import Tensor
from gradir.passes.precision.factors import LARGEST_SCALE
from gradir.passes.precision.options import AdaptiveScale, DynamicScale

SCALE, ROOM = "loss_scale.scale", "loss_scale.room"
_BACK_OFF, _LEAST_ROOM = 4, 2.0**-12
_RECOVERY = 2 ** (1 / 1000)


class Steering:
    def updates(self, finite: Tensor) -> dict[Tensor, Tensor]:
        """The next state, given whether the step is taken."""
        skipped = ops.state("loss_scale.skipped", 0)
        return {skipped: skipped + (~finite).astype(skipped.dtype)}


class DynamicSteering(Steering):
    def __init__(self, options: DynamicScale) -> None:
        self._options = options
        self.scale = ops.state(SCALE, float(options.scale))

    def updates(self, finite: Tensor) -> dict[Tensor, Tensor]:
        is_due, counted = _count_good_steps(finite, self._options.growth_interval)
        grown = ops.where(is_due & (self.scale < LARGEST_SCALE), self.scale * 2, self.scale)
        halved = ops.maximum(self.scale / 2, self._options.min_scale)
        return super().updates(finite) | counted | {self.scale: ops.where(finite, grown, halved)}


class AdaptiveSteering(Steering):
    """A gradient can overflow between two products, where no statistics are taken.

    That would repeat for ever, so it lowers `room`, the share of `u_max` that the sweep may use.
    """

    def __init__(self, options: AdaptiveScale, loss: Tensor) -> None:
        self._interval, self._loss = options.interval, loss
        self.refresh = ops.state("loss_scale.refresh", True) if options.interval > 1 else None
        self.room = ops.state(ROOM, 1.0)

    def updates(self, finite: Tensor) -> dict[Tensor, Tensor]:
        updates = super().updates(finite)
        # No scale helps against bad data, and stale factors only need a refresh.
        is_to_blame = ops.isfinite(self._loss.reshape(()))
        if self.refresh is not None:
            is_to_blame &= self.refresh
            is_due, counted = _count_good_steps(finite, self._interval)
            updates |= counted | {self.refresh: is_due | ~finite}
        change = ops.where(finite, _RECOVERY, ops.where(is_to_blame, 1 / _BACK_OFF, 1.0))
        return updates | {self.room: ops.clip(self.room * change, _LEAST_ROOM, 1)}


def _count_good_steps(finite: Tensor, interval: int) -> tuple[Tensor, dict[Tensor, Tensor]]:
    """Whether this step would complete a run of `interval` good ones, and the counter's update."""
    count = ops.state("loss_scale.good_steps", 0)
    is_due = count + 1 >= interval
    return is_due, {count: ops.where(is_due | ~finite, 0, count + 1)}
