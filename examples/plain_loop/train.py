"""Trains a saved training step with onnxruntime alone: gradir need not be installed.

    python examples/classifier.py
    gradir train-step out/classifier.onnx -o out/step.onnx \
        --loss cross-entropy --optimizer adam --lr 0.01
    python examples/plain_loop/train.py out
"""

import sys
from pathlib import Path

import onnxruntime
from safetensors.numpy import load_file, save_file

BATCH = 40
folder = Path(sys.argv[1])
session = onnxruntime.InferenceSession(folder / "step.onnx", providers=["CPUExecutionProvider"])
state = load_file(folder / "step.safetensors")
data = load_file(folder / "sideways.safetensors")

for start in range(0, len(data["y_train"]), BATCH):
    rows = slice(start, start + BATCH)
    feeds = {"image": data["x_train"][rows], "labels": data["y_train"][rows], **state}
    loss, *following = session.run(["loss", *(f"{name}.next" for name in state)], feeds)
    state = dict(zip(state, following, strict=True))
    print(f"loss {loss:.4f}")

save_file(state, folder / "trained.safetensors")
