"""Software prefetching, for schedules that read or write large tensors in short runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from gradir.ir import Dim, Scalar
from gradir.ir.spans import estimate
from gradir.runtime.codegen.loops import Address, Builder, Intrinsic, Load

_LEAST_ELEMENTS = 1 << 16
"""A smaller tensor is likely to be in the cache."""


def loads_in(values: Iterable[Scalar]) -> Iterator[Load]:
    pending = list(values)
    seen = set(pending)
    while pending:
        value = pending.pop()
        if isinstance(value, Load):
            yield value
        operands = [x for x in dict.fromkeys(value.operands) if x not in seen]
        seen.update(operands)
        pending += operands


def prefetch(code: Builder, accesses: Iterable[Load | Address], size: Dim, distance: Dim) -> None:
    """Ask for what lies `distance` elements beyond each access to an array of this size."""
    if estimate(size) >= _LEAST_ELEMENTS and distance:
        for buffer, index in dict.fromkeys((x.buffer, x.index) for x in accesses):
            if buffer.size == size and index.lane_stride == 1:
                code.emit(Intrinsic("prefetch", [Address(buffer, index.uniform_part + distance)]))
