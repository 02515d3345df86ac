"""A streaming model, whose state has the examples on its second axis, through the commands."""

import numpy as np
import onnx
import pytest

import gradir as gr
from gradir.ir import evaluate
from gradir.ir.binding import recurrent_states
from tests.support.checks import assert_close
from tests.support.voice_detector import recordings, voice_detector

FEEDS = recordings(16000, count=6)
TARGET = np.float32([[0], [1], [1], [0], [1], [0]])
TRAIN = "train m.onnx -o t.onnx --data d.npz --of output --loss mse --optimizer sgd --lr 1"


@pytest.fixture(autouse=True)
def files(gradir):
    onnx.save(voice_detector(), "m.onnx")
    np.savez("d.npz", **FEEDS, target=TARGET)


@pytest.mark.parametrize("flags", ["", "--accumulate 2"])
def test_shuffled_states_stay_with_their_examples(gradir, flags):
    gradir(f"{TRAIN} --epochs 1 --batch-size 6 {flags}")
    graph, tuned = gr.load("m.onnx"), gr.load("t.onnx")
    loss = gr.mean(
        (graph.outputs["output"] - gr.constant(TARGET).reshape(graph.outputs["output"].shape)) ** 2
    )
    slopes = gr.gradients(loss, graph.parameters.values())
    found = evaluate(
        gr.Graph({f"d{k}": dw for k, dw in zip(graph.parameters, slopes, strict=True)}), FEEDS
    )
    for name in graph.parameters:
        assert found[f"d{name}"].any() == name.startswith("wide")
        assert_close(tuned.state[name], graph.state[name] - found[f"d{name}"])


def test_check_reports_a_nan_beside_the_zeros_of_a_branch_that_is_not_taken(gradir):
    assert "gradients are right" in gradir("check m.onnx --data d.npz").out
    np.savez("d.npz", **FEEDS | {"input": FEEDS["input"] * np.nan})
    assert "not finite" in gradir.refuses("check m.onnx --data d.npz")


def test_a_row_that_all_examples_share_is_no_state():
    shapes = {"x": ("n", "time"), "positions": (1, "time"), "h": (1, "n", 4), "table": (3, 4)}
    inputs = {name: gr.input(name, shape) for name, shape in shapes.items()}
    assert recurrent_states(inputs) == {"h"}
    assert not recurrent_states({"first": inputs["h"], "x": inputs["x"]})
