"""Makes the files that the command-line examples start from, in the folder given (default: out).

classifier.onnx is a small network that knows upright digits, and ends in a softmax.
sideways.safetensors holds digits that lie on their side, as x_train, y_train, x_test and y_test.
"""

import argparse
from pathlib import Path

import numpy as np
from digits import load_digits
from safetensors.numpy import save_file

import gradir as gr
from gradir import nn, optim
from gradir.runtime import train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("out"))
    parser.add_argument("--epochs", type=int, default=6)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)

    image = gr.input("image", ("batch", "height", "width", 1))
    labels = gr.input("labels", ("batch",), "int64")
    x = nn.relu(nn.Conv2d("conv1", 1, 8, 5, strides=2)(image))
    x = nn.relu(nn.Conv2d("conv2", 8, 16, 3, strides=2)(x))
    features = nn.relu(nn.Conv2d("conv3", 16, 32, 5)(x)).named("features")
    evidence = nn.Dense("head", 32, 10, use_bias=False)(features).max((1, 2))
    logits = (evidence - 5).named("logits")  # on blank paper, no digit is there
    # Asking of each digit whether it is there lets the network see two in one picture.
    loss = gr.mean(nn.sigmoid_cross_entropy_with_logits(nn.one_hot(labels, 10), logits))

    digits, held_out = load_digits()
    session = gr.compile(gr.training_step(gr.Graph({"loss": loss}), optim.Adam(0.01)))
    train(session, {"image": digits.images, "labels": digits.labels}, epochs=args.epochs)
    classifier = gr.Graph({"probabilities": nn.softmax(logits)}).with_state(session.state)
    gr.save(classifier, args.folder / "classifier.onnx")

    sideways = {}
    for name, part in [("train", digits), ("test", held_out)]:
        sideways[f"x_{name}"] = np.rot90(part.images[:1000], axes=(1, 2)).copy()
        sideways[f"y_{name}"] = part.labels[:1000]
    save_file(sideways, args.folder / "sideways.safetensors")


if __name__ == "__main__":
    main()
