"""Turn a pretrained ResNet into a backbone of output stride 8, and train it to segment digits.

python examples/pretrained.py resnet-18
python examples/dense_features.py out/resnet-18/model.onnx out/segmenter.onnx
"""

from argparse import ArgumentParser
from pathlib import Path

import numpy as np
from digits import load_digits
from scenes import BACKGROUND, CLASSES, UNSURE, compose_scenes, mean_iou

import gradir as gr
from gradir import nn, optim

FEATURES = "relu_16"  # the last feature map; `gradir inspect --tensors` lists a model's names
SIZE, HEIGHTS = 64, (22, 30)


def backbones(path):
    """The classifier up to its last feature map, and the same with four times as dense a map."""
    model = gr.load(path, dynamic_batch=True)
    backbone = gr.Graph({"features": model.tensor(FEATURES)})
    return backbone, gr.finetune.dilate(backbone, output_stride=8)


def segmenter(backbone):
    """A score for each class at each pixel, from a 1x1 convolution of the features."""
    features = backbone.outputs["features"].transpose(0, 2, 3, 1)
    scores = nn.Conv2d("head", features.shape[-1], CLASSES + 1, 1)(features)
    return gr.Graph({"scores": nn.resize(scores, (SIZE, SIZE))})


def training_step(model):
    scores = model.outputs["scores"]
    masks = gr.input("masks", scores.shape[:-1], "int64")
    weights = np.where(np.arange(CLASSES + 1) == BACKGROUND, 0.3, 1)
    loss = nn.cross_entropy(masks, scores, class_weights=weights, ignore_label=UNSURE)
    return gr.training_step(gr.Graph({"loss": loss}), optim.Adam(2e-4))


def as_photos(scenes):
    return np.repeat(scenes.images.transpose(0, 3, 1, 2), 3, axis=1) * 2 - 0.5


def main(arguments=None):
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--scenes", type=int, default=800)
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
    gr.runtime.train(session, {image: as_photos(scenes), "masks": scenes.masks}, batch_size=4)
    model = model.with_state(session.state)
    score = mean_iou(gr.compile(model).run(feeds)["scores"].argmax(-1), held_out.masks)
    gr.finetune.write_back(args.model, model, args.output)
    print(f"held-out mean IoU {score:.1%}; wrote {args.output}")
    return error, score


if __name__ == "__main__":
    main()
