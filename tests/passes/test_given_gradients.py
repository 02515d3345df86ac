import numpy as np
import pytest

import gradir as gr
from gradir import optim
from tests.support.checks import assert_close

RNG = np.random.default_rng(0)
X, W, B = (RNG.normal(size=shape).astype("float32") for shape in [(5, 3), (3, 2), (2,)])
RESIDUAL = (X @ W + B) / 5
DW, DB = X.T @ RESIDUAL, RESIDUAL.sum(0)


@pytest.fixture
def model():
    x, w, b = gr.input("x", ("batch", 3)), gr.parameter("w", W), gr.parameter("b", B)
    loss = gr.mean((x @ w + b) ** 2)
    return gr.Graph({"loss": loss}), *gr.gradients(loss, [w, b])


def stepped(graph, feeds=None, optimizer=None, **options):
    session = gr.compile(gr.training_step(graph, optimizer or optim.SGD(1.0), **options))
    assert session.run({"x": X, **(feeds or {})}).keys() == graph.outputs.keys()
    return session.state


def test_a_given_gradient_replaces_only_its_own(model):
    graph, dw, _ = model
    for key in ("w", graph.parameters["w"]):
        state = stepped(graph, gradients={key: gr.sign(dw)})
        assert_close(state["w"], W - np.sign(DW))
        assert_close(state["b"], B - DB)


def test_the_optimizer_clips_and_decays_it_with_the_others(model):
    graph, dw, _ = model
    optimizer = optim.SGD(1.0, clip_norm=0.5, weight_decay=0.1)
    state = stepped(graph, optimizer=optimizer, gradients={"w": dw * 3})
    scale = 0.5 / np.sqrt(np.sum((DW * 3) ** 2) + np.sum(DB**2))
    assert_close(state["w"], 0.9 * W - 3 * scale * DW)


def test_trainable_and_frozen_still_choose_what_is_trained(model):
    graph, dw, db = model
    for options in ({"frozen": "b"}, {"trainable": "w"}):
        state = stepped(graph, gradients={"w": -dw, "b": db}, **options)
        assert_close(state["w"], W + DW)
        assert_close(state["b"], B)


def test_gradients_may_be_fed_and_then_need_no_loss():
    w = gr.parameter("w", W)
    graph = gr.Graph({"y": gr.input("x", ("batch", 3)) @ w})
    assert_close(stepped(graph, {"g": DW}, gradients={w: gr.input("g", (3, 2))})["w"], W - DW)


def test_gradients_follow_a_graph_that_was_given_other_state(model):
    graph, dw, _ = model
    state = stepped(graph.with_state({"w": 2 * W, "b": 2 * B}), gradients={"w": dw})
    assert_close(state["w"], 2 * (W - DW))


def test_noise_in_a_gradient_changes_and_is_that_of_the_outputs(model):
    graph, dw, _ = model
    noise = gr.random.normal(dw.shape)
    graph = gr.Graph({**graph.outputs, "noise": noise}).with_state({"random/counter": 3})
    session = gr.compile(gr.training_step(graph, optim.SGD(1.0), gradients={"w": noise}))
    first, second = (session.run({"x": X})["noise"] for _ in range(2))
    assert_close(session.state["w"], W - first - second)
    assert session.state["random/counter"] == 5 and abs(first - second).max() > 0.1


def test_half_types_apply_to_them_where_no_scale_is_missed(model):
    graph, dw, db = model
    for options in ({"precision": "bfloat16"}, {"precision": "float16", "loss_scale": "none"}):
        error = stepped(graph, gradients={"w": dw, "b": db}, **options)["w"] - (W - DW)
        assert 1e-5 < abs(error).max() < 0.05


def test_a_given_gradient_is_not_unscaled_but_can_skip_a_scaled_step(model):
    options = {"gradients": {"w": gr.input("g", (3, 2))}, "loss_scale": 1024}
    state = stepped(model[0], {"g": DW}, **options)
    assert_close(state["w"], W - DW)
    assert_close(state["b"], B - DB)
    with pytest.warns(Warning, match="skipped"):
        assert_close(stepped(model[0], {"g": DW * np.nan}, **options)["b"], B)


def test_memory_modes_apply_to_them():
    h = gr.input("x", (256, 3))
    weights = [gr.parameter(f"w{i}", RNG.normal(size=(3, 3))) for i in range(16)]
    for w in weights:
        h = gr.tanh(h @ w)
    graph = gr.Graph({"loss": gr.mean(h * h)})
    found = gr.gradients(graph.outputs["loss"], weights)
    norm = gr.norm(gr.stack(found))
    given = {w: dw / norm for w, dw in zip(weights, found, strict=True)}
    feeds = {"x": RNG.normal(size=(256, 3))}
    peaks, results = [], []
    for memory in ("store", "checkpoint"):
        step = gr.training_step(graph, optim.SGD(1.0), gradients=given, memory=memory)
        peaks.append(gr.passes.peak_memory(gr.optimize(step)))
        results.append(stepped(graph, feeds, gradients=given, memory=memory)["w0"])
    assert peaks[1] < 0.7 * peaks[0]
    assert_close(*results)


def test_sharding_is_refused_even_after_saving(model, tmp_path):
    graph, dw, _ = model
    step = gr.training_step(graph, optim.Adam(), gradients={"w": gr.sign(dw)})
    gr.save(gr.optimize(step), tmp_path / "step.onnx")
    for each in (step, gr.load(tmp_path / "step.onnx")):
        with pytest.raises(gr.GraphError, match="gradients= cannot be sharded"):
            gr.runtime.ShardedSession(each, accumulate=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda dw, db: {"gradients": [dw, db]}, "must be a dict"),
        (lambda dw, db: {"gradients": {"x": dw}}, "'x', which is no parameter"),
        (lambda dw, db: {"gradients": {"w": db}}, "does not have the shape"),
        (lambda dw, db: {"gradients": {"w": DW}}, "float tensor, not ndarray"),
        (lambda dw, db: {"gradients": {"w": dw}, "frozen": "w"}, "none of the parameters"),
        (lambda dw, db: {"gradients": {"w": dw}, "precision": "float16"}, "cannot reach them"),
        (lambda dw, db: {"gradients": {"w": dw, "b": db}, "loss_scale": 8}, "nothing to scale"),
        (lambda dw, db: {"gradients": {"w": dw, "b": db}, "loss": "los"}, "no tensor named"),
    ],
)
def test_bad_options_are_named(model, options, message):
    graph, *gradients = model
    with pytest.raises(gr.GradirError, match=message):
        gr.training_step(graph, optim.SGD(1.0), **options(*gradients))
