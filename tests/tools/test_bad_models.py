"""Every command refuses a bad model with one message, and leaves the folder as it was."""

import numpy as np
import onnx
import pytest

import gradir as gr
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


BRANCH = "b () => (float[n, 3] z) { z = gradir.kernels.Launch(x) }"
FUNCTION = '<domain: "local", opset_import: ["": 21, "gradir.kernels": 1]> f'
USES_OF_A_RESERVED_DOMAIN = {
    "main graph": "{ y = gradir.kernels.Launch(x) }",
    "unused node": "{ y = Sin(x) z = gradir.kernels.Launch(x) }",
    "body": f"{{ y = If<then_branch = {BRANCH}, else_branch = {BRANCH}>(c) }}",
    "body of a carried node": f"{{ y = local.Unknown<body = {BRANCH}>(x) }}",
    "function": f"{{ y = local.f(x) }} {FUNCTION} (x) => (y) {{ y = gradir.kernels.Launch(x) }}",
    "default of a function's attribute": (
        f"{{ y = local.f(x, c) }} {FUNCTION} <b: graph = {BRANCH}> (x, c) => (y)"
        "{ y = If<then_branch: graph = @b, else_branch: graph = @b>(c) }"
    ),
}


@pytest.mark.parametrize("place", USES_OF_A_RESERVED_DOMAIN)
def test_the_domains_of_generated_kernels_are_refused(place, gradir):
    text = f"g (float[n, 3] x, bool c) => (float[n, 3] y) {USES_OF_A_RESERVED_DOMAIN[place]}"
    onnx.save(make_model(text, domains=', "local": 1, "gradir.kernels": 1'), "model.onnx")
    np.savez("data.npz", x=np.ones((2, 3)), c=True, target=np.ones((2, 3)))
    message = "'gradir.kernels', which is reserved"
    with pytest.raises(gr.FileError, match=message):
        gr.load("model.onnx")
    others = ["run", "profile", "inspect", "view --inputs data.npz -o page.html"]
    for command in [*COMMANDS, *(f"{other} model.onnx" for other in others)]:
        assert message in gradir.refuses(command)
