"""Runs each framework in a process of its own, so that it shares no threads, memory or crash."""

from __future__ import annotations

import importlib
import itertools
import math
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks.harness import process_memory, seconds_per_call, usable_cores
from benchmarks.workloads import Workload

Step = Callable[[int], float]
"""Trains on the batch with that index, and returns the loss once the step is complete."""

_CHECKED_STEPS = 3  # the later losses depend on the gradients and on the optimizer's state
_SECONDS_TO_EXIT = 10


@dataclass(frozen=True)
class Job:
    workload: Workload
    device: str
    threads: int
    parameters: Mapping[str, np.ndarray]
    averages: Mapping[str, np.ndarray]
    batches: list[dict[str, np.ndarray]]
    precision: str = "float32"
    feeds: str = "device"
    """Where the batches lie between steps: on the "device", or on the "host"."""
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Start:
    """What the first steps showed."""

    losses: list[float]
    seconds: float
    """From before the model is built until the first loss is known."""
    peak_bytes: int | None
    """Of the host's memory, beyond the imported framework and the job's arrays."""


class Contender:
    """A process that trains on request. Once it has failed, it ignores all requests."""

    def __init__(self, environment: Mapping[str, str], timeout: float | None = None) -> None:
        self.failure: str | None = None
        self._timeout = timeout
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, environment))
        self._process.start()
        far_end.close()

    def load(self, framework: str, job: Job) -> None:
        """`framework` is a module of `benchmarks.frameworks`, whose `prepare` makes the step."""
        self._request(_Worker.load, framework, job)

    def start(self) -> Start | None:
        return self._request(_Worker.start)

    def time(self, seconds: float) -> float:
        return self._request(_Worker.time, seconds) or math.nan

    def dismiss(self) -> None:
        """Ask the process to end, without waiting for it."""
        self._pipe.close()

    def join(self) -> None:
        self._process.join(_SECONDS_TO_EXIT)
        self._process.kill()
        self._process.join()

    def _request(self, method: Callable[..., Any], *arguments: object) -> Any:
        if self.failure:
            return None
        try:
            self._pipe.send((method, arguments))
            if self._pipe.poll(self._timeout):
                answer, self.failure = self._pipe.recv()
            else:
                self.failure = f"no answer in {self._timeout:g} s"
        except (EOFError, OSError):
            self._process.join(_SECONDS_TO_EXIT)
            self.failure = f"its process ended with status {self._process.exitcode}"
        if self.failure:
            self._process.kill()  # which gives its memory to the others
            return None
        return answer


def _serve(pipe: Connection, environment: Mapping[str, str]) -> None:
    os.environ.update(environment)
    worker = _Worker()
    with suppress(EOFError):
        while True:
            method, arguments = pipe.recv()
            try:
                pipe.send((method(worker, *arguments), None))
            except Exception as error:
                traceback.print_exc()
                pipe.send((None, f"{type(error).__name__}: {error}"))


class _Worker:
    """The state of one contender's process."""

    def load(self, framework: str, job: Job) -> None:
        if hasattr(os, "sched_setaffinity"):  # JAX has no other way to limit its threads
            os.sched_setaffinity(0, usable_cores()[: job.threads])
        self.module, self.job = importlib.import_module(f"benchmarks.frameworks.{framework}"), job

    def start(self) -> Start:
        resident, began = process_memory("VmRSS"), time.perf_counter()
        step, indices = self.module.prepare(self.job), itertools.cycle(range(len(self.job.batches)))
        self.advance = lambda: step(next(indices))
        losses = [self.advance()]
        seconds = time.perf_counter() - began
        losses += [self.advance() for _ in range(_CHECKED_STEPS - 1)]
        peak = process_memory("VmHWM")
        return Start(losses, seconds, peak - resident if peak and resident else None)

    def time(self, seconds: float) -> float:
        return seconds_per_call(self.advance, seconds)
