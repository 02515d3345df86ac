"""Optimizers, as updates of a graph's state."""

from gradir.optim.optimizers import SGD, Adam, Optimizer

__all__ = ["SGD", "Adam", "Optimizer"]
