"""Float16 compute with float32 master weights, and the loss scaling that it needs."""

from gradir.passes.precision.casting import (
    PRECISIONS,
    mixed_precision,
    with_master_weights,
    with_precision,
)
from gradir.passes.precision.options import (
    AdaptiveScale,
    DynamicScale,
    LossScaleLike,
    StaticScale,
)
from gradir.passes.precision.plot import plot_loss_scales
from gradir.passes.precision.scaling import Backward, backward

__all__ = [
    "PRECISIONS",
    "AdaptiveScale",
    "Backward",
    "DynamicScale",
    "LossScaleLike",
    "StaticScale",
    "backward",
    "mixed_precision",
    "plot_loss_scales",
    "with_master_weights",
    "with_precision",
]
