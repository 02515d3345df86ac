"""Grad-CAM (Selvaraju and others, 2017) from an ONNX file: where does it see each of two digits?

    python examples/classifier.py
    python examples/grad_cam.py out/classifier.onnx out/grad_cam.png

For a model of your own, `gradir inspect --tensors` lists the names to use for the two below.
"""

import argparse
from pathlib import Path

import numpy as np
from digits import load_digits
from matplotlib.figure import Figure
from numpy.typing import NDArray

import gradir as gr
from gradir import nn

FEATURES, SCORES = "features", "logits"
PAIRS = 4


def with_heat_map(model: gr.Graph) -> gr.Graph:
    """One graph from an image and a class to the map. It could be saved with `gr.save`."""
    features, scores = model.tensor(FEATURES), model.tensor(SCORES)
    chosen = gr.input("class", scores.shape[:1], "int64")
    score = gr.take_along_axis(scores, chosen[:, None], axis=1)
    importance = gr.gradients(score, features).mean((1, 2), keepdims=True)
    return gr.Graph({"heat": nn.relu((importance * features).sum(-1))})


def draw(images: NDArray, classes: NDArray, heat: NDArray, path: Path) -> None:
    figure = Figure(figsize=(2.6 * PAIRS, 3.4), layout="constrained")
    for axes, image, digit, cells in zip(
        figure.subplots(2, PAIRS).flat, images, classes, heat, strict=True
    ):
        area = (0, image.shape[1], image.shape[0], 0)
        axes.imshow(image[..., 0], cmap="gray", extent=area)
        axes.imshow(cells, cmap="inferno", alpha=0.6, extent=area, interpolation="bilinear")
        axes.set_title(f"where is the {digit}?")
        axes.set_axis_off()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()

    _, digits = load_digits()
    _, one_of_each = np.unique(digits.labels, return_index=True)
    left, right = one_of_each[:PAIRS], one_of_each[-PAIRS:]
    pairs = np.concatenate([digits.images[left], digits.images[right]], axis=2)
    images, classes = np.concatenate([pairs, pairs]), digits.labels[[*left, *right]]

    session = gr.compile(with_heat_map(gr.load(args.model)))
    heat = session.run({"image": images, "class": classes})["heat"]
    draw(images, classes, heat, args.picture)

    on_left, on_right = np.split(heat, 2, axis=2)
    share = (on_left[:PAIRS].sum() + on_right[PAIRS:].sum()) / heat.sum()
    print(f"wrote {args.picture}; {share:.0%} of the heat is on the side of the digit asked for")


if __name__ == "__main__":
    main()
