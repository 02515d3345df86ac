"""The values of `memory=`, and sizes as people write them."""

from __future__ import annotations

import math
import re
from fractions import Fraction
from numbers import Integral

from gradir.ir import OptionError

MODES = ("store", "reversible", "checkpoint")
_BINARY_UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_DECIMAL_UNITS = {"kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_UNITS = {name.lower(): size for name, size in (_BINARY_UNITS | _DECIMAL_UNITS).items()}


def parse_memory(memory: str | int) -> str | int | None:
    """What a graph records as pending: a mode, a budget in bytes, or None for "store"."""
    budget = 0
    if isinstance(memory, str):
        if memory in MODES:
            return None if memory == "store" else memory
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", memory.lower())
        if match:
            budget = int(Fraction(match[1]) * _UNITS.get(match[2] or "b", 0))
    elif isinstance(memory, Integral) and not isinstance(memory, bool):
        budget = int(memory)
    if budget < 1:
        raise OptionError(
            f"memory must be {', '.join(map(repr, MODES))} or a size such as '512MiB', "
            f"not {memory!r}"
        )
    return budget


def format_size(size: int) -> str:
    """Rounded up, so that the text is still enough when it is given back as a budget."""
    fitting = [name for name, unit in _BINARY_UNITS.items() if unit <= size]
    name = fitting[-1] if fitting else "B"
    return f"{math.ceil(Fraction(10 * size, _BINARY_UNITS[name])) / 10:g}{name}"
