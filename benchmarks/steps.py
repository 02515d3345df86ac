"""Times whole training steps beside PyTorch and JAX, on the same weights and data."""

from __future__ import annotations

import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from dataclasses import replace
from tempfile import TemporaryDirectory

import numpy as np

import gradir as gr
from benchmarks import harness
from benchmarks.contenders import Job, Start, contender
from benchmarks.frameworks import in_gradir
from benchmarks.harness import Timing
from benchmarks.workloads import WORKLOADS, Workload
from gradir.ops.convolution import Convolution
from gradir.ops.products import MatMul
from gradir.passes.flops import count_flops
from gradir.runtime.devices import require_device

OURS = "gradir"
PEERS = {
    "torch": ("in_torch", {}),
    "torch-channels-last": ("in_torch", {"channels_last": True}),
    "torch-compile": ("in_torch", {"channels_last": True, "compile": True}),
    "jax": ("in_jax", {}),
}


def parse_arguments() -> Namespace:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--warm", action="store_true", help="let torch.compile use its disk cache")
    harness.add_timing_flags(parser)
    args = parser.parse_args()
    args.device = str(require_device(args.device))
    return args


def make_job(workload: Workload, device: str, threads: int) -> Job:
    graph = in_gradir.loss_graph(workload)
    parameters = {name: graph.state[name] for name in graph.parameters}
    averages = {name: graph.state[name] for name in graph.updates}
    return Job(workload, device, threads, parameters, averages, workload.batches())


def race(workload: Workload, args: Namespace) -> tuple[dict[str, Start], dict[str, Timing]]:
    job = make_job(workload, args.device, args.threads)
    entries = {OURS: ("in_gradir", {}), **{name: PEERS[name] for name in args.peers}}
    if "torch" in entries and all(len(data.shape) < 4 for data in workload.data.values()):
        entries.pop("torch-channels-last", None)  # without images it is the same program
    starts, timers = {}, {}
    with ExitStack() as stack:
        for name, (framework, options) in entries.items():
            running = contender(framework, replace(job, options=options), args.seconds)
            starts[name], timers[name] = stack.enter_context(running)
            require_same_losses(name, starts, tolerance=1e-3 if args.device == "cpu" else 2e-2)
        return starts, harness.alternate(timers, args.rounds)


def require_same_losses(name: str, starts: dict[str, Start], tolerance: float) -> None:
    theirs, ours = starts[name].losses, starts[OURS].losses
    if not np.allclose(theirs, ours, rtol=tolerance, atol=0):
        sys.exit(f"{name} trains differently: its losses are {theirs}, and ours {ours}")


def convolution_work(workload: Workload) -> int:
    """The operations of a step's direct convolutions and products, or 0 without convolutions."""
    nodes = in_gradir.training_step(workload).nodes
    if not any(isinstance(node.op, Convolution) for node in nodes):
        return 0
    return int(count_flops(node for node in nodes if isinstance(node.op, Convolution | MatMul)))


def report(workload: Workload, args: Namespace, rate: float) -> list[object]:
    """Print the workload's own table, and return its row of the summary."""
    starts, timings = race(workload, args)
    work = convolution_work(workload)
    rows = [
        [
            name,
            timings[name],
            f"{work / timings[name].median / rate:.0%}" if work else "",
            f"{start.seconds:.2f} s",
            "" if start.peak_bytes is None else f"{start.peak_bytes / 2**20:.0f} MiB",
        ]
        for name, start in starts.items()
    ]
    harness.print_markdown([workload.title, "Step", "Of matmul rate", "First step", "Memory"], rows)
    ours = timings.pop(OURS)
    best = min(timings, key=lambda name: timings[name].median, default=None)
    versus = [best, timings[best], f"{timings[best].median / ours.median:.2f}x"] if best else []
    return [workload.title, ours, *versus]


def main() -> None:
    args = parse_arguments()
    rate = harness.matmul_rate(args.device, args.threads)
    print(harness.describe_machine(args.device, args.threads))
    print(f"Matrix products run at {rate / 1e9:.0f} GFLOP/s.\n", flush=True)
    with TemporaryDirectory() as empty:
        if not args.warm:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty
        summary = [report(WORKLOADS[name], args, rate) for name in args.workloads]
    if args.peers:
        harness.print_markdown(["Workload", OURS, "Fastest peer", "Its step", "Speed-up"], summary)


if __name__ == "__main__":
    try:
        main()
    except gr.GradirError as error:
        sys.exit(str(error))
