"""The processor cores that this process may use, and its share of them."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Set
from fractions import Fraction


def allowed_cores() -> set[int]:
    """Those that taskset, a container or a cluster's launcher has left to this process."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def default_threads() -> int:
    """0 leaves it to onnxruntime, which binds a thread to each physical core of the machine."""
    allowed = len(allowed_cores())
    return allowed if allowed < (os.cpu_count() or 1) else 0


def share_of_cores(own: Set[int], everyones: Iterable[Set[int]]) -> int:
    """Each core is divided evenly among the processes that may use it, of which this is one."""
    users = Counter(core for cores in everyones for core in cores)
    return max(1, int(sum(Fraction(1, users[core]) for core in own)))
