"""Initial values. An initializer is a function of a shape and a NumPy generator.

A layer's kernel has its outputs on the last axis and its inputs on the one before.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from gradir.ir import Array

__all__ = [
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "lecun_normal",
    "normal",
    "orthogonal",
    "truncated_normal",
    "uniform",
]

Initializer: TypeAlias = Callable[[tuple[int, ...], np.random.Generator], Array]


def normal(stddev: float) -> Initializer:
    """An initializer that draws from a normal distribution around 0."""
    return lambda shape, rng: rng.standard_normal(shape, np.float32) * np.float32(stddev)


def truncated_normal(stddev: float) -> Initializer:
    """Like `normal`, but values beyond two standard deviations are drawn again."""

    def draw(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        values = rng.standard_normal(shape, np.float32)
        while (outside := np.abs(values) > 2).any():
            values[outside] = rng.standard_normal(int(outside.sum()), np.float32)
        return values * np.float32(stddev)

    return draw


def uniform(limit: float) -> Initializer:
    """An initializer that draws evenly from [-limit, limit)."""
    return lambda shape, rng: (rng.random(shape, np.float32) * 2 - 1) * np.float32(limit)


def he_normal(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Variance 2 / fan-in, which keeps the scale of the data through relu."""
    return normal(math.sqrt(2 / _fans(shape)[0]))(shape, rng)


def he_uniform(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    return uniform(math.sqrt(6 / _fans(shape)[0]))(shape, rng)


def lecun_normal(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Variance 1 / fan-in."""
    return normal(math.sqrt(1 / _fans(shape)[0]))(shape, rng)


def glorot_normal(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Variance 2 / (fan-in + fan-out)."""
    return normal(math.sqrt(2 / sum(_fans(shape))))(shape, rng)


def glorot_uniform(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    return uniform(math.sqrt(6 / sum(_fans(shape))))(shape, rng)


def orthogonal(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """As a matrix of inputs by outputs, it has orthonormal rows or columns, whichever are fewer."""
    rows, columns = math.prod(shape[:-1]), shape[-1]
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diag(r))  # makes the distribution uniform
    return (q if rows >= columns else q.T).reshape(shape).astype(np.float32)


def _fans(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), math.prod(shape[:-2]) * shape[-1]
