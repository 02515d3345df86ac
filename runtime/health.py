"""Notices a run that has ruined its state, or that learns nothing."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping

import numpy as np

from gradir.ir import Array
from gradir.ir.arrays import blocks
from gradir.ir.errors import GradirError
from gradir.optim.optimizer import STEP_COUNT
from gradir.passes.precision.steering import ROOM, SCALE
from gradir.runtime.resuming import Position
from gradir.runtime.session import Session


def sound_state(session: Session, step: int) -> dict[str, Array]:
    """Views of the state, unless training has ruined it. A skipped float16 step has not."""
    state, graph = session._views(), session.graph
    for name in sorted(graph.updates, key=lambda name: name not in graph.parameters):
        if graph.variables[name].type.is_float and not _is_sound(state[name], graph.state[name]):
            raise GradirError(
                f"training diverged: {name!r} is not finite after step {step}",
                hint="lower the learning rate, or look for NaN in the data",
            )
    return state


def _is_sound(value: Array, initial: Array) -> bool:
    if all(np.isfinite(block).all() for block in blocks(value)):
        return True
    # An infinity that was there from the start, as in a mask, is no harm.
    pairs = zip(blocks(value), blocks(initial), strict=True)
    return all((np.isfinite(new) | (new == old)).all() for new, old in pairs)


class SkippedSteps:
    """Watches for a run in which loss scaling skips every step."""

    def __init__(self, session: Session, at: Position) -> None:
        self._session, self._before = session, _counters(session)
        self._first_step, self._first_epoch = at.step, at.epoch if at.batch == 0 else math.inf

    def require_updates(self, at: Position) -> None:
        now, before, steps = _counters(self._session), self._before, at.step - self._first_step
        if now.get(STEP_COUNT) == 0:
            initial = self._session.graph.state
            before, steps = {name: initial[name].item() for name in now}, at.step
        elif at.epoch <= self._first_epoch:  # a few skipped steps are no sign of anything
            return
        if not steps or STEP_COUNT not in now or now[STEP_COUNT] != before[STEP_COUNT]:
            return
        skipped = f"all {steps} steps were skipped"
        if _is_settling(before, now, steps) and _are_outputs_finite(self._session, at):
            cause = f"nothing is learned yet: {skipped}, while the loss scale came down"
            warnings.warn(f"{cause}; train longer, or start from a lower scale", stacklevel=2)
        else:
            raise GradirError(
                f"nothing was learned: {skipped}, as their gradients or statistics were not finite",
                hint="look for NaN in the data, lower the loss scale, or use precision='float32'",
            )


def _counters(session: Session) -> dict[str, float]:
    """The optimizer's count of steps, which leaves out skipped ones, and the loss scale."""
    buffers = session._buffers.current
    return {k: buffers[k].read().item() for k in (STEP_COUNT, SCALE, ROOM) if k in buffers}


def _is_settling(before: Mapping[str, float], now: Mapping[str, float], steps: int) -> bool:
    """Whether the scale has fallen with each step, rather than come to rest at its least."""
    return any(math.log2(before[k] / now[k]) >= steps - 1 for k in (SCALE, ROOM) if k in now)


def _are_outputs_finite(session: Session, at: Position) -> bool:
    """If they are not, the data is to blame, and no scale will help."""
    last = {name: column[-1] for name, column in at.history.items()} | at.tally.means()
    return all(math.isfinite(last[name]) for name in session.graph.outputs if name in last)
