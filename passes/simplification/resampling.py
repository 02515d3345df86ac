"""Narrows the windows of a resampling, whose width was only a bound while sizes were unknown."""

from __future__ import annotations

import numpy as np

from gradir.ir import Constant, Tensor, rewrites
from gradir.ops.resampling import Resample


@rewrites(Resample)
def drop_idle_taps(tensor: Tensor) -> Tensor | None:
    x, first, weights = tensor.inputs
    if not isinstance(weights.op, Constant):
        return None
    taps = int(np.flatnonzero((weights.op.value != 0).any(0)).max(initial=0)) + 1
    return None if taps == weights.shape[1] else tensor.op(x, first, weights[:, :taps])


RULES = (drop_idle_taps,)
