"""A session runs a large step in the schedule's order, the kernels that onnxruntime fuses too."""

import numpy as np
import pytest

import gradir as gr
from gradir import nn, optim
from gradir.passes import plan
from gradir.runtime import opening
from tests.support.checks import assert_all_close


def test_fused_kernels_keep_their_places(monkeypatch):
    y = gr.input("x", (4, 8, 8, 32))
    for index in range(3):
        y = nn.relu(nn.Conv2d(f"conv_{index}", 32, 32, 3)(y))
    step = gr.training_step(gr.Graph({"loss": gr.mean(y * y)}), optim.SGD(0.1))
    feeds = {"x": np.random.default_rng(0).normal(size=(4, 8, 8, 32)).astype("float32")}
    plain = gr.compile(step, device="cpu", kernels="portable")
    plain.run(feeds)

    monkeypatch.setattr(plan, "_LARGE_STEP", 0)
    ordered = gr.compile(step, device="cpu", kernels="portable")
    profile = gr.runtime.profile(ordered, feeds, runs=1)
    assert "FusedMatMul" in profile.by_op()
    heavy = [k.node for k in profile.kernels if k.op in ("FusedMatMul", "MatMul", "HardSigmoid")]
    places = [profile.graph.nodes.index(node) for node in heavy]
    assert places == sorted(places)
    ordered.run(feeds)
    assert_all_close(ordered.state, plain.state)


def recurrent_step():
    """onnxruntime reshapes for a product both inside the loops and around them."""
    xs = gr.input("xs", (5, 2, 3, 4))
    first, cell, last = (nn.Dense(name, 4, 4) for name in ("first", "cell", "last"))
    final, _ = gr.scan(lambda h, x: (gr.tanh(cell(h) + x), h), first(xs[0]), xs)
    return gr.training_step(gr.Graph({"loss": gr.mean(last(final) ** 2)}), optim.SGD(0.1))


def fallbacks_in_order(monkeypatch):
    """Of a step that is run in its schedule's order, which must not change its results."""
    step, feeds = recurrent_step(), {"xs": np.random.default_rng(0).normal(size=(5, 2, 3, 4))}
    plain, ordered = (gr.compile(step, device="cpu", kernels="portable") for _ in range(2))
    plain.run(feeds)
    monkeypatch.setattr(plan, "_LARGE_STEP", 0)
    ordered.run(feeds)
    assert ordered.plan().free_early and not plain.plan().free_early
    assert_all_close(ordered.state, plain.state)
    return ordered.plan().fallbacks


def test_a_step_with_a_scan_follows_its_schedule(monkeypatch):
    assert fallbacks_in_order(monkeypatch) == ()


def test_a_refused_optimised_model_is_reported_and_the_step_still_runs(monkeypatch):
    monkeypatch.setattr(opening, "in_original_order", lambda optimized, original: b"no model")
    with pytest.warns(gr.FallbackWarning, match="onnxruntime refuses its own optimised model"):
        (fallback,) = fallbacks_in_order(monkeypatch)
    assert "schedule is not followed" in fallback.subject
