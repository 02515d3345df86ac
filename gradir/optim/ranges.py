"""Checks of hyperparameters. Each also refuses NaN and what is not a number."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Integral, Real

from gradir.ir import OptionError


def require_fraction(**values: object) -> None:
    _require(values, "at least 0 and below 1", lambda value: 0 <= value < 1)


def require_non_negative(**values: object) -> None:
    _require(values, "a finite number, at least 0", lambda value: 0 <= value < math.inf)


def require_positive(**values: object) -> None:
    _require(values, "a finite number above 0", lambda value: 0 < value < math.inf)


def require_count(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, Integral) or value < 1:
            raise OptionError(f"{name} must be a positive integer, not {value!r}")


def _require(values: dict[str, object], wanted: str, holds: Callable[[float], bool]) -> None:
    for name, value in values.items():
        if not isinstance(value, Real) or not holds(float(value)):
            raise OptionError(f"{name} must be {wanted}, not {value!r}")
