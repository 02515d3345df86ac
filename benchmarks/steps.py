"""Times whole training steps beside PyTorch and JAX, on the same weights and data."""

from __future__ import annotations

import itertools
import os
import re
import sys
from argparse import ArgumentParser, Namespace
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from tempfile import TemporaryDirectory

import numpy as np

import gradir as gr
from benchmarks import harness, heats, inference
from benchmarks.contenders import Job
from benchmarks.frameworks import in_gradir
from benchmarks.heats import OURS, PEERS, PORTABLE, Entry, Result
from benchmarks.workloads import CPU_WORKLOADS, GPU_WORKLOADS, WORKLOADS, Workload
from gradir.ir import Target
from gradir.ops.convolution import Convolution
from gradir.ops.products import MatMul
from gradir.passes.flops import count_flops
from gradir.runtime.devices import require_device

INFERENCE = "inference"
CPU_DEFAULTS = {
    "workloads": [*CPU_WORKLOADS, INFERENCE],
    "peers": list(PEERS),
    "precision": ["float32"],
    "jobs": 1,
}
GPU_DEFAULTS = {
    "workloads": list(GPU_WORKLOADS),
    "peers": ["torch-channels-last", "torch-compile"],
    "precision": ["float32", "float16"],
    "jobs": len(harness.usable_cores()),
    "timeout": 300,
}
_USABLE_GPU_SHARE = 0.85  # the rest is for workspaces, while cuDNN tries its algorithms
_OUT_OF_MEMORY = re.compile(r"out.of.memory|failed to allocate|alloc(ation)?_failed", re.IGNORECASE)


def parse_arguments(argv: Sequence[str] | None = None) -> Namespace:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=[*WORKLOADS, INFERENCE])
    add("--peers", nargs="*", choices=PEERS)
    add("--precision", nargs="+", choices=["float32", "float16", "bfloat16"])
    add("--feeds", choices=["device", "host"], default="device", help="where all batches lie")
    add("--no-portable", action="store_true", help="leave out the portable kernels")
    add("--warm", action="store_true", help="let gradir and torch.compile use their disk caches")
    add("--jobs", type=int, help="how many contenders may start side by side")
    add("--timeout", type=float, help="seconds after which a contender is given up")
    harness.add_timing_flags(parser)
    device = str(require_device(parser.parse_args(argv).device))
    parser.set_defaults(**CPU_DEFAULTS if device == "cpu" else GPU_DEFAULTS)
    return Namespace(**vars(parser.parse_args(argv)) | {"device": device})


def make_job(workload: Workload, device: str, threads: int, feeds: str = "device") -> Job:
    graph = in_gradir.loss_graph(workload)
    state = graph.state
    parameters = {name: state[name] for name in graph.parameters}
    averages = {name: state[name] for name in graph.updates}
    return Job(workload, device, threads, parameters, averages, workload.batches(), feeds=feeds)


def list_entries(args: Namespace) -> Iterator[Entry]:
    workloads = [name for name in args.workloads if name != INFERENCE]
    for name, precision in itertools.product(workloads, args.precision):
        contenders = dict.fromkeys([OURS, *([] if args.no_portable else [PORTABLE]), *args.peers])
        has_images = any(len(data.shape) == 4 for data in WORKLOADS[name].data.values())
        if "torch" in contenders and not has_images:  # then it is the same program
            contenders.pop("torch-channels-last", None)
        if precision != "float32":  # JAX has no autocast
            contenders.pop("jax", None)
        yield from (Entry(name, precision, contender) for contender in contenders)


def run_heats(entries: Sequence[Entry], args: Namespace) -> Iterator[dict[Entry, Result | str]]:
    """Each heat's results. An entry that found no memory beside others runs again, alone."""
    if (target := Target.parse(args.device)).kind == "cuda":
        _, gpu_gib = harness.describe_gpu(target.index)
        waiting = deque(heats.by_contender(entries, _USABLE_GPU_SHARE * gpu_gib))
    else:
        waiting = deque(heats.by_race(entries))
    job = cache(lambda name: make_job(WORKLOADS[name], args.device, args.threads, args.feeds))
    while waiting:
        heat = waiting.popleft()
        results = heats.run(heat, {entry.workload: job(entry.workload) for entry in heat}, args)
        for entry, result in results.items():
            if len(heat) > 1 and isinstance(result, str) and _OUT_OF_MEMORY.search(result):
                waiting.append([entry])
        yield results


