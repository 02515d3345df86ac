"""The examples that start from an ONNX file. They share one briefly trained classifier."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import gradir as gr
from gradir.tools.commands import main
from tests.support.processes import ROOT, run_python

EXAMPLES = ROOT / "examples"


def run_example(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def losses_in(output):
    return np.array(re.findall(r"^loss (\S+)$", output, re.MULTILINE), float)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    run_example("classifier.py", folder, "--epochs", 2)
    return folder


@pytest.fixture(scope="module")
def plain_losses(folder):
    # Not Adam: many gradients here are 0 but for rounding, which it would turn into whole steps.
    flags = "--loss cross-entropy --optimizer momentum --lr 0.02 --device cpu"
    assert not main(
        ["train-step", f"{folder}/classifier.onnx", "-o", f"{folder}/step.onnx", *flags.split()]
    )
    script = str(EXAMPLES / "plain_loop/train.py")
    blocked = "import runpy, sys; sys.modules.update(gradir=None, onnx=None)"
    done = run_python("-c", f"{blocked}; runpy.run_path({script!r})", folder, cwd=folder)
    assert done.returncode == 0, done.stderr
    return losses_in(done.stdout)


def test_grad_cam_points_at_the_digit_that_is_asked_for(folder, capsys):
    run_example("grad_cam.py", folder / "classifier.onnx", folder / "cam.png")
    assert (folder / "cam.png").read_bytes().startswith(b"\x89PNG")
    assert int(re.search(r"(\d+)% of the heat", capsys.readouterr().out)[1]) > 80


def test_fine_tuning_learns_the_new_digits(folder, monkeypatch):
    # The shell only lists the commands, which then run here, without an import each.
    listing = f'gradir() {{ echo "$*"; }}; . {shlex.quote(str(EXAMPLES / "fine_tune.sh"))}'
    monkeypatch.chdir(folder)
    for line in subprocess.check_output(["sh", "-c", listing, "sh", "."], text=True).splitlines():
        assert main(line.split()) == 0
    data = load_file(folder / "sideways.safetensors")
    original = gr.compile(gr.load(folder / "classifier.onnx")).run({"image": data["x_test"]})
    assert np.mean(original["probabilities"].argmax(1) == data["y_test"]) < 0.4
    assert np.mean(np.load(folder / "predictions.npy").argmax(1) == data["y_test"]) > 0.7


def test_a_saved_step_trains_where_gradir_cannot_be_imported(plain_losses):
    assert len(plain_losses) == 25 and plain_losses[-3:].mean() < plain_losses[0] / 2


@pytest.mark.skipif(
    not (shutil.which("node") and (EXAMPLES / "plain_loop/node_modules").is_dir()),
    reason="needs Node, and npm install --prefix examples/plain_loop",
)
def test_a_saved_step_trains_alike_under_onnxruntime_web(folder, plain_losses):
    # Optimising the WebAssembly would take longer than the training.
    command = ["node", "--liftoff-only", EXAMPLES / "plain_loop/train.mjs", folder]
    losses = losses_in(subprocess.check_output(command, text=True))
    np.testing.assert_allclose(losses, plain_losses, rtol=0, atol=2e-4)  # 4 decimals are printed
