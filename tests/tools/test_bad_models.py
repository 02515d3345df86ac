"""Every command refuses a bad model with one message, and leaves the folder as it was."""

import numpy as np
import pytest

from tests.core.test_load_damaged import LFS_POINTER, dense, with_external_data
from tests.support.onnx_models import make_model

COMMANDS = [
    "grad model.onnx -o out.onnx --wrt x",
    "train-step model.onnx -o out.onnx --loss mse --optimizer sgd --lr 0.1",
    "train model.onnx -o out.onnx --data data.npz --loss mse --optimizer sgd --lr 0.1",
    "optimize model.onnx -o out.onnx",
    "check model.onnx",
]
CYCLE = make_model("g (float[n, 3] x) => (y) { a = Add(x, y) y = Sin(a) }")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"some notes", "not an ONNX model"),
        (dense().SerializeToString()[:150], "truncated"),
        (LFS_POINTER, "Git LFS pointer"),
        (CYCLE.SerializeToString(), "has a cycle"),
        ("weights", "is missing"),
        ("../weights", "outside the model's folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusal(contents, message, gradir, tmp_path):
    """`contents` is the file's bytes, or else where its external data is said to lie."""
    np.savez("data.npz", x=np.ones((2, 3)), target=np.ones((2, 20)))
    if isinstance(contents, bytes):
        (tmp_path / "model.onnx").write_bytes(contents)
    else:
        with_external_data(tmp_path, contents)
    for command in COMMANDS:
        assert message in gradir.refuses(command)
