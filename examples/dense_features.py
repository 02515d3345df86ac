"""Turn a pretrained ResNet into a backbone of output stride 8, and train it to find digits.

Each scene has up to three handwritten digits, and the model marks the pixels in their boxes.

python examples/pretrained.py resnet-18
python examples/dense_features.py out/resnet-18/model.onnx out/segmenter.onnx
"""

from argparse import ArgumentParser
from pathlib import Path

import numpy as np
from digits import load_digits
from scenes import compose_scenes

import gradir as gr
from gradir import nn, optim

# The results of the last two stages; `gradir inspect --tensors` lists a model's names.
MIDDLE, FEATURES = "relu_12", "relu_16"
SIZE, HEIGHTS = 64, (22, 30)
# Without its batch norms, which the export folded, the backbone bears only small steps.
RATE, HEAD_GAIN = 2e-5, 500


def backbones(path):
    """The classifier up to its last feature map, and the same with four times as dense a map."""
    model = gr.load(path, dynamic_batch=True)
    backbone = gr.Graph({"features": model.tensor(FEATURES)})
    return backbone, gr.finetune.dilate(backbone, output_stride=8)


def segmenter(backbone):
    """Scores for paper and digit at each pixel, from a linear map of two stages' features."""
    # Dilation has given both one size. The last alone sees the whole scene, and places it badly.
    stages = [backbone.tensor(MIDDLE), backbone.tensor(FEATURES) / 10]
    features = gr.concatenate(stages, 1).transpose(0, 2, 3, 1)
    head = gr.parameter("head", np.zeros((features.shape[-1], 2)))
    scores = features @ (head * HEAD_GAIN)
    return gr.Graph({"scores": nn.resize(scores, (SIZE, SIZE))})


def training_step(model):
    scores = model.outputs["scores"]
    masks = gr.input("masks", scores.shape[:-1], "int64")
    loss = nn.cross_entropy(masks, scores)
    return gr.training_step(gr.Graph({"loss": loss}), optim.Adam(RATE))


def as_photos(scenes):
    return np.repeat(scenes.images.transpose(0, 3, 1, 2), 3, axis=1) * 2 - 0.5


def box_masks(scenes):
    """1 at each pixel that lies in a digit's box."""
    top, left, bottom, right = np.moveaxis(scenes.boxes[..., None, None] * SIZE, 2, 0)
    rows, columns = np.indices((SIZE, SIZE)) + 0.5
    inside = (top < rows) & (rows < bottom) & (left < columns) & (columns < right)
    return inside.any(1).astype(np.int64)


def main(arguments=None):
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--scenes", type=int, default=160)
    args = parser.parse_args(arguments)
    digits, held_out_digits = load_digits()
    scenes = compose_scenes(digits, args.scenes, SIZE, heights=HEIGHTS)
    held_out = compose_scenes(held_out_digits, 32, SIZE, heights=HEIGHTS, seed=1)

    backbone, dense = backbones(args.model)
    (image,) = backbone.inputs
    feeds = {image: as_photos(held_out)}
    coarse, fine = (gr.compile(graph).run(feeds)["features"] for graph in (backbone, dense))
    error = np.abs(fine[..., ::4, ::4] - coarse).max() / np.abs(coarse).max()
    print(f"{coarse.shape} became {fine.shape}; every fourth pixel differs by {error:.0e}")

    model = segmenter(dense)
    session = gr.compile(training_step(model), atrous="space-to-batch")
    gr.runtime.train(session, {image: as_photos(scenes), "masks": box_masks(scenes)}, batch_size=4)
    model = model.with_state(session.state)
    found, boxes = gr.compile(model).run(feeds)["scores"].argmax(-1), box_masks(held_out)
    score = (found & boxes).sum() / (found | boxes).sum()
    gr.finetune.write_back(args.model, model, args.output)
    print(
        f"held-out IoU {score:.1%}, where marking all gives {boxes.mean():.1%}; wrote {args.output}"
    )
    return error, score


if __name__ == "__main__":
    main()
