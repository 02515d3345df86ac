import re
import runpy
from pathlib import Path

import numpy as np
import onnx

import gradir as gr
from tests.support.cuda_kernels import KERNELS, kernels_needed
from tests.support.processes import run_python

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_a_short_run_writes_fused_files_that_work(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    options = ["--epochs", "1", "--images", "32", "--held-out", "50", "--export-for", "cuda"]
    runpy.run_path(str(EXAMPLES / "atrous_mnist.py"))["main"]([*options, "--out", str(tmp_path)])
    out = capsys.readouterr().out
    assert "space-to-batch 2x2, 4x4" in out
    assert re.search(r"through generated kernels, in \d+ launches", out)
    for name in ["step.onnx", "model.onnx"]:
        assert kernels_needed(onnx.load(tmp_path / name)) - KERNELS == set()
    model = gr.load(tmp_path / "model.onnx")
    assert model.state["norm_5/moving_mean"].any()
    assert gr.compile(model).run({"images": np.ones((2, 28, 28, 1))})["classes"].shape == (
        2,
        28,
        28,
    )
    assert (tmp_path / "predictions.png").read_bytes().startswith(b"\x89PNG")


def test_without_a_compiler_it_says_why_once_and_works(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "false")
    options = ["--epochs", "1", "--images", "2", "--held-out", "2"]
    done = run_python(EXAMPLES / "atrous_mnist.py", *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("the C compiler 'false' fails") == 1
    assert "through portable kernels" in done.stdout and (tmp_path / "out/graph.html").exists()
