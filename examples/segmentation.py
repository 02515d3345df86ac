"""Train a small SegNet in float16 to label each pixel of a scene with its digit."""

import numpy as np
from digits import load_digits
from float16_training import fit, parse, predict
from matplotlib import colormaps
from matplotlib.figure import Figure
from scenes import BACKGROUND, CLASSES, UNSURE, compose_scenes, mean_iou

import gradir as gr
from gradir import models, nn

SIZE, HEIGHTS = 32, (11, 15)


def build(seed):
    """The graph to train, and the predicted classes."""
    model = models.SegNetBasic(
        in_channels=1, classes=CLASSES + 1, width=16, kernel_size=3, seed=seed
    )
    images = gr.input("images", ("batch", SIZE, SIZE, 1))
    masks = gr.input("masks", ("batch", SIZE, SIZE), "int64")
    weights = np.where(np.arange(CLASSES + 1) == BACKGROUND, 0.3, 1)
    logits = model(images, training=True)
    loss = nn.cross_entropy(masks, logits, class_weights=weights, ignore_label=UNSURE)
    return gr.Graph({"loss": loss}), gr.argmax(model(images, training=False), -1)


def draw(scenes, predicted, path):
    colours = np.array([*colormaps["tab10"].colors, (1, 1, 1)])  # UNSURE is drawn as background
    rows = {"scene": scenes.images[..., 0], "truth": scenes.masks, "SegNet": predicted}
    figure = Figure(figsize=(12, 4.8), layout="constrained")
    for panels, (title, pictures) in zip(figure.subplots(3, 8), rows.items(), strict=True):
        panels[0].set_ylabel(title)
        for panel, picture in zip(panels, pictures, strict=False):
            panel.imshow(picture if title == "scene" else colours[picture], cmap="gray_r")
            panel.set(xticks=[], yticks=[])
    figure.savefig(path, dpi=100)


def main(arguments=None):
    options = parse(__doc__, arguments, epochs=4, output="segmentation.png")
    digits, held_out_digits = load_digits()
    scenes = compose_scenes(digits, options.scenes, SIZE, heights=HEIGHTS, seed=options.seed)
    held_out = compose_scenes(held_out_digits, options.held_out, SIZE, heights=HEIGHTS, seed=1000)

    graph, classes = build(options.seed)
    state = fit(graph, {"images": scenes.images, "masks": scenes.masks}, 2e-2, options)
    (predicted,) = predict({"classes": classes}, state, held_out.images, options)
    score = mean_iou(predicted, held_out.masks)
    draw(held_out, predicted, options.output)
    print(f"held-out mean IoU {score:.1%}; the picture is in {options.output}")
    return score, state


if __name__ == "__main__":
    main()
