"""--kernels, and inspect --plan."""

import itertools

import numpy as np
import pytest

import gradir as gr
from gradir.runtime import Session
from tests.support.onnx_files import W1, W2, X, save_mlp

TRAINING = "--loss mse --optimizer sgd --lr 0.1"


@pytest.fixture(autouse=True)
def files(gradir):
    save_mlp("m.onnx")
    np.savez("d.npz", x=X, target=np.tanh(X @ W1) @ W2)


@pytest.mark.parametrize(
    "command",
    [
        "run m.onnx",
        "profile m.onnx --runs 1",
        "check m.onnx",
        "view m.onnx --inputs d.npz",
        f"train m.onnx -o o.onnx --data d.npz --validation d.npz {TRAINING}",
        f"train m.onnx -o o.onnx --data d.npz --accumulate 2 {TRAINING}",
    ],
)
@pytest.mark.parametrize("kernels", ["generated", "portable"])
def test_every_session_of_a_command_gets_the_kernels(gradir, monkeypatch, command, kernels):
    asked, start = [], Session.__init__

    def record(session, *arguments, **options):
        asked.append(options.get("kernels"))
        start(session, *arguments, **options)

    monkeypatch.setattr(Session, "__init__", record)
    gradir(f"{command} --kernels {kernels}")
    assert set(asked) == {kernels}


@pytest.mark.parametrize("kernels", ["auto", "generated", "portable"])
def test_run_gives_the_same_values_with_either_kernels(gradir, kernels):
    gradir(f"run m.onnx --data d.npz -o y.npy --kernels {kernels}")
    np.testing.assert_allclose(np.load("y.npy"), np.tanh(X @ W1) @ W2, atol=1e-5)


@pytest.mark.parametrize(
    ("device", "kernels"),
    [("cpu", "generated"), *itertools.product(["cpu", "cuda"], ["auto", "portable"])],
)
@pytest.mark.parametrize("file", ["m.onnx", "step.onnx"])
def test_inspect_prints_the_plan(gradir, file, device, kernels):
    gradir(f"train-step m.onnx -o step.onnx {TRAINING}")
    out = gradir(f"inspect {file} --plan --device {device} --kernels {kernels} --size N=7").out
    plan = gr.plan(gr.load(file), device=device, kernels=kernels, sizes={"N": 7})
    summary, *launches = out.splitlines()
    assert summary.startswith(f"Plan for {device} with {plan.kernels} kernels: {plan.launches} ")
    assert summary.endswith(" at N=7")
    assert launches and launches == str(plan).splitlines()[1:]


def test_generated_kernels_are_refused_without_a_compiler(gradir, monkeypatch):
    monkeypatch.setenv("CC", "false")
    assert "'false' fails" in gradir.refuses("run m.onnx --kernels generated --device cpu")


def test_a_plan_names_the_sizes_that_it_assumed(gradir):
    assert gradir("inspect m.onnx --plan").out.splitlines()[0].endswith(" at N=1")


def test_flags_that_would_do_nothing_are_refused(gradir):
    assert "only with --plan" in gradir.refuses("inspect m.onnx --kernels portable")
    assert "only with --plan" in gradir.refuses("inspect m.onnx --device cuda")
    assert "--kernels" in gradir.refuses("optimize m.onnx -o o.onnx --kernels portable", status=2)
    assert "invalid choice" in gradir.refuses("run m.onnx --kernels fast", status=2)
