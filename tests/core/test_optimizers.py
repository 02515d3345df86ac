import numpy as np
import pytest

import gradir as gr
from gradir import optim
from gradir.ir import Role
from tests.support.checks import assert_close

START, TARGET = np.array([1.0, -2.0, 0.5]), np.array([0.25, 1.0, 3.0])


def quadratic(dtype="float32"):
    w, b = gr.parameter("w", START, dtype), gr.parameter("b", 4.0, dtype)
    return gr.Graph({"loss": gr.sum((w - TARGET) ** 2) / 2 + b * b / 2})


def train(optimizer, steps, dtype="float32", **options):
    session = gr.compile(gr.training_step(quadratic(dtype), optimizer, **options), threads=1)
    for _ in range(steps):
        session.run()
    return session.state


def textbook_sgd(w, g, t, memory, nesterov=False):
    memory["v"] = 0.9 * memory.get("v", 0) + g
    return w - 0.1 * (g + 0.9 * memory["v"] if nesterov else memory["v"])


def textbook_adam(w, g, t, memory):
    m = memory["m"] = 0.9 * memory.get("m", 0) + 0.1 * g
    v = memory["v"] = 0.999 * memory.get("v", 0) + 0.001 * g * g
    return w - 0.1 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 0.05)


def textbook_rmsprop(w, g, t, memory):
    m = memory["m"] = 0.99 * memory.get("m", 0) + 0.01 * g
    v = memory["v"] = 0.99 * memory.get("v", 0) + 0.01 * g * g
    memory["b"] = 0.5 * memory.get("b", 0) + g / (np.sqrt(v - m * m) + 0.05)
    return w - 0.01 * memory["b"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("optimizer", "rule"),
    [
        (optim.SGD(0.1, 0.9), textbook_sgd),
        (optim.SGD(0.1, 0.9, nesterov=True), lambda *state: textbook_sgd(*state, nesterov=True)),
        (optim.Adam(0.1, epsilon=0.05), textbook_adam),
        (
            optim.Adam(0.1, epsilon=0.05, weight_decay=0.3),
            lambda w, g, *rest: textbook_adam(w, g + 0.3 * w, *rest),
        ),
        (
            optim.AdamW(0.1, epsilon=0.05, weight_decay=0.3),
            lambda w, *rest: textbook_adam(w * 0.97, *rest),
        ),
        (optim.RMSProp(momentum=0.5, centered=True, epsilon=0.05), textbook_rmsprop),
    ],
)
def test_rules_follow_the_textbook_formulas(optimizer, rule, dtype):
    w, memory = START, {}
    for t in range(1, 11):
        w = rule(w, w - TARGET, t, memory)
    assert_close(train(optimizer, 10, dtype)["w"], w, 1e-5 if dtype == "float32" else 1e-12)


@pytest.mark.parametrize("limit", [0.5, 100])
def test_clipping_scales_all_gradients_by_one_factor(limit):
    scale = min(1, limit / np.linalg.norm([*(START - TARGET), 4]))
    state = train(optim.SGD(1, clip_norm=limit), 1)
    assert_close(state["w"], START - scale * (START - TARGET))
    assert_close(state["b"] + 1, 5 - scale * 4)


def test_no_decay_exempts_parameters():
    state = train(optim.SGD(0.5, weight_decay=1, no_decay="b*"), 1)
    assert_close(state["w"], TARGET / 2)
    assert state["b"] == 2


@pytest.mark.parametrize("options", [{"frozen": "w*"}, {"trainable": ["b"]}])
def test_frozen_parameters_keep_their_values_and_get_no_state(options):
    state = train(optim.Adam(0.5), 1, **options)
    assert_close(state["w"], START, 0)
    assert_close(state["b"], 3.5)
    assert not [name for name in state if name.startswith("w.")]


def test_float16_parameters_get_float32_master_weights_and_moments():
    state = train(optim.Adam(0.5), 1, "float16")
    assert (state["b"].dtype, state["b.square_sum"].dtype) == (np.float32, np.float32)
    assert state["b"] == 3.5


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (optim.linear_decay(1, 4, final=0.2), [1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        (optim.cosine_decay(1, 3), [1, 0.75, 0.25, 0, 0]),
        (optim.exponential_decay(1, 2, 0.25), [1, 0.5, 0.25, 0.125]),
        (optim.step_decay(1, [1, 3], 0.5), [1, 0.5, 0.5, 0.25, 0.25]),
        (optim.warmup(1, 4), [0.25, 0.5, 0.75, 1, 1]),
        (optim.warmup(optim.linear_decay(1, 2), 2), [0.5, 1, 1, 0.5, 0]),
        (lambda step: 1 / (1 + step), [1, 1 / 2, 1 / 3]),
    ],
)
def test_schedules_give_these_rates(schedule, rates):
    graph = gr.Graph({"loss": gr.parameter("w", 0.0)})
    session = gr.compile(gr.training_step(graph, optim.SGD(schedule)), threads=1)
    losses = [session.run()["loss"] for _ in range(len(rates) + 1)]
    assert_close(-np.diff(losses), np.float32(rates))


def test_the_rate_can_be_an_input():
    session = gr.compile(gr.training_step(quadratic(), optim.SGD(gr.input("rate", ()))), threads=1)
    session.run({"rate": 0.25})
    assert session.state["b"] == 3


def test_adam_makes_ten_passes_over_a_parameter():
    graph = gr.Graph({"loss": gr.sum(gr.sin(gr.parameter("w", START)))})
    step = gr.optimize(gr.training_step(graph, optim.Adam(optim.cosine_decay(1, 9))))
    update = [node for node in step.nodes if node.origin.role is Role.UPDATE and node.inputs]
    assert sum(node.outputs[0].shape == START.shape for node in update) == 10


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: optim.SGD(-1), "learning_rate must be a finite number"),
        (lambda: optim.SGD("0.1"), "learning_rate"),
        (lambda: optim.SGD(float("nan")), "learning_rate"),
        (lambda: optim.SGD(0.1, nesterov=True), "needs a momentum"),
        (lambda: optim.Adam(beta2=1), "beta2 must be at least 0 and below 1"),
        (lambda: optim.RMSProp(clip_norm=0), "clip_norm"),
        (lambda: optim.cosine_decay(0.1, 0), "steps must be a positive integer"),
        (lambda: train(optim.SGD(lambda step: [1, 2]), 1), "must be a scalar"),
        (lambda: train(optim.AdamW(no_decay=["bias"]), 1), "no trained parameter matches 'bias'"),
        (lambda: train(optim.SGD(1), 1, frozen="*"), "every parameter is frozen"),
        (lambda: train(optim.SGD(1), 1, frozen="v"), "no parameter matches 'v'"),
        (lambda: train(optim.SGD, 1), "not an optimizer"),
        (
            lambda: gr.training_step(gr.training_step(quadratic(), optim.SGD(1)), optim.SGD(1)),
            "already updated",
        ),
    ],
)
def test_bad_options_are_refused(build, message):
    with pytest.raises(gr.GradirError, match=message):
        build()
