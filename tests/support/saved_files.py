"""The model behind the files in tests/fixtures/, which are never written again.

format_1/ holds a model, a training step and a run of format 1. In checkpoint_1/, two releases have
each written the same run. This script wrote checkpoint_2/; a new format gets a new folder:
python -m tests.support.saved_files tests/fixtures/checkpoint_3
"""

import json
import sys
import zlib
from pathlib import Path
from unittest.mock import patch

import numpy as np
import safetensors.numpy

import gradir as gr
from gradir import nn, optim
from gradir.runtime import Metric, train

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


def steered_run(**options):
    """The state and the history of a run that uses all that a checkpoint can hold."""
    images = gr.input("images", ("batch", 5, 6, 2))
    labels = gr.input("labels", ("batch",), "int64")
    hidden = gr.tanh(nn.Dense("body", 60, 8)(images.reshape(images.shape[0], 60)))
    logits = nn.Dense("head", 8, 3)(nn.Dropout("drop", 0.25)(hidden, training=True))
    graph = gr.Graph({"loss": nn.cross_entropy(labels, logits, ignore_label=0), "logits": logits})
    # Set here, so that a change to the layers' initial values leaves the digests right.
    graph = graph.with_state(
        {k: np.arange(w.size).reshape(w.shape) % 7 / 8 - 0.375 for k, w in graph.parameters.items()}
    )
    session = gr.compile(gr.training_step(graph, optim.Adam(0.05), frozen="body/*"), device="cpu")
    steering = {"keep_best": True, "maximize": "loss", "save_frozen": False}
    metrics = {"confusion": Metric.confusion_matrix()}
    history = train(session, DATA, metrics=metrics, **RUN | steering | options)
    return session.state, history


def write(folder):
    """A run that stopped within its second epoch, and the results of one that did not."""
    folder.mkdir(parents=True)
    state, history = steered_run()
    # As from an earlier release, whose ops a resumed run need not share.
    with patch("gradir.runtime.resuming.release", lambda: "0.0.0"):
        steered_run(
            checkpoint=folder / "run.safetensors", on_step=lambda at: at.step == 4 and at.stop()
        )
    expected = {k: np.asarray(v).tolist() for k, v in history.items()}
    expected["head/kernel"] = state["head/kernel"].tolist()
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def write_format_1(state, path):
    """What `save_checkpoint` wrote in that format."""
    crc, state = 0, dict(sorted(state.items()))
    for name, array in state.items():
        crc = zlib.crc32(json.dumps([name, array.dtype.name, array.shape]).encode(), crc)
        crc = zlib.crc32(array.tobytes(), crc)
    metadata = {"gradir.checkpoint": "1", "gradir.run": "", "gradir.crc32": f"{crc:08x}"}
    safetensors.numpy.save_file(state, path, metadata)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
