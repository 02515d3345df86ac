"""Optimizers and learning-rate schedules, as updates of a graph's state."""

from gradir.optim.optimizer import Optimizer
from gradir.optim.rules import SGD, Adam, AdamW, RMSProp
from gradir.optim.schedules import (
    cosine_decay,
    exponential_decay,
    linear_decay,
    step_decay,
    warmup,
)

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Optimizer",
    "RMSProp",
    "cosine_decay",
    "exponential_decay",
    "linear_decay",
    "step_decay",
    "warmup",
]
