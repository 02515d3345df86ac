"""Measures training memory: the peak resident memory of a fresh process, less its level before
the first step. Linux only.
"""

from __future__ import annotations

import statistics
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime as ort
import safetensors.numpy

import gradir as gr
from benchmarks import harness
from gradir import models, nn, optim
from gradir.passes import peak_memory

Step = Callable[[], object]
MIB = 2**20
WIDTH = 32
"""The channels of the equal blocks."""


@dataclass(frozen=True)
class Result:
    setup: int
    """The bytes that building and compiling took, which `peak` leaves out."""
    peak: int
    seconds: float


class Residual(nn.Layer):
    """Blocks `x + F(x)`, with the F of a reversible unit."""

    def __init__(self, depth: int) -> None:
        super().__init__("residual")
        self.branches = [nn.ReversibleUnit(f"block_{i}", WIDTH, WIDTH).f for i in range(depth)]
        self.stem, self.head = nn.Conv2d("stem", 3, WIDTH // 2, 3), nn.Dense("head", WIDTH // 2, 10)

    def __call__(self, x: gr.Tensor, *, training: bool) -> gr.Tensor:
        x = self.stem(x)
        for branch in self.branches:
            x = x + branch(x, training=training)
        return self.head(x.mean((1, 2)))


def equal_units(depth: int) -> models.RevNet:
    return models.RevNet(units=[depth], widths=[WIDTH])


def random_batch(size: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    images = rng.standard_normal((size, 32, 32, 3), np.float32)
    return {"images": images, "labels": rng.integers(10, size=size)}


@dataclass(frozen=True)
class Case:
    model: Callable[[], Any]
    batch: int
    memory: str

    def graph(self) -> gr.Graph:
        images = gr.input("images", (self.batch, 32, 32, 3))
        labels = gr.input("labels", (self.batch,), "int64")
        loss = nn.cross_entropy(labels, self.model()(images, training=True))
        return gr.training_step(gr.Graph({"loss": loss}), optim.SGD(0.01, 0.9), memory=self.memory)

    def in_session(self, threads: int) -> Step:
        session = gr.compile(self.graph(), device="cpu", threads=threads)
        return partial(session.run, random_batch(self.batch))

    def save(self, path: Path) -> int:
        """Returns the estimate of the peak."""
        optimized = gr.optimize(self.graph(), device="cpu")
        gr.save(optimized, path, device="cpu")
        return peak_memory(optimized)


def from_file(path: Path, batch: int, threads: int) -> Step:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
    feeds = random_batch(batch) | safetensors.numpy.load_file(path.with_suffix(".safetensors"))
    return partial(session.run, None, feeds)


def in_torch(segments: int, batch: int, threads: int) -> Step:
    from benchmarks.frameworks import revnet_in_torch

    return revnet_in_torch.prepare(random_batch(batch), segments, threads)


def measure(prepare: Callable[[int], Step], args: Namespace) -> Result:
    def resident(field: str) -> int:
        return harness.process_memory(field) or 0

    start = resident("VmRSS")
    step = prepare(args.threads)
    level, times = resident("VmRSS"), []
    for _ in range(args.steps):
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    return Result(level - start, resident("VmHWM") - level, statistics.median(times[1:] or times))


def columns(result: Result) -> list[object]:
    return [result.peak // MIB, result.setup // MIB, f"{result.seconds:.2f}"]


def gradir_row(label: str, case: Case, args: Namespace) -> list[object]:
    row = [label, case.memory, *columns(harness.in_fresh_process(measure, case.in_session, args))]
    if args.no_files:
        return [*row, "", ""]
    with TemporaryDirectory() as folder:
        path = Path(folder) / "step.onnx"
        estimate = case.save(path)
        saved = harness.in_fresh_process(measure, partial(from_file, path, case.batch), args)
    return [*row, estimate // MIB, saved.peak // MIB]


def depth_rows(args: Namespace) -> list[list[object]]:
    return [
        gradir_row(f"{depth} equal units", Case(partial(equal_units, depth), 64, memory), args)
        for depth in args.depths
        for memory in ("store", "reversible")
    ]


def revnet_rows(args: Namespace) -> list[list[object]]:
    rows = [
        gradir_row("RevNet-110", Case(models.RevNet110, 100, memory), args)
        for memory in ("store", "reversible")
    ]
    for label, segments in [("plain", 0), ("5 checkpoints", 5), ("27 checkpoints", 27)]:
        result = harness.in_fresh_process(measure, partial(in_torch, segments, 100), args)
        rows.append(["RevNet-110 in PyTorch", label, *columns(result), "", ""])
    return rows


def residual_rows(args: Namespace) -> list[list[object]]:
    return [
        gradir_row("64 residual blocks", Case(partial(Residual, 64), 64, memory), args)
        for memory in ("store", "checkpoint", *args.budgets)
    ]


def compare_gradients(threads: int, batch: int = 16) -> None:
    """Rounding flips ReLUs at 0 in any run. Moving each pixel by one float shows by how much."""

    def gradients(session: gr.runtime.Session, feeds: dict[str, Any]) -> Any:
        session.load_state(session.graph.state)
        session.run(feeds)  # the first velocity is the gradient
        return np.concatenate([x.ravel() for k, x in session.state.items() if "velocity" in k])

    feeds, rows = random_batch(batch), []
    nudged = feeds | {"images": np.nextafter(feeds["images"], np.float32(np.inf))}
    for memory in ("store", "checkpoint", "reversible"):
        step = Case(models.RevNet110, batch, memory).graph()
        session = gr.compile(step, device="cpu", threads=threads)
        if memory == "store":
            expected = gradients(session, feeds)
        found = gradients(session, nudged if memory == "store" else feeds)
        error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
        rows.append(["store, nudged images" if memory == "store" else memory, f"{error:.1e}"])
    harness.print_markdown(["RevNet-110", "Relative error of the gradient"], rows)


SUITES = {"depth": depth_rows, "revnet": revnet_rows, "residual": residual_rows}


def main() -> None:
    parser, suites = ArgumentParser(description=__doc__), [*SUITES, "gradients"]
    parser.add_argument("--suites", nargs="+", choices=suites, default=suites)
    parser.add_argument("--depths", nargs="+", type=int, default=[4, 32])
    parser.add_argument("--budgets", nargs="*", default=["512MiB", "1GiB"])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--threads", type=int, default=len(harness.usable_cores()))
    parser.add_argument("--no-files", action="store_true", help="measure sessions only")
    args = parser.parse_args()
    print(harness.describe_machine("cpu", args.threads), end="\n\n")
    header = ["Model", "Mode", "Peak MiB", "Setup MiB", "Step s", "Estimate MiB", "Saved file MiB"]
    for suite in args.suites:
        if suite in SUITES:
            harness.print_markdown(header, SUITES[suite](args))
        else:
            compare_gradients(args.threads)


if __name__ == "__main__":
    main()
