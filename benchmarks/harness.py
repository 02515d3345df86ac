"""What the benchmarks share: alternated timing, the machine's description, and tables."""

from __future__ import annotations

import multiprocessing
import os
import platform
import re
import statistics
import time
from argparse import ArgumentParser
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

import gradir as gr
from gradir.ir import Target
from gradir.release import installed_version

Key = TypeVar("Key")
Timer = Callable[[], float]
"""Takes one measurement, in seconds per call."""

_SETTLING_SECONDS = 0.06  # the last contender's threads may still be spinning


@dataclass(frozen=True)
class Timing:
    samples: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """Half the interquartile range, as a share of the median."""
        low, high = np.percentile(self.samples, [25, 75])
        return float(high - low) / 2 / self.median

    def __str__(self) -> str:
        milliseconds = np.format_float_positional(self.median * 1e3, 3, fractional=False, trim="-")
        return f"{milliseconds} ms ± {self.spread:.0%}"


def seconds_per_call(call: Callable[[], object], seconds: float) -> float:
    """The mean over as many calls as fill `seconds`, and at least one."""
    start, count = time.perf_counter(), 0
    while not count or time.perf_counter() - start < seconds:
        call()
        count += 1
    return (time.perf_counter() - start) / count


def alternate(timers: Mapping[Key, Timer], rounds: int) -> dict[Key, Timing]:
    """The contenders take turns, so that a busy spell of the machine falls on them all."""
    samples: dict[Key, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            time.sleep(_SETTLING_SECONDS)
            samples[name].append(timer())
    return {name: Timing(times) for name, times in samples.items()}


def add_timing_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--threads", type=int, default=len(usable_cores()))
    parser.add_argument("--rounds", type=int, default=7, help="turns that each contender takes")
    parser.add_argument("--seconds", type=float, default=0.3, help="the least length of a turn")


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def matmul_rate(device: str, threads: int) -> float:
    """The best rate, in floating-point operations a second, of large float32 matrix products."""
    size, count = (1024 if device == "cpu" else 8192), 4
    weights = gr.parameter("w", np.random.default_rng(0).normal(size=(size, size)) / size**0.5)
    x = gr.input("row", (size,)) * weights
    for _ in range(count):
        x = x @ weights
    session = gr.compile(gr.Graph({"y": x.sum()}), device=device, threads=threads)
    feeds = {"row": np.ones(size, np.float32)}
    best = min(seconds_per_call(lambda: session.run(feeds), 0) for _ in range(8))
    return 2 * count * size**3 / best


def in_fresh_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def process_memory(field: str) -> int | None:
    """This process's resident bytes now ("VmRSS") or at their peak ("VmHWM"). Linux only."""
    found = _kernel_field("/proc/self/status", field)
    return int(found.split()[0]) * 1024 if found else None


def describe_machine(device: str, threads: int) -> str:
    processor = _kernel_field("/proc/cpuinfo", "model name") or platform.processor()
    names = ["onnxruntime-gpu", "onnxruntime", "torch", "jax"]
    packages = ", ".join(f"{name} {found}" for name in names if (found := installed_version(name)))
    if (target := Target.parse(device)).kind == "cuda":
        device = f"{device} ({describe_gpu(target.index)[0]})"
    return f"{device}, {threads} threads of {processor} ({platform.machine()}); {packages}"


def describe_gpu(index: int) -> tuple[str, float]:
    """The card's name, and its memory in GiB."""
    from cuda.bindings import driver

    driver.cuInit(0)
    _, card = driver.cuDeviceGet(index)
    (_, name), (_, size) = driver.cuDeviceGetName(128, card), driver.cuDeviceTotalMem(card)
    return name.partition(b"\0")[0].decode(), size / 2**30


def print_markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    for row in table:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |")
    print(flush=True)


def _kernel_field(path: str, field: str) -> str | None:
    text = Path(path).read_text() if Path(path).exists() else ""
    match = re.search(rf"^{field}\s*:\s*(.*)$", text, re.MULTILINE)
    return match[1] if match else None
