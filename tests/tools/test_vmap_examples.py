"""The examples of differentially private training, and of an interatomic potential."""

import importlib
from argparse import Namespace

import numpy as np
import onnx
import onnxruntime
import pytest

import gradir as gr
from gradir import nn
from gradir.ir import evaluate
from tests.support.checks import assert_close, run_exported
from tests.support.processes import ROOT


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


def test_plain_onnxruntime_learns_digits_from_the_private_step(example, tmp_path):
    flags = ["--steps", "60", "--batch-size", "64", "--noise", "0.7", "--seed", "0"]
    accuracy, _ = example("dp_sgd").main([*flags, "--out", str(tmp_path)])
    assert accuracy > 0.6
    nodes = onnx.load(tmp_path / "dp_step.onnx").graph.node
    assert not {"Scan", "Loop"} & {node.op_type for node in nodes}


def test_the_private_step_clips_each_example_and_adds_the_stated_noise(example):
    dp_sgd, rng = example("dp_sgd"), np.random.default_rng(0)
    network, images = dp_sgd.Network(), gr.input("image", ("batch", 28, 28, 1))
    loss = nn.cross_entropy(gr.input("labels", ("batch",), "int64"), network(images))
    parameters = gr.Graph({"loss": loss}).parameters
    single = gr.Graph({f"d{name}": gr.gradients(loss, w) for name, w in parameters.items()})
    feeds = {"image": rng.random((3, 28, 28, 1), np.float32), "labels": np.array([3, 1, 4])}
    examples = ({k: v[index : index + 1] for k, v in feeds.items()} for index in range(3))
    each = np.array([np.concatenate([*evaluate(single, x).values()], None) for x in examples])
    norms = np.linalg.norm(each, axis=1, keepdims=True)
    clip = float(np.median(norms))

    def summed_gradient(noise):
        options = Namespace(clip=clip, noise=noise, lr=5, batch_size=5)
        step = dp_sgd.private_step(network, images, list(parameters.values()), options)
        found = run_exported(step, feeds)
        return np.concatenate([step.state[k] - found[f"{k}.next"] for k in parameters], None)

    expected = (each * np.minimum(1, clip / norms)).sum(0)
    assert_close(summed_gradient(noise=0), expected)
    assert np.std(summed_gradient(noise=2) - expected) == pytest.approx(2 * clip, rel=0.03)


def test_without_sampling_the_privacy_is_that_of_the_gaussian_mechanism(example):
    orders = np.arange(2, 65)
    expected = np.min(10 * orders / (2 * 8**2) + np.log(1e5) / (orders - 1))
    assert example("dp_sgd").epsilon(1 - 1e-12, 8, 10) == pytest.approx(expected)


def test_the_exported_potential_gives_forces_that_follow_from_its_energy(example, tmp_path):
    potential, path = example("potential"), str(tmp_path / "potential.onnx")
    force_error, energy_error = potential.main(
        ["--steps", "400", "--batch-size", "8", "--output", path]
    )
    assert force_error < 0.2
    assert energy_error < 0.05

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    rng = np.random.default_rng(1)
    positions = potential.clusters(rng, 5, atoms=7)
    move = 1e-3 * rng.normal(size=positions.shape).astype("float32")
    for model in (
        potential.reference,
        lambda x: session.run(["energy", "forces"], {"positions": x}),
    ):
        work = (model(positions)[1] * move).sum((1, 2))
        assert_close((model(positions - move)[0] - model(positions + move)[0]) / 2, work, 2e-3)
