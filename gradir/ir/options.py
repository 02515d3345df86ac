"""Checks of the numbers and names that users pass. Each also refuses a value of another type."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

from gradir.ir.errors import OptionError


def is_count(value: object, least: int = 1) -> bool:
    return isinstance(value, Integral) and int(value) >= least


def require_count(option: str, value: Any, least: int = 1) -> int:
    if not is_count(value, least):
        wanted = "a positive integer" if least == 1 else f"an integer of at least {least}"
        raise OptionError(f"{option} must be {wanted}, not {value!r}")
    return int(value)


def require_fraction(option: str, value: object) -> None:
    _require(option, value, "at least 0 and below 1", lambda x: 0 <= x < 1)


def require_non_negative(option: str, value: object) -> None:
    _require(option, value, "a finite number, at least 0", lambda x: 0 <= x < math.inf)


def require_positive(option: str, value: object) -> None:
    _require(option, value, "a finite number above 0", lambda x: 0 < x < math.inf)


def _require(option: str, value: object, wanted: str, holds: Callable[[float], bool]) -> None:
    if not isinstance(value, Real) or not holds(float(value)):
        raise OptionError(f"{option} must be {wanted}, not {value!r}")
