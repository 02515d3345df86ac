"""Tuning chooses by measurement, and measures only once."""

import numpy as np
import pytest

import gradir as gr
from gradir import nn
from gradir.ir import CPU, CUDA, evaluate
from gradir.passes.backends import CPU_BACKEND
from gradir.passes.forms import choose_forms_by
from gradir.passes.forms.choice import Chooser
from gradir.runtime.devices import cuda_problem
from gradir.runtime.loading import DEFAULT_SETTINGS
from gradir.runtime.tuning import DeviceTimer
from tests.support.checks import assert_all_close


@pytest.fixture
def graph():
    rng = np.random.default_rng(0)
    w = gr.parameter("w", rng.normal(size=(3, 3, 4, 5)))
    return gr.Graph({"y": nn.atrous_conv2d(gr.input("x", (2, 9, 8, 4)), w, 2, "SAME")})


@pytest.fixture
def measurements(monkeypatch, tmp_path):
    monkeypatch.setenv("GRADIR_CACHE", str(tmp_path))
    taken, measure = [], DeviceTimer._measure
    monkeypatch.setattr(DeviceTimer, "_measure", lambda *args: taken.append(1) or measure(*args))
    return taken


def test_results_are_cached_and_a_damaged_cache_is_measured_again(graph, measurements, tmp_path):
    feeds = {"x": np.random.default_rng(1).normal(size=(2, 9, 8, 4)).astype("float32")}
    report = gr.Report()
    found = gr.compile(graph, device="cpu", tune=True, report=report).run(feeds)
    assert_all_close(found, evaluate(graph, feeds))
    assert "measured" in str(report)
    count = len(measurements)
    assert count >= 2
    gr.optimize(graph, device="cpu", tune=True)
    assert len(measurements) == count
    next((tmp_path / "tuning").iterdir()).write_bytes(b"\xff nonsense")
    gr.optimize(graph, device="cpu", tune=True)
    assert len(measurements) == count + 1


def test_tuning_works_where_no_cache_can_be_written(graph, measurements, tmp_path):
    (tmp_path / "tuning").write_text("in the way")
    timer = DeviceTimer(CPU_BACKEND, DEFAULT_SETTINGS)
    with pytest.warns(gr.FallbackWarning, match="not caching"):
        assert timer(graph) == timer(graph) > 0
    assert len(measurements) == 1


@pytest.mark.parametrize("target", [CPU, CUDA])
@pytest.mark.parametrize("direct_seconds", [1e-9, 1e9])
def test_the_timer_decides(target, direct_seconds):
    def timer(probe):
        return direct_seconds if any(node.op.kind == "Conv" for node in probe.nodes) else 1.0

    y = nn.conv2d(gr.input("x", (8, 16, 16, 32)), gr.input("w", (3, 3, 32, 32)), 1, "SAME")
    chosen = choose_forms_by(gr.Graph({"y": y}), Chooser(target == CPU, timer))
    assert any(node.op.kind == "Conv" for node in chosen.nodes) == (direct_seconds < 1)


@pytest.mark.skipif(not cuda_problem(CUDA), reason="needs a machine without a GPU")
def test_a_device_that_is_absent_cannot_be_tuned_for(graph):
    with pytest.raises(gr.GradirError, match="cannot run on cuda"):
        gr.optimize(graph, device="cuda", tune=True)
