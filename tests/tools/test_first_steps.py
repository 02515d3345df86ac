"""What a newcomer tries first either works, or is refused with the remedy."""

import re
import tomllib
from pathlib import Path

import numpy as np
import pytest

import gradir as gr
from gradir import nn, optim
from gradir.extras import install_hint
from tests.support.running import run_with_gradients

X = gr.input("x", ("batch", 3))
LOSS = gr.mean(X * gr.parameter("w", [1, 2, 3]))
GRAPH = gr.Graph({"loss": LOSS})


@pytest.mark.parametrize(
    "attempt, remedy",
    [
        (lambda: gr.mean(X == 0), "gr.equal"),
        (lambda: gr.where(X == 0, 1, X), "gr.equal"),
        (lambda: X * (X != 0), "gr.not_equal"),
        (lambda: (X > 0) & (X == 1), "gr.equal"),
        (lambda: gr.parameter("w", (3, 4)), r"np.zeros\(\(3, 4\)\)"),
        (lambda: gr.optimize(LOSS), "gr.Graph"),
        (lambda: gr.training_step(LOSS, optim.SGD(0.1)), "gr.Graph"),
        (lambda: gr.compile("model.onnx"), "gr.load"),
        (lambda: gr.save("model.onnx", GRAPH), "the graph comes first"),
        (lambda: gr.save(gr.compile(GRAPH), "model.onnx"), "with_state"),
        (lambda: GRAPH.with_state(gr.compile(GRAPH)), "session.state"),
    ],
)
def test_a_slip_is_answered_with_its_remedy(attempt, remedy):
    with pytest.raises(gr.GradirError, match=remedy):
        attempt()


def test_true_and_false_may_still_fill_a_tensor():
    filled = gr.pad(gr.full((1,), True, bool), 1, constant_values=False)
    marks = nn.one_hot(gr.constant(1), 3, True, False)
    session = gr.compile(gr.Graph({"y": filled & marks & gr.state("flag", True)}))
    assert session.run()["y"].tolist() == [False, True, False]


def test_conv1d_is_conv2d_on_one_row():
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2, 9, 4)).astype("f"), rng.normal(size=(3, 2, 6)).astype("f")
    found = run_with_gradients(lambda x, w: nn.conv1d(x, w, 2, "SAME", dilations=3), x, w)
    expected = run_with_gradients(
        lambda x, w: nn.conv2d(x[:, None], w[None], (1, 2), "SAME", dilations=(1, 3))[:, 0], x, w
    )
    for ours, reference in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, reference, atol=1e-5)


@pytest.mark.parametrize("extra", ["cuda", "data", "mpi", "viz"])
def test_the_hint_for_an_extra_names_its_packages(extra):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    packages = [re.split("[>;]", line)[0] for line in project["optional-dependencies"][extra]]
    assert f"pip install {' '.join(packages)} " in install_hint(extra).replace('"', "")
