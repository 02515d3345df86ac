"""Resident memory over a long run, and over many batch sizes. Linux only.

python -m benchmarks.endurance
"""

from __future__ import annotations

from argparse import ArgumentParser
from collections.abc import Sequence

import numpy as np

import gradir as gr
from benchmarks.harness import print_markdown, process_memory
from gradir import nn, optim

_FEATURES, _CLASSES, _READINGS = 64, 10, 5


def training_step() -> gr.Graph:
    x, labels = gr.input("x", ("batch", _FEATURES)), gr.input("labels", ("batch",), "int64")
    hidden = nn.dropout(nn.relu(nn.Dense("hidden", _FEATURES, 128)(x)), rate=0.1)
    loss = nn.cross_entropy(labels, nn.Dense("head", 128, _CLASSES)(hidden))
    return gr.training_step(gr.Graph({"loss": loss}), optim.Adam())


def readings(batch_sizes: Sequence[int], device: str) -> list[str]:
    """Memory after each fifth of the steps, one for each batch size."""
    session = gr.compile(training_step(), device=device, threads=1)
    rng = np.random.default_rng(0)
    found = []
    for part in np.array_split(batch_sizes, _READINGS):
        for size in part:
            x = rng.standard_normal((size, _FEATURES), np.float32)
            session.run({"x": x, "labels": x[:, :_CLASSES].argmax(1)})
        found.append(f"{(process_memory('VmRSS') or 0) / 2**20:.1f} MiB")
    return found


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--sizes", type=int, default=500, help="how many batch sizes")
    args = parser.parse_args()
    runs = {
        f"{args.steps:,} steps of batch 32": [32] * args.steps,
        f"batch sizes 1 to {args.sizes}, shuffled": (
            np.random.default_rng(0).permutation(args.sizes) + 1
        ).tolist(),
    }
    header = ["Run", *(f"{part / _READINGS:.0%}" for part in range(1, _READINGS + 1))]
    print_markdown(header, [[name, *readings(sizes, args.device)] for name, sizes in runs.items()])


if __name__ == "__main__":
    main()
