"""Calling a graph, and replacing its tensors."""

import numpy as np
import pytest

import gradir as gr
from gradir import nn, optim
from gradir.ir import evaluate
from tests.support.onnx_models import make_model

RNG = np.random.default_rng(0)
W = RNG.normal(size=(4, 3)).astype("float32")


def data(*shape):
    return RNG.normal(size=shape).astype("float32")


def run(graph, feeds):
    return gr.compile(graph, kernels="portable").run(feeds)


def encoder():
    x = gr.input("x", ("batch", "length", 4))
    hidden = gr.tanh(x @ gr.parameter("w", W)).named("hidden")
    return gr.Graph({"y": hidden.mean(1), "last": hidden[:, -1]})


def test_two_calls_share_the_weights_and_keep_their_own_sizes():
    model = encoder()
    # The caller's names cross the graph's own.
    a, b = gr.input("a", ("length", "batch", 4)), gr.input("b", ("length", 7, 4))
    loss = gr.sum(model({"x": a})["y"] * model({"x": b})["last"])
    graph = gr.Graph({"loss": loss, "dw": gr.gradients(loss, model.parameters["w"])})
    feeds = {"a": data(2, 5, 4), "b": data(2, 7, 4)}
    got = run(graph, feeds)
    left, right = np.tanh(feeds["a"] @ W), np.tanh(feeds["b"][:, -1] @ W)
    dw = np.einsum("bli,blo,bo->io", feeds["a"], 1 - left**2, right) / 5
    dw += feeds["b"][:, -1].T @ ((1 - right**2) * left.mean(1))
    assert list(graph.inputs) == ["a", "b"]
    assert list(graph.parameters) == ["w"]
    np.testing.assert_allclose(got["loss"], (left.mean(1) * right).sum(), rtol=1e-5)
    np.testing.assert_allclose(got["dw"], dw, rtol=1e-4, atol=1e-6)


def test_a_scope_tells_the_inner_tensors_of_calls_apart():
    model, a = encoder(), gr.input("a", (2, 5, 4))
    with gr.scope("left"):
        y = model({"x": a})["y"]
    assert gr.Graph({"y": y}).tensor("left/hidden").shape == (2, 5, 3)


def noisy():
    x = gr.input("x", ("batch", 64))
    return gr.Graph({"y": nn.dropout(x, rate=0.5)})


@pytest.mark.parametrize("reloaded", [False, True])
def test_each_call_and_each_run_has_its_own_masks(reloaded, tmp_path):
    model = noisy()
    if reloaded:
        gr.save(model, tmp_path / "model.onnx")
        model = gr.load(tmp_path / "model.onnx")

    def build():
        a = gr.input("a", ("n", 64))
        first, second = model({"x": a})["y"], model({"x": a})["y"]
        return gr.Graph({"first": first, "second": second, "both": model({"x": first})["y"]})

    feeds, session = {"a": np.ones((8, 64), "float32")}, gr.compile(build(), kernels="portable")
    got, later = session.run(feeds), session.run(feeds)
    assert 0.4 < (got["first"] == got["second"]).mean() < 0.6
    assert 0.4 < (got["first"] == later["first"]).mean() < 0.6
    assert 0.15 < (got["both"] != 0).mean() < 0.35
    assert session.state["random/counter"] == 2
    np.testing.assert_array_equal(run(build(), feeds)["second"], got["second"])


def test_each_call_draws_its_own_noise():
    x = gr.input("x", (5,))
    model = gr.Graph({"y": x + gr.random.normal((5,))})
    ys = gr.stack([model.outputs["y"], model({"x": x})["y"], model({"x": x})["y"]])
    assert np.unique(run(gr.Graph({"ys": ys}), {"x": np.zeros(5)})["ys"]).size == 15


def test_each_step_of_a_scan_has_its_own_masks():
    model, xs = noisy(), gr.input("xs", (2, 8, 64))
    _, ys = gr.scan(lambda _, x: (None, model({"x": x})["y"]), None, xs)
    first, second = run(gr.Graph({"ys": ys}), {"xs": np.ones((2, 8, 64))})["ys"]
    assert 0.4 < (first == second).mean() < 0.6


