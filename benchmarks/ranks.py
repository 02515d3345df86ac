"""Times a training step on one-thread MPI ranks beside one process, on the same global batch.

mpiexec -n 2 python -m benchmarks.ranks
"""

from __future__ import annotations

import time
from argparse import ArgumentParser
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from mpi4py import MPI

import gradir as gr
from benchmarks import harness
from benchmarks.frameworks import in_gradir
from benchmarks.workloads import WORKLOADS, Workload
from gradir.runtime import ShardedSession

WORLD = MPI.COMM_WORLD


def timer(call: Callable[[], object], calls: int, *, alone: bool = False) -> harness.Timer:
    def measure() -> float:
        WORLD.Barrier()
        start = time.perf_counter()
        for _ in range(0 if alone and WORLD.rank else calls):
            call()
        elapsed = time.perf_counter() - start
        finished = WORLD.Ibarrier()
        while not finished.Test():  # a blocking barrier would spin on the core that is being timed
            time.sleep(0.005)
        return elapsed / calls

    return measure


def compare(workload: Workload, rounds: int, seconds: float) -> list[object]:
    any_batch = {k: replace(d, shape=("batch", *d.shape[1:])) for k, d in workload.data.items()}
    step = in_gradir.training_step(replace(workload, data=any_batch))
    batch = workload.batches(1)[0]
    vector = np.zeros(sum(step.state[name].size for name in step.parameters), np.float32)
    sharded = ShardedSession(step, WORLD, device="cpu", threads=1)
    one, threaded = (gr.compile(step, device="cpu", threads=n) for n in (1, WORLD.size))
    contenders = {
        "one": (lambda: one.run(batch), True),
        "threads": (lambda: threaded.run(batch), True),
        "ranks": (lambda: sharded.run(batch), False),
        "all-reduce": (lambda: WORLD.Allreduce(MPI.IN_PLACE, vector), False),
    }
    for call, alone in contenders.values():
        timer(call, 2, alone=alone)()
    calls = WORLD.bcast(max(1, round(seconds / timer(contenders["ranks"][0], 1)())))
    timers = {name: timer(call, calls, alone=alone) for name, (call, alone) in contenders.items()}
    times = harness.alternate(timers, rounds)
    speed_up = times["one"].median / times["ranks"].median
    return [workload.title, f"{vector.nbytes / 1e6:.2g} MB", *times.values(), f"{speed_up:.2f}"]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=["resnet-20", "mlp-large"]
    )
    parser.add_argument("--rounds", type=int, default=7, help="turns that each contender takes")
    parser.add_argument("--seconds", type=float, default=0.2, help="the least length of a turn")
    args = parser.parse_args()
    rows = [compare(WORKLOADS[name], args.rounds, args.seconds) for name in args.workloads]
    if WORLD.rank == 0:
        print(harness.describe_machine("cpu", 1))
        n = WORLD.size
        header = ["Step", "Gradients", "1 thread", f"{n} threads", f"{n} ranks", "All-reduce"]
        harness.print_markdown([*header, "Speed-up of ranks"], rows)


if __name__ == "__main__":
    main()
