"""What adaptive loss scaling adds to a float16 training step."""

from __future__ import annotations

from argparse import ArgumentParser
from functools import partial

import numpy as np

import gradir as gr
from benchmarks import harness
from gradir import models, nn, optim
from gradir.passes import AdaptiveScale

INTERVAL = 100
SCALES = {"unscaled": "none", "refreshing": "adaptive", "plain": AdaptiveScale(interval=10**9)}


def segnet(batch, size, **options):
    rng = np.random.default_rng(0)
    feeds = {"x": rng.random((batch, size, size, 3), np.float32)}
    logits = models.SegNetBasic(**options)(gr.input("x", feeds["x"].shape), training=True)
    return nn.cross_entropy(rng.integers(11, size=(batch, size, size)), logits), feeds


def ssd(batch, size, **options):
    rng = np.random.default_rng(0)
    feeds = {"x": rng.random((batch, size, size, 3), np.float32)}
    model, corners = models.SSD300(size=size, **options), rng.uniform(0, 0.5, (batch, 3, 2))
    boxes = gr.constant(np.concatenate([corners, corners + 0.4], 2))
    labels = gr.constant(rng.integers(20, size=(batch, 3)))
    return model.loss(*model(gr.input("x", feeds["x"].shape)), boxes, labels), feeds


MODELS = {
    "segnet": partial(segnet, 2, 48),
    "ssd": partial(ssd, 2, 96, width=32),
    "small-segnet": partial(segnet, 16, 32, width=16, kernel_size=3),
    "small-ssd": partial(ssd, 16, 32, width=8),
}


def measure(name, flags):
    loss, feeds = MODELS[name]()
    timers = {}
    for label, loss_scale in SCALES.items():
        step = gr.training_step(
            gr.Graph({"loss": loss}), optim.SGD(1e-5), precision="float16", loss_scale=loss_scale
        )
        session = gr.compile(step, device=flags.device, threads=flags.threads)
        for _ in range(3):  # the first refreshes, and the second compiles the plain step
            session.run(feeds)
        timers[label] = partial(
            harness.seconds_per_call, partial(session.run, feeds), flags.seconds
        )
    timings = harness.alternate(timers, flags.rounds)
    unscaled, refreshing, plain = (np.array(timing.samples) for timing in timings.values())
    spaced = (refreshing + plain * (INTERVAL - 1)) / INTERVAL
    added = [f"{np.median(times / unscaled) - 1:+.1%}" for times in (refreshing, spaced)]
    return [name, timings["unscaled"], *added]


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    harness.add_timing_flags(parser)
    flags = parser.parse_args()
    print(harness.describe_machine(flags.device, flags.threads))
    header = ["Model", "Unscaled float16", "Interval 1", f"Interval {INTERVAL}"]
    harness.print_markdown(header, [measure(name, flags) for name in flags.models])


if __name__ == "__main__":
    main()
