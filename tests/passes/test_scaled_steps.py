"""Training steps under loss scaling: skipping, steering, refreshing, and the other passes."""

import warnings

import numpy as np
import pytest

import gradir as gr
from gradir import nn, optim
from gradir.ir import Role
from gradir.passes import AdaptiveScale, DynamicScale
from tests.support.checks import assert_all_close, assert_close, run_exported

RNG = np.random.default_rng(0)
GOOD = {"x": np.float32(RNG.normal(size=(8, 5))), "target": np.float32(RNG.normal(size=(8, 2)))}
POISONED = GOOD | {"x": np.where(np.eye(8, 5), np.float32(np.nan), GOOD["x"])}
OVERFLOWING = GOOD | {"x": GOOD["x"] * 3e4}
SCALES = ["none", 128, "dynamic", "adaptive", AdaptiveScale(interval=5)]


def regression(**options):
    x, target = gr.input("x", (8, 5)), gr.input("target", (8, 2))
    h = nn.relu(nn.BatchNorm("norm", 6)(nn.Dense("first", 5, 6, use_bias=False)(x), training=True))
    graph = gr.Graph({"loss": gr.mean(gr.square(nn.Dense("head", 6, 2)(h) - target))})
    return gr.training_step(graph, optim.Adam(0.02), precision="float16", **options)


def start(step):
    return gr.compile(step, device="cpu", threads=1)


def trained_state(session):
    kept = ("loss_scale.factor", "first", "norm", "head", "optimizer")
    return {name: value for name, value in session.state.items() if name.startswith(kept)}


@pytest.mark.parametrize("loss_scale", SCALES, ids=["none", "static", *SCALES[2:4], "interval"])
def test_steps_that_are_not_finite_change_nothing_and_training_goes_on(loss_scale):
    session = start(regression(loss_scale=loss_scale))
    first = [session.run(GOOD)["loss"] for _ in range(3)][-1]
    before, skipped = trained_state(session), session.state["loss_scale.skipped"]
    for feeds in [OVERFLOWING, *[POISONED] * 200]:
        with pytest.warns(RuntimeWarning, match="the step was skipped"):
            session.run(feeds)
    assert {"optimizer.step", "norm/moving_mean"} < before.keys()
    assert_all_close(trained_state(session), before, 0)
    assert session.state["loss_scale.skipped"] == skipped + 201
    assert session.state.get("loss_scale.scale", 1) == session.state.get("loss_scale.room", 1) == 1
    with warnings.catch_warnings(action="error"):
        assert [session.run(GOOD)["loss"] for _ in range(60)][-1] < first / 4


def test_an_overflow_in_a_frozen_layer_keeps_its_moving_averages():
    x = gr.input("x", (8, 5))
    h = nn.BatchNorm("norm", 6)(nn.Dense("first", 5, 6)(x), training=True)
    loss = gr.sum(gr.where(h > 0, h, 0) @ gr.parameter("w", np.ones((6, 1))))
    step = gr.training_step(
        gr.Graph({"loss": loss}), optim.SGD(1), trainable="w", precision="float16"
    )
    session = start(step)
    with pytest.warns(RuntimeWarning, match="skipped"):
        session.run({"x": OVERFLOWING["x"]})
    assert_close(session.state["norm/moving_mean"], np.zeros(6))


@pytest.mark.filterwarnings("ignore:a gradient")
def test_a_dynamic_scale_halves_and_doubles():
    session = start(regression(loss_scale=DynamicScale(16, growth_interval=2, min_scale=6)))
    scales = []
    for feeds in [GOOD, GOOD, GOOD, POISONED, GOOD, GOOD, *[POISONED] * 3]:
        session.run(feeds)
        scales.append(session.state["loss_scale.scale"])
    assert scales == [16, 32, 32, 16, 16, 32, 16, 8, 6]


@pytest.mark.filterwarnings("ignore:a gradient")
def test_statistics_are_taken_at_the_interval_and_after_a_skipped_step():
    session = start(regression(loss_scale=AdaptiveScale(interval=3)))
    refreshed = []
    for feeds in [*[GOOD] * 4, POISONED, *[GOOD] * 4]:
        refreshed.append(int(session.state["loss_scale.refresh"]))
        kinds = {node.op.kind for node in session.optimized({}).nodes}
        assert "Cond" not in kinds
        assert ("Max" in kinds) == refreshed[-1]
        session.run(feeds)
    assert refreshed == [1, 0, 0, 1, 0, 1, 0, 0, 1]


