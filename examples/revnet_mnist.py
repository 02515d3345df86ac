"""Trains RevNet-38 on handwritten digits without storing its activations.

The backward pass recovers each unit's input from its output, so a deeper network needs no more
memory. A chart shows that beside the other memory modes.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

from digits import load_digits
from matplotlib.figure import Figure

import gradir as gr
from gradir import models, nn, optim
from gradir.passes import peak_memory, reduce_memory

BATCH_SIZE = 50
MODES = ("store", "checkpoint", "reversible")


def classifier(network: models.RevNet, *, training: bool) -> gr.Graph:
    images = gr.input("images", ("batch", 28, 28, 1))
    labels = gr.input("labels", ("batch",), "int64")
    logits = network(images, training=training)
    accuracy = gr.mean(gr.equal(gr.argmax(logits, -1), labels))
    return gr.Graph({"loss": nn.cross_entropy(labels, logits), "accuracy": accuracy})


def estimate_peaks(units: int) -> list[float]:
    """For each mode, the MiB of a step of a RevNet with this many units in each stage."""
    network = models.RevNet(units=[units] * 3, widths=[32, 64, 112], in_channels=1)
    step = gr.training_step(classifier(network, training=True), optim.SGD(0.1))
    step = gr.optimize(step, sizes={"batch": BATCH_SIZE})
    return [peak_memory(reduce_memory(step, mode)) / 2**20 for mode in MODES]


def plot_memory(units: Sequence[int], path: Path) -> None:
    layers = [12 * count + 2 for count in units]
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for mode, peaks in zip(MODES, zip(*map(estimate_peaks, units), strict=True), strict=True):
        axes.plot(layers, peaks, marker="o", label=mode)
        print(f"{mode:>10}: " + ", ".join(f"{peak:.0f}" for peak in peaks) + f" MiB at {layers}")
    axes.set(xlabel="layers", ylabel="estimated peak, MiB", xticks=layers, ylim=0)
    axes.set_title(f"Memory of a RevNet's training step at batch {BATCH_SIZE}")
    axes.legend(frameon=False)
    figure.savefig(path)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--images", type=int, default=4000, help="how many to train on")
    parser.add_argument("--held-out", type=int, default=1000, help="how many to test on")
    parser.add_argument(
        "--units", type=int, nargs="+", default=[1, 3, 6, 9], help="per stage, for the chart"
    )
    parser.add_argument("--threads", type=int)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the chart")
    args = parser.parse_args(arguments)
    args.out.mkdir(parents=True, exist_ok=True)

    training, held_out = load_digits(args.held_out)
    data = {"images": training.images[: args.images], "labels": training.labels[: args.images]}
    steps = args.epochs * -(-len(data["images"]) // BATCH_SIZE)
    # The published momentum of 0.99 would leave the moving averages behind in so short a run.
    network = models.RevNet38(in_channels=1, momentum=0.9)
    optimizer = optim.Adam(optim.cosine_decay(3e-3, steps))
    step = gr.training_step(classifier(network, training=True), optimizer, memory="reversible")

    session, start = gr.compile(step, threads=args.threads), time.perf_counter()
    gr.runtime.train(session, data, epochs=args.epochs, batch_size=BATCH_SIZE)
    print(f"Trained on {session.device} in {time.perf_counter() - start:.0f} s.")

    model = classifier(network, training=False).with_state(session.state)
    predictor = gr.compile(model, threads=args.threads)
    scores = gr.runtime.evaluate(predictor, vars(held_out), batch_size=BATCH_SIZE)
    print(f"Accuracy on {args.held_out:,} held-out images: {scores['accuracy']:.1%}")

    plot_memory(args.units, args.out / "revnet_memory.png")
    print(f"Wrote {args.out / 'revnet_memory.png'}")


if __name__ == "__main__":
    main()
