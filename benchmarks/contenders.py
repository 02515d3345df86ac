"""Runs each framework in a process of its own, so that threads and memory are not shared."""

from __future__ import annotations

import importlib
import itertools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.harness import Timer, process_memory, seconds_per_call, usable_cores
from benchmarks.workloads import Workload

Step = Callable[[int], float]
"""Trains on the batch with that index, and returns the loss once the step is complete."""

_CHECKED_STEPS = 3  # the later losses depend on the gradients and on the optimizer's state


@dataclass(frozen=True)
class Job:
    workload: Workload
    device: str
    threads: int
    parameters: Mapping[str, np.ndarray]
    averages: Mapping[str, np.ndarray]
    batches: list[dict[str, np.ndarray]]
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Start:
    """What the first steps showed."""

    losses: list[float]
    seconds: float
    """From before the model is built until the first loss is known."""
    peak_bytes: int | None
    """Of the host's memory, beyond the imported framework and the job's arrays."""


@contextmanager
def contender(framework: str, job: Job, seconds: float) -> Iterator[tuple[Start, Timer]]:
    """`framework` is a module of `benchmarks.frameworks`, whose `prepare` makes the job's step."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        start = process.submit(_Worker.start, framework, job).result()
        yield start, lambda: process.submit(_Worker.time, seconds).result()


class _Worker:
    """The state of one contender's process."""

    advance: Callable[[], float]

    @classmethod
    def start(cls, framework: str, job: Job) -> Start:
        if hasattr(os, "sched_setaffinity"):  # JAX has no other way to limit its threads
            os.sched_setaffinity(0, usable_cores()[: job.threads])
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the contenders share the GPU
        module = importlib.import_module(f"benchmarks.frameworks.{framework}")
        resident, began = process_memory("VmRSS"), time.perf_counter()
        step, indices = module.prepare(job), itertools.cycle(range(len(job.batches)))
        cls.advance = lambda: step(next(indices))
        losses = [cls.advance()]
        seconds = time.perf_counter() - began
        losses += [cls.advance() for _ in range(_CHECKED_STEPS - 1)]
        peak = process_memory("VmHWM")
        return Start(losses, seconds, peak - resident if peak and resident else None)

    @classmethod
    def time(cls, seconds: float) -> float:
        return seconds_per_call(cls.advance, seconds)