@pytest.mark.filterwarnings("ignore:a gradient")
@pytest.mark.parametrize("interval", [1, 50])
def test_an_overflow_that_the_statistics_cannot_see_does_not_repeat(interval):
    x = gr.input("x", (8, 5))
    gated = nn.Dense("small", 5, 6)(x) * nn.Dense("large", 5, 6)(x * 2000)
    graph = gr.Graph({"loss": gr.sum(nn.Dense("head", 6, 2)(gated) * GOOD["target"]) * 100})
    optimizer, options = optim.SGD(1e-12, 0.9), AdaptiveScale(interval=interval)
    exact = start(gr.training_step(graph, optimizer))
    session = start(gr.training_step(graph, optimizer, precision="float16", loss_scale=options))
    exact.run({"x": GOOD["x"]})
    while not session.state["optimizer.step"] and session.state["loss_scale.skipped"] < 6:
        session.run({"x": GOOD["x"]})
    skipped, name = session.state["loss_scale.skipped"], "small/kernel.velocity"
    assert skipped > 0
    assert 1 < session.state["loss_scale.room"] * 4.0**skipped < 1.001
    assert_close(session.state[name], exact.state[name], 1e-2)


@pytest.mark.parametrize("gradient", [1e-9, 1e6])
def test_the_optimizer_gets_a_float16_parameter_s_gradient_in_float32(gradient):
    w = gr.parameter("w", np.zeros((5, 1)), dtype="float16")
    y = (gr.constant(np.ones((1, 5)), "float16") @ w).astype("float32")
    session = start(
        gr.training_step(gr.Graph({"loss": gr.sum(y) * gradient}), optim.SGD(1 / gradient))
    )
    session.run({})
    assert_close(session.state["w"], -np.ones((5, 1)), 2e-3)


def test_a_saved_step_refreshes_as_a_session_does():
    step = regression(loss_scale=AdaptiveScale(interval=2, u_min=1.0))
    session, saved = start(step), gr.optimize(step, device="cpu")
    factors = set()
    for size in [1, 4, 30]:
        feeds = GOOD | {"target": GOOD["target"] * size}
        session.run(feeds)
        results = run_exported(saved, feeds)
        saved = saved.with_state({name: results[f"{name}.next"] for name in saved.updates})
        assert_all_close(dict(saved.state), session.state)
        factors.add(float(session.state["loss_scale.factor_0"]))
    assert len(factors) == 2


def test_the_decision_to_skip_is_part_of_the_update():
    step = regression(loss_scale="dynamic")
    assert {tensor.origin.role for tensor in step.updates.values()} == {Role.UPDATE}


def dilated_stack():
    h = x = gr.input("x", (2, 12, 10, 4))
    for index in range(4):
        h = gr.tanh(nn.Conv2d(f"dilated_{index}", 4, 4, 3, rate=2)(h))
    return x, h


def coupled_stack():
    x = gr.input("x", (2, 12, 10, 4))
    a, b = gr.split(nn.Conv2d("stem", 4, 8, 1)(x), 2, axis=3)
    for index in range(6):
        h = nn.BatchNorm(f"norm_{index}", 4)(b, training=True)
        a, b = b, a + nn.Conv2d(f"block_{index}", 4, 4, 3, use_bias=False)(gr.tanh(h))
    return x, nn.Conv2d("head", 8, 4, 1)(gr.concatenate([a, b], 3))


@pytest.mark.parametrize(
    ("model", "memory", "atrous", "interval"),
    [
        (dilated_stack, "store", "space-to-batch", 1),
        (dilated_stack, "store", "space-to-batch", 10),
        (dilated_stack, "checkpoint", "space-to-batch", 1),
        (coupled_stack, "checkpoint", "auto", 10),
        (coupled_stack, "reversible", "auto", 1),
    ],
)
def test_scaling_composes_with_atrous_fusion_and_the_memory_modes(model, memory, atrous, interval):
    x, y = model()
    graph = gr.Graph({"loss": gr.mean(gr.square(y - x)) * 1e-6})
    feeds = {"x": np.random.default_rng(0).normal(size=x.shape)}
    optimizer, options = optim.SGD(1.0, momentum=0.5), AdaptiveScale(interval=interval)
    exact = start(gr.training_step(graph, optimizer))
    step = gr.training_step(
        graph, optimizer, precision="float16", loss_scale=options, memory=memory
    )
    session = gr.compile(step, device="cpu", threads=1, atrous=atrous)
    for _ in range(2):
        exact.run(feeds)
        session.run(feeds)
        nodes = session.optimized({}).nodes
        assert any(node.origin.role is Role.RECOMPUTE for node in nodes) == (memory != "store")
        if memory == "store":
            assert sum(node.op.kind in ("SpaceToBatch", "BatchToSpace") for node in nodes) == 1
    for name in [name for name in exact.state if "kernel" in name or "moving" in name]:
        assert_close(session.state[name], exact.state[name], 1e-2, name)
