"""Ops of other domains whose results the file gives no types for."""

import numpy as np
import pytest

import gradir as gr
from gradir.onnx.importer import import_model, undeclared
from tests.support.checks import assert_all_close
from tests.support.onnx_models import make_model, run_in_onnxruntime
from tests.support.single_nodes import run

X = {"x": np.random.default_rng(0).normal(size=(2, 3)).astype("f")}
KEPT = "is kept as it is"


def model_with(node):
    text = f"g (float[n, 3] x) => (y) {{ h = {node}  y = Softmax(h) }}"
    return make_model(text, domains=', "com.microsoft": 1, "com.example": 1', axis=np.int32(1))


def test_onnxruntime_tells_the_types_of_its_own_ops():
    model = model_with("com.microsoft.ExpandDims(x, axis)")
    with pytest.warns(UserWarning, match=KEPT):
        graph = import_model(model)
    assert graph.tensor("h").shape == (graph.inputs["x"].shape[0], 1, 3)
    assert_all_close(run(graph, X), run_in_onnxruntime(model, X))


def test_an_op_that_nobody_knows_is_taken_to_keep_the_rank():
    with pytest.warns(UserWarning, match=KEPT), pytest.warns(UserWarning, match="the rank 2"):
        graph = import_model(model_with("com.example.Mystery(x)"))
    assert (graph.tensor("h").ndim, graph.tensor("h").dtype) == (2, "float32")
    with pytest.raises(gr.GradientError, match="Mystery"):
        gr.gradients(graph.outputs["y"], graph.inputs["x"])


def test_a_wrong_guess_makes_the_run_fail(monkeypatch):
    monkeypatch.setattr(undeclared, "_inferences", [])
    model = model_with("com.microsoft.ExpandDims(x, axis)")
    with pytest.warns(UserWarning, match=KEPT), pytest.warns(UserWarning, match="the rank 2"):
        graph = import_model(model)
    with pytest.raises(gr.GradirError, match=r"onnxruntime cannot load|cannot run"):
        run(graph, X)