@pytest.mark.parametrize("reloaded", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_batch_norm_takes_the_updates_of_its_calls_in_turn(nested, reloaded, tmp_path):
    x = gr.input("x", ("batch", 2, 2, 3))
    model = gr.Graph({"y": nn.BatchNorm("norm", 3, momentum=0.75)(x, training=True) * 3 + 1})
    if reloaded:
        gr.save(model, tmp_path / "model.onnx")
        model = gr.load(tmp_path / "model.onnx")
    a, b = gr.input("a", ("m", 2, 2, 3)), gr.input("b", ("n", 2, 2, 3))
    first = model({"x": a})["y"]
    second = model({"x": first if nested else b})["y"]
    graph = gr.Graph({"loss": gr.mean(second**3) + gr.mean(first**3)}, inputs=[a, b])
    feeds = {"a": data(4, 2, 2, 3) + 2, "b": data(5, 2, 2, 3) * 3}
    session = gr.compile(gr.training_step(graph, optim.SGD(0.1)), kernels="portable")
    session.run(feeds)

    in_turn = gr.compile(model, kernels="portable")
    y = in_turn.run({"x": feeds["a"]})["y"]
    in_turn.run({"x": y if nested else feeds["b"]})
    for name in ("norm/moving_mean", "norm/moving_variance"):
        np.testing.assert_allclose(session.state[name], in_turn.state[name], rtol=1e-4)


def test_sizes_that_depend_on_data_differ_between_calls(tmp_path):
    text = "g (float[n] x) => (int64[1, k] y) { y = NonZero(x) }"
    (tmp_path / "model.onnx").write_bytes(make_model(text).SerializeToString())
    model, a = gr.load(tmp_path / "model.onnx"), gr.input("a", (4,))
    means = [model({"x": x})["y"].astype("float32").mean() for x in (a, a - 1)]
    got = run(gr.Graph({"means": gr.stack(means)}), {"a": [1, 1, 1, 0]})
    np.testing.assert_allclose(got["means"], [1, 3])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (gr.input("a", (2, 5, 4)), "with a dict from input names"),
        ({}, "'x' .* was not given"),
        ({"z": gr.input("a", (2, 5, 4))}, "no input named 'z'"),
        ({"x": gr.input("a", (2, 5, 4), "float16")}, "must be f32"),
        ({"x": gr.input("a", (5, 4))}, "rank 2 instead of 3"),
        ({"x": gr.input("a", (2, 5, "width"))}, "axis 2 needs the size 4"),
    ],
)
def test_wrong_arguments_are_named(arguments, message):
    with pytest.raises(gr.GradirError, match=message):
        encoder()(arguments)


def chain():
    x = gr.input("x", ("batch", 4))
    first = (x @ gr.parameter("w", W)).named("first")
    second = gr.tanh(first).named("second")
    return gr.Graph({"y": second * first})


X = data(2, 4)
H = X @ W


@pytest.mark.parametrize(
    ("replacements", "expected"),
    [
        (lambda t: {"first": t("first") * 2}, np.tanh(2 * H) * 2 * H),
        (lambda t: {t("second"): t("second") + 1}, (np.tanh(H) + 1) * H),
        (
            lambda t: {"second": t("second") + 1, "first": t("first") * 2},
            (np.tanh(2 * H) + 1) * 2 * H,
        ),
        (lambda t: {"first": t("second")}, np.tanh(np.tanh(H)) * np.tanh(H)),
        (lambda t: {"w": -t("w")}, np.tanh(H) * H),
        (lambda t: {"w": W / 2}, np.tanh(H / 2) * H / 2),
        (lambda t: {"x": t("x") * 3}, np.tanh(3 * H) * 3 * H),
        (lambda t: {"y": t("first")[:, :1]}, H[:, :1]),
        (lambda t: {"w": t("w")[:, :2]}, (np.tanh(H) * H)[:, :2]),
    ],
)
def test_replace(replacements, expected):
    model = chain()
    changed = model.replace(replacements(model.tensor))
    np.testing.assert_allclose(evaluate(changed, {"x": X})["y"], expected, rtol=1e-5)
    np.testing.assert_allclose(evaluate(model, {"x": X})["y"], np.tanh(H) * H, rtol=1e-5)


def test_a_replacement_takes_the_name_and_what_is_unused_goes():
    model = chain()
    changed = model.replace({"first": model.tensor("first") * 2})
    first = evaluate(gr.Graph({"h": changed.tensor("first")}), {"x": X})["h"]
    np.testing.assert_allclose(first, 2 * H, rtol=1e-5)
    cut = model.replace({"x": gr.input("other", ("batch", 4)), "w": W})
    assert (list(cut.inputs), list(cut.state)) == (["other"], [])


def test_inputs_are_swapped_at_once():
    a, b = gr.input("a", ()), gr.input("b", ())
    swapped = gr.Graph({"y": a - b}).replace({a: b, b: a})
    assert evaluate(swapped, {"a": 1, "b": 3})["y"] == 2


def test_replace_refuses_what_would_be_wrong():
    model = encoder()
    with pytest.raises(gr.ShapeError, match="was built for"):
        model.replace({"hidden": model.tensor("hidden")[:, :2]})
    with pytest.raises(gr.GraphError, match="did you mean 'hidden'"):
        model.replace({"hiden": 0})
    with pytest.raises(gr.GraphError, match="not in this graph"):
        model.replace({encoder().tensor("hidden"): 0})
