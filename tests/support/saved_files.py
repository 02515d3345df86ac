"""The model behind tests/fixtures/format_N/, and the script that wrote those files.

When a format gets a new version, add a folder, and leave the old ones as they are:
python -m tests.support.saved_files tests/fixtures/format_2
"""

import json
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnxruntime
import safetensors.numpy

import gradir as gr
from gradir import nn, optim
from gradir.runtime import train
from tests.support.trainee import disturb

DATA = {
    "images": np.sin(np.arange(600.0) ** 2).reshape(10, 5, 6, 2).astype("float32"),
    "labels": np.arange(10) % 3,
}
RUN = {"epochs": 2, "batch_size": 4, "progress": False}
STEPS = 3


def graphs():
    """The inference graph and the training step. They have each kind of state."""
    images = gr.input("images", ("batch", 5, 6, 2))
    labels = gr.input("labels", ("batch",), "int64")
    conv = nn.Conv2d("conv", 2, 4, 3, rate=2, use_bias=False)
    norm, dropout, head = nn.BatchNorm("norm", 4), nn.Dropout("drop", 0.25), nn.Dense("head", 4, 3)

    def logits(training):
        features = gr.tanh(norm(conv(images), training=training)).mean((1, 2))
        return head(dropout(features, training=training))

    loss = gr.Graph({"loss": nn.cross_entropy(labels, logits(True))})
    return gr.Graph({"logits": logits(False)}), gr.training_step(loss, optim.Adam(0.05))


def write(folder):
    """The expected values are plain onnxruntime's, and those of a run that was never stopped."""
    folder.mkdir(parents=True)
    model, step = graphs()
    gr.save(gr.optimize(model, device="cpu"), folder / "model.onnx", device="cpu")
    gr.save(gr.optimize(step, device="cpu"), folder / "step.onnx", device="cpu")
    plain = onnxruntime.InferenceSession(folder / "model.onnx", providers=["CPUExecutionProvider"])
    (logits,) = plain.run(None, {"images": DATA["images"][:2]})
    plain = onnxruntime.InferenceSession(folder / "step.onnx", providers=["CPUExecutionProvider"])
    state, losses = safetensors.numpy.load_file(folder / "step.safetensors"), []
    for _ in range(STEPS):
        loss, *following = plain.run(["loss", *(f"{name}.next" for name in state)], DATA | state)
        state = dict(zip(state, following, strict=True))
        losses.append(loss.item())
    whole, stopped = gr.compile(step, device="cpu"), gr.compile(step, device="cpu")
    history = train(whole, DATA, **RUN)
    disturb(stopped, "run", 5, "raise")
    # As from an earlier release, whose ops a resumed run need not share.
    with patch("gradir.runtime.resuming.release", lambda: "0.0.0"), suppress(RuntimeError):
        train(stopped, DATA, checkpoint=folder / "run.safetensors", checkpoint_every=1, **RUN)
    expected = {
        "logits": logits.tolist(),
        "losses": losses,
        "history": history["loss"],
        "head/kernel": whole.state["head/kernel"].tolist(),
    }
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