def find_faults(results: Mapping[Entry, Result | str], device: str) -> dict[Entry, str]:
    """The entries that failed, or whose losses differ from the first of their race, and how."""
    faults, references = {}, {}
    for entry, result in results.items():
        if isinstance(result, str):
            faults[entry] = f"{entry} failed: {result}"
            continue
        losses = result.start.losses
        first, expected = references.setdefault(entry.race, (entry.contender, losses))
        tolerance = 1e-3 if (device, entry.precision) == ("cpu", "float32") else 2e-2
        if not np.allclose(losses, expected, rtol=tolerance, atol=0):
            faults[entry] = f"{entry} trains differently: {losses}, and {first} {expected}"
    return faults


@cache
def convolution_work(name: str) -> int:
    """The operations of a step's direct convolutions and products, or 0 without convolutions."""
    nodes = in_gradir.training_step(WORKLOADS[name]).nodes
    if not any(isinstance(node.op, Convolution) for node in nodes):
        return 0
    return int(count_flops(node for node in nodes if isinstance(node.op, Convolution | MatMul)))


def print_heat(results: Mapping[Entry, Result | str], matmul_rate: float | None) -> None:
    def figures(entry: Entry, result: Result | str) -> list[object]:
        if isinstance(result, str):
            return ["failed", "", "", ""]
        work = convolution_work(entry.workload) if matmul_rate else 0
        peak = result.start.peak_bytes
        return [
            result.timing,
            f"{work / result.timing.median / matmul_rate:.0%}" if work else "",
            f"{result.start.seconds:.2f} s",
            "" if peak is None else f"{peak / 2**20:.0f} MiB",
        ]

    harness.print_markdown(
        ["Workload", "Type", "Contender", "Step", "Of matmul rate", "First step", "Host memory"],
        ([*entry.race, entry.contender, *figures(entry, each)] for entry, each in results.items()),
    )


def print_summary(entries: Sequence[Entry], results: Mapping[Entry, Result | str]) -> None:
    """A row for each race. The speed-up is the fastest peer's time over ours."""
    rows = []
    peers = [name for name in PEERS if any(entry.contender == name for entry in entries)]
    for race in heats.by_race(entries):
        timings = {e.contender: results[e].timing for e in race if isinstance(results[e], Result)}
        cells = {entry.contender: timings.get(entry.contender, "failed") for entry in race}
        best = min((timings[name].median for name in peers if name in timings), default=None)
        speed_up = f"{best / timings[OURS].median:.2f}x" if best and OURS in timings else ""
        steps = [cells.get(name, "") for name in (OURS, PORTABLE, *peers)]
        rows.append([WORKLOADS[race[0].workload].title, race[0].precision, *steps, speed_up])
    harness.print_markdown(["Workload", "Type", OURS, PORTABLE, *peers, "Speed-up"], rows)


def time_steps(entries: Sequence[Entry], args: Namespace) -> dict[Entry, str]:
    """Print each heat as it ends, and then the summary. Returns the faults."""
    rate = None
    if args.device == "cpu":
        rate = harness.matmul_rate(args.device, args.threads)
        print(f"Matrix products run at {rate / 1e9:.0f} GFLOP/s.\n", flush=True)
    results: dict[Entry, Result | str] = {}
    for heat in run_heats(entries, args):
        results |= heat
        print_heat(heat, rate)
        for entry, fault in find_faults(results, args.device).items():
            if entry in heat:
                print(fault, end="\n\n", flush=True)
    print_summary(entries, results)
    return find_faults(results, args.device)


def main() -> None:
    args = parse_arguments()
    print(harness.describe_machine(args.device, args.threads), end="\n\n", flush=True)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the contenders share the GPU
    if args.jobs > 1:  # or each would start a compiler for every core
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    entries = list(list_entries(args))
    with TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        if not args.warm:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty
        faults = time_steps(entries, args) if entries else {}
    if INFERENCE in args.workloads:
        inference.report(args)
    if faults:
        sys.exit("\n".join(faults.values()))


if __name__ == "__main__":
    try:
        main()
    except gr.GradirError as error:
        sys.exit(str(error))
