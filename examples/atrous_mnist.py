"""Trains an atrous network to label each pixel of a handwritten digit: paper, or which digit.

A pixel on one stroke cannot tell a 3 from an 8, so the network must see the whole digit. Dilation
gives it that view without pooling.
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import numpy as np
from digits import Digits, load_digits
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch

import gradir as gr
from gradir import nn, optim

RATES, WIDTH = (1, 2, 2, 4, 4, 4), 32
BACKGROUND = 10
BATCH_SIZE = 32


class Segmenter:
    def __init__(self) -> None:
        self.layers = [
            (
                nn.Conv2d(f"conv_{i}", WIDTH if i else 1, WIDTH, 3, rate=rate, use_bias=False),
                nn.BatchNorm(f"norm_{i}", WIDTH, momentum=0.9),
            )
            for i, rate in enumerate(RATES)
        ]
        self.head = nn.Dense("head", WIDTH, BACKGROUND + 1)
        self.detail = nn.Dense("detail", WIDTH, BACKGROUND + 1, use_bias=False)

    def __call__(self, x: gr.Tensor, *, training: bool) -> gr.Tensor:
        features = []
        for convolve, normalize in self.layers:
            x = nn.relu(normalize(convolve(x), training=training))
            features.append(x)
        # The last layer knows the digit, and the first one where its ink ends.
        return self.head(features[-1]) + self.detail(features[0])


def build(steps: int) -> tuple[gr.Graph, gr.Graph]:
    """The training step, and the graph that predicts with the same parameters."""
    network = Segmenter()
    images = gr.input("images", ("batch", 28, 28, 1))
    labels = gr.input("labels", ("batch", 28, 28), "int64")
    losses = nn.sparse_softmax_cross_entropy_with_logits(labels, network(images, training=True))
    optimizer = optim.Adam(optim.cosine_decay(1e-2, steps))
    step = gr.training_step(gr.Graph({"loss": gr.mean(losses)}), optimizer)
    return step, gr.Graph({"classes": gr.argmax(network(images, training=False), -1)})


def pixel_labels(digits: Digits) -> np.ndarray:
    return np.where(digits.images[..., 0] > 0.5, digits.labels[:, None, None], BACKGROUND)


def draw(
    images: np.ndarray, predicted: np.ndarray, path: Path, rows: int = 4, columns: int = 12
) -> None:
    """Each image beside its predicted classes."""
    colours = np.array([*colormaps["tab10"].colors, (1, 1, 1)])
    pairs = np.concatenate([np.repeat(1 - images, 3, -1), colours[predicted]], 1)[: rows * columns]
    pairs = np.pad(pairs, [(0, rows * columns - len(pairs)), *[(0, 0)] * 3], constant_values=1)
    sheet = np.vstack([np.hstack(row) for row in np.split(pairs, rows)])
    figure = Figure(figsize=(columns * 0.8, rows * 1.6 + 0.8), layout="constrained")
    axes = figure.subplots()
    axes.imshow(sheet, interpolation="nearest")
    axes.set_title("Held-out MNIST digits, and below each the predicted class of every pixel")
    axes.set_axis_off()
    key = [Patch(color=colours[digit], label=str(digit)) for digit in range(10)]
    figure.legend(handles=key, loc="outside lower center", ncols=10, frameon=False)
    figure.savefig(path)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--images", type=int, default=4000, help="how many to train on")
    parser.add_argument("--held-out", type=int, default=1000, help="how many to test on")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the results")
    parser.add_argument("--export-for", default="auto", help="the files' device: cpu or cuda")
    parser.add_argument(
        "--kernels",
        choices=["auto", "generated", "portable"],
        default="auto",
        help="portable runs onnxruntime's own kernels, and needs no C compiler",
    )
    args = parser.parse_args(arguments)
    args.out.mkdir(parents=True, exist_ok=True)

    training, held_out = load_digits(args.held_out)
    data = {
        "images": training.images[: args.images],
        "labels": pixel_labels(training)[: args.images],
    }
    batch = {name: array[:BATCH_SIZE] for name, array in data.items()}
    step, model = build(args.epochs * -(-len(data["images"]) // BATCH_SIZE))

    report = gr.Report()
    options = {
        "atrous": "space-to-batch",
        "device": args.export_for,
        "sizes": {"batch": BATCH_SIZE},
    }
    gr.save(
        gr.optimize(step, report=report, **options), args.out / "step.onnx", device=args.export_for
    )
    print(report)

    session, start = gr.compile(step, kernels=args.kernels), time.perf_counter()
    gr.runtime.train(session, data, epochs=args.epochs, batch_size=BATCH_SIZE)
    seconds, plan = time.perf_counter() - start, session.plan({"batch": len(batch["images"])})
    print(f"Trained on {session.device} in {seconds:.1f} s, compiling included.")
    print(f"A step ran through {plan.kernels} kernels, in {plan.launches} launches.")

    model = model.with_state(session.state)
    predictor = gr.compile(model, kernels=args.kernels)
    batches = np.split(held_out.images, range(50, args.held_out, 50))
    predicted = np.concatenate([predictor.run({"images": x})["classes"] for x in batches])
    truth = pixel_labels(held_out)
    right, is_ink = predicted == truth, truth != BACKGROUND
    print(f"Of the pixels of {len(truth):,} held-out images, these are right:")
    print(f"  ink {right[is_ink].mean():.2%}, background {right[~is_ink].mean():.2%}")

    portable = gr.optimize(model, atrous="space-to-batch", device=args.export_for)
    gr.save(portable, args.out / "model.onnx", device=args.export_for)
    draw(held_out.images, predicted, args.out / "predictions.png")
    trained_step = step.with_state(session.state)
    gr.view(
        trained_step,
        args.out / "graph.html",
        inputs=batch,
        atrous="space-to-batch",
        kernels=args.kernels,
    )
    print(f"Wrote step.onnx, step.safetensors, model.onnx and predictions.png into {args.out}.")
    print(f"Open {args.out / 'graph.html'} in a browser to explore the training step.")


if __name__ == "__main__":
    main()
