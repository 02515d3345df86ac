"""What fifty sequence lengths in one session cost, against fixed lengths. Linux only.

python -m benchmarks.lengths
"""

from __future__ import annotations

import time
from argparse import ArgumentParser
from collections.abc import Sequence
from functools import partial

import numpy as np

import gradir as gr
from benchmarks import harness
from gradir import models, nn, optim

_BATCH, _WORDS, _COUNT = 8, 2000, 50


def training_step() -> gr.Graph:
    """Of a small language model, with dropout and Adam."""
    ids = gr.input("ids", (_BATCH, "length"), "int64")
    encoder = models.TransformerEncoder(layers=2, width=128, vocabulary=_WORDS)
    logits = nn.Dense("head", 128, _WORDS)(encoder(ids, training=True, causal=True))
    loss = nn.cross_entropy(ids[:, 1:], logits[:, :-1])
    return gr.training_step(gr.Graph({"loss": loss}), optim.Adam())


def epoch(session: gr.runtime.Session, lengths: Sequence[int]) -> float:
    """The seconds that a step at each of the lengths takes, in all."""
    batches = [np.random.default_rng(n).integers(_WORDS, size=(_BATCH, n)) for n in lengths]
    start = time.perf_counter()
    for ids in batches:
        session.run({"ids": ids})
    return time.perf_counter() - start


def peak(lengths: Sequence[int], threads: int) -> int:
    session = gr.compile(training_step(), device="cpu", threads=threads)
    for _ in range(2):
        epoch(session, lengths)
    return harness.process_memory("VmHWM") or 0


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--longest", type=int, default=128)
    parser.add_argument("--compared", type=int, default=_COUNT, help="lengths to time when fixed")
    parser.add_argument("--threads", type=int, default=len(harness.usable_cores()))
    args = parser.parse_args()
    spread = np.linspace(max(args.longest // 12, 2), args.longest, _COUNT).round().astype(int)
    lengths = np.random.default_rng(0).permutation(spread).tolist()
    step = training_step()
    varied = gr.compile(step, device="cpu", threads=args.threads)
    first = epoch(varied, lengths)
    totals = {"varied": 0.0, "fixed": 0.0}
    for length in lengths[: args.compared]:
        sessions = {"varied": varied, "fixed": gr.compile(step, device="cpu", threads=args.threads)}
        epoch(sessions["fixed"], [length])
        timers = {name: partial(epoch, session, [length]) for name, session in sessions.items()}
        for name, timing in harness.alternate(timers, 3).items():
            totals[name] += timing.median
    many, one = (
        harness.in_fresh_process(peak, each, args.threads) for each in (lengths, [args.longest] * 5)
    )
    print(harness.describe_machine("cpu", args.threads))
    print(f"the first epoch, with compiling: {first:.1f} s")
    harness.print_markdown(
        ["", "Fifty lengths", "Fixed", "Ratio"],
        [
            [
                "seconds",
                *(f"{t:.2f}" for t in (*totals.values(), totals["varied"] / totals["fixed"])),
            ],
            ["peak MiB", many >> 20, one >> 20, f"{many / one:.2f}"],
        ],
    )


if __name__ == "__main__":
    main()
