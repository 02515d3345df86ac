"""Times the automatic choice of form beside the obvious lowering, for single convolutions.

The data is channels-first, which is the hard case: every other form must transpose it both ways.
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from functools import partial
from typing import NamedTuple

import numpy as np

import gradir as gr
from benchmarks import harness
from gradir import nn
from gradir.ir import Target
from gradir.passes import simplify
from gradir.passes.backends import backend_for
from gradir.passes.plan import Plan
from gradir.runtime.devices import require_device
from gradir.runtime.executable import Executable
from gradir.runtime.loading import Settings


class Layer(NamedTuple):
    batch: int
    size: int
    channels: int
    filters: int
    kernel: int = 3
    stride: int = 1
    rate: int = 1
    groups: int = 1

    def __str__(self) -> str:
        extras = [f"{k} {v}" for k in ("stride", "rate", "groups") if (v := getattr(self, k)) > 1]
        image = f"{self.batch}x{self.channels}x{self.size}x{self.size}"
        return ", ".join([f"{image} to {self.filters}", f"{self.kernel}x{self.kernel}", *extras])


LAYERS = [
    *(Layer(16, size, width, width) for size, width in [(32, 16), (32, 64), (16, 128), (4, 512)]),
    *(Layer(1, size, width, width) for size, width in [(224, 8), (224, 32), (56, 64), (7, 512)]),
    *(Layer(4, size, 48, 40) for size in (5, 17, 33, 61)),
    *(Layer(2, 33, 96, 96, rate=rate) for rate in (2, 3, 6, 12, 24)),
    Layer(8, 32, 8, 8, rate=2),
    Layer(1, 128, 32, 32, rate=8),
    Layer(32, 28, 1, 16),
    Layer(1, 256, 3, 16),
    Layer(8, 64, 32, 1),
    Layer(8, 64, 4, 4),
    Layer(2, 8, 4, 4),
    Layer(2, 112, 3, 64, kernel=7, stride=2),
    Layer(4, 32, 32, 32, kernel=7),
    Layer(8, 28, 16, 32, kernel=5),
    Layer(8, 31, 32, 32, kernel=2),
    Layer(4, 32, 3, 96, kernel=4, stride=4),
    Layer(8, 32, 64, 128, stride=2),
    Layer(1, 57, 32, 64, stride=2),
    Layer(8, 28, 128, 32, kernel=1),
    Layer(8, 28, 64, 128, kernel=1, stride=2),
    Layer(4, 28, 64, 64, groups=64),
    Layer(4, 28, 64, 64, rate=4, groups=64),
    Layer(4, 28, 64, 64, groups=4),
]


def graph_of(layer: Layer, training: bool) -> gr.Graph:
    """The output alone with a constant filter, or both gradients too with one that is fed."""
    x = gr.input("x", (layer.batch, layer.channels, layer.size, layer.size))
    shape = (layer.kernel, layer.kernel, layer.channels // layer.groups, layer.filters)
    w = gr.input("w", shape) if training else gr.parameter("w", np.ones(shape))
    y = nn.conv2d(x, w, layer.stride, "SAME", "NCHW", layer.rate)
    if not training:
        return gr.Graph({"y": y})
    dx, dw = gr.gradients(y, [x, w], gr.input("dy", y.shape))
    return gr.Graph({"y": y, "dx": dx, "dw": dw})


def speed_up(layer: Layer, training: bool, args: Namespace) -> float | None:
    """The obvious lowering's best time over ours, or None if that is the one chosen."""
    obvious = simplify(graph_of(layer, training))
    chosen = gr.optimize(obvious, device=args.device, tune=args.tune)
    if not any(node.origin.region for node in chosen.nodes):
        return None
    rng = np.random.default_rng(0)
    feeds = {k: rng.random([*map(int, x.shape)], np.float32) for k, x in obvious.inputs.items()}
    timers, results = {}, {}
    for name, graph in {"obvious": obvious, "chosen": chosen}.items():
        plan = Plan(graph, backend_for(Target.parse(args.device)))
        executable = Executable(plan, Settings(threads=args.threads))
        results[name] = executable.run(feeds)
        timers[name] = partial(
            harness.seconds_per_call, partial(executable.run, feeds), args.seconds
        )
    for name, expected in results["obvious"].items():
        tolerance = (1e-3 if args.device == "cpu" else 2e-2) * np.abs(expected).max()
        np.testing.assert_allclose(results["chosen"][name], expected, rtol=0, atol=tolerance)
    timings = harness.alternate(timers, args.rounds)
    return timings["obvious"].median / timings["chosen"].median


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    harness.add_timing_flags(parser)
    parser.add_argument("--tune", action="store_true", help="choose by measurement")
    parser.set_defaults(seconds=0.02, rounds=5)
    args = parser.parse_args()
    args.device = str(require_device(args.device))
    print(harness.describe_machine(args.device, args.threads), end="\n\n")
    ratios = {layer: [speed_up(layer, mode, args) for mode in (False, True)] for layer in LAYERS}
    rows = [[k, *(f"{r:.2f}x" if r else "the same" for r in pair)] for k, pair in ratios.items()]
    harness.print_markdown(["Convolution", "Inference", "With both gradients"], rows)
    changed = [ratio for pair in ratios.values() for ratio in pair if ratio]
    if changed:
        print(f"{len(changed)} of {2 * len(LAYERS)} cases take another form:", end=" ")
        print(f"{min(changed):.2f}x at worst, {np.median(changed):.2f}x in the median")


if __name__ == "__main__":
    main()
