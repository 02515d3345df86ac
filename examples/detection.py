"""Train a small SSD in float16 to put a labelled box around each digit of a scene."""

from digits import load_digits
from float16_training import fit, parse, predict
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from scenes import CLASSES, compose_scenes, mean_average_precision

import gradir as gr
from gradir import models

SIZE, HEIGHTS, SLOTS = 32, (14, 19), 3


def build(seed):
    """The graph to train, the model, and its outputs."""
    model = models.SSD300(
        in_channels=1, classes=CLASSES, width=8, size=SIZE, box_sizes=(14, 20, 26, 32), seed=seed
    )
    offsets, scores = model(gr.input("images", ("batch", SIZE, SIZE, 1)))
    boxes = gr.input("boxes", ("batch", SLOTS, 4))
    labels = gr.input("labels", ("batch", SLOTS), "int64")
    graph = gr.Graph({"loss": model.loss(offsets, scores, boxes, labels)})
    return graph, model, {"offsets": offsets, "scores": scores}


def draw(scenes, found, path):
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    for panel, image, seen in zip(figure.subplots(2, 6).flat, scenes.images, found, strict=False):
        panel.imshow(image[..., 0], cmap="gray_r", extent=(0, 1, 1, 0))
        panel.set(xticks=[], yticks=[])
        for box, label, score in zip(seen.boxes, seen.labels, seen.scores, strict=True):
            if score > 0.4:
                (top, left, bottom, right), colour = box, f"C{label}"
                frame = Rectangle((left, top), right - left, bottom - top, fill=False, color=colour)
                panel.add_patch(frame)
                panel.text(left, top, f"{label}: {score:.0%}", color=colour, va="bottom")
    figure.savefig(path, dpi=100)


def main(arguments=None):
    options = parse(__doc__, arguments, epochs=4, output="detection.png")
    digits, held_out_digits = load_digits()
    scenes = compose_scenes(
        digits, options.scenes, SIZE, heights=HEIGHTS, most=SLOTS, seed=options.seed
    )
    held_out = compose_scenes(
        held_out_digits, options.held_out, SIZE, heights=HEIGHTS, most=SLOTS, seed=1000
    )

    graph, model, outputs = build(options.seed)
    data = {"images": scenes.images, "boxes": scenes.boxes, "labels": scenes.labels}
    state = fit(graph, data, 2e-3, options)
    found = model.decode(*predict(outputs, state, held_out.images, options))
    score = mean_average_precision(found, held_out)
    draw(held_out, found, options.output)
    print(f"held-out mAP {score:.1%}; the picture is in {options.output}")
    return score, state


if __name__ == "__main__":
    main()
