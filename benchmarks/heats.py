"""Heats: groups of contenders whose processes are alive together, and take turns to be timed.

On the CPU a heat is one workload in every framework. On a GPU, compiling takes far longer than
timing, so a heat is one framework on as many workloads as fit, all compiling side by side.
"""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from tempfile import TemporaryDirectory

from benchmarks import harness
from benchmarks.contenders import Contender, Job, Start
from benchmarks.harness import Timing
from benchmarks.workloads import WORKLOADS

OURS, PORTABLE = "gradir", "portable"
PEERS = {
    "torch": ("in_torch", {}),
    "torch-channels-last": ("in_torch", {"channels_last": True}),
    "torch-compile": ("in_torch", {"channels_last": True, "compile": True}),
    "jax": ("in_jax", {}),
}
CONTENDERS = {
    OURS: ("in_gradir", {"kernels": "generated"}),
    **PEERS,
    PORTABLE: ("in_gradir", {"kernels": "portable"}),
}
_EAGER = ("torch", "torch-channels-last")


@dataclass(frozen=True)
class Entry:
    """One contender on one workload, in one precision."""

    workload: str
    precision: str
    contender: str

    def __str__(self) -> str:
        return f"{self.contender} on {self.workload} in {self.precision}"

    @property
    def race(self) -> tuple[str, str]:
        """What the entries that are compared have in common."""
        return self.workload, self.precision

    @property
    def gpu_gib(self) -> float:
        share = 1 if self.precision == "float32" else 0.7
        unfused = 2 if self.contender == PORTABLE else 1
        return WORKLOADS[self.workload].gpu_gib * share * unfused


@dataclass(frozen=True)
class Result:
    start: Start
    timing: Timing


def by_race(entries: Iterable[Entry]) -> list[list[Entry]]:
    heats: dict[tuple[str, str], list[Entry]] = {}
    for entry in entries:
        heats.setdefault(entry.race, []).append(entry)
    return list(heats.values())


def by_contender(entries: Sequence[Entry], gpu_gib: float) -> list[list[Entry]]:
    """Each contender's entries, packed first-fit into heats that need at most `gpu_gib`."""
    heats: list[list[Entry]] = []
    for entry in sorted(entries, key=lambda entry: list(CONTENDERS).index(entry.contender)):
        for heat in heats:
            needed = sum(each.gpu_gib for each in [*heat, entry])
            if heat[0].contender == entry.contender and needed <= gpu_gib:
                heat.append(entry)
                break
        else:
            heats.append([entry])
    return heats


def run(
    heat: Sequence[Entry], jobs: Mapping[str, Job], args: Namespace
) -> dict[Entry, Result | str]:
    """Each entry's result, or why it failed. `jobs` has a job for each workload."""
    contenders: dict[Entry, Contender] = {}

    def load(entry: Entry) -> None:
        framework, options = CONTENDERS[entry.contender]
        job = replace(jobs[entry.workload], precision=entry.precision, options=options)
        contenders[entry].load(framework, job)

    def start(entry: Entry) -> Start | None:
        begun = contenders[entry].start()
        if begun and args.device != "cpu":
            print(f"{entry} has started, after {begun.seconds:.0f} s", file=sys.stderr, flush=True)
        return begun

    # Eager PyTorch compiles nothing: its start is cuDNN timing algorithms, which needs a quiet GPU.
    at_once = 1 if heat[0].contender in _EAGER else args.jobs
    with ExitStack() as stack:
        for entry in heat:
            cache = {} if args.warm else {"GRADIR_CACHE": stack.enter_context(TemporaryDirectory())}
            contenders[entry] = Contender(cache, args.timeout)
            stack.callback(contenders[entry].join)
        loading, starting = (
            stack.enter_context(ThreadPoolExecutor(n)) for n in (len(heat), at_once)
        )
        for contender in contenders.values():
            stack.callback(contender.dismiss)
        list(loading.map(load, heat))
        starts = dict(zip(heat, starting.map(start, heat), strict=True))
        timers = {entry: partial(each.time, args.seconds) for entry, each in contenders.items()}
        timings = harness.alternate(timers, args.rounds)
    return {
        entry: contenders[entry].failure or Result(starts[entry], timings[entry]) for entry in heat
    }
