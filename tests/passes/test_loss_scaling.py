"""Gradients in float16 under each kind of scaling, against float64."""

import numpy as np
import pytest

import gradir as gr
from gradir import nn
from gradir.ir import evaluate
from gradir.ir.registry import registered_gradients
from gradir.ops.convolution import Conv, ConvFilterGradient, ConvInputGradient
from gradir.ops.window import Window
from gradir.passes import AdaptiveScale, StaticScale, differentiate, plot_loss_scales
from tests.support.checks import assert_close
from tests.support.sigmoid_network import DEPTH, FEEDS, errors, float16_graph, sigmoid_network


def run(graph, feeds):
    return gr.compile(graph, device="cpu", threads=1).run(feeds)


@pytest.mark.parametrize("has_skips", [False, True])
def test_adaptive_scaling_gets_every_layer_right(has_skips):
    assert errors(run(float16_graph("adaptive", has_skips), FEEDS), has_skips).max() < 0.02


@pytest.mark.parametrize("has_skips", [False, True])
def test_no_static_scale_gets_every_layer_right(has_skips):
    # Dynamic scaling has its scale as state, so one session serves them all.
    graph = sigmoid_network("float32", has_skips)
    rate = 2.0**60  # the update then dwarfs the weight, and gives the gradient back
    step = gr.training_step(graph, gr.optim.SGD(rate), precision="float16", loss_scale="dynamic")
    session = gr.compile(step, device="cpu", threads=1)
    best = 0
    with pytest.warns(RuntimeWarning, match="skipped"):
        for exponent in range(40):
            session.load_state({**graph.state, "loss_scale.scale": 2.0**exponent})
            session.run(FEEDS)
            after = session.state
            found = {f"{k}_grad": (w - after[k]) / np.float32(rate) for k, w in graph.state.items()}
            best = max(best, (errors(found, has_skips) < 0.02).sum())
    assert 12 <= best < DEPTH


@pytest.mark.parametrize(
    "options",
    [
        AdaptiveScale(method="element_wise_range"),
        AdaptiveScale(method="abs_range"),
        AdaptiveScale(1024, method="fixed", factor=4),
        AdaptiveScale(power_of_two=False, cast="lognormal"),
    ],
    ids=["element_wise_range", "abs_range", "fixed", "unrounded"],
)
def test_branches_of_unequal_scale_are_merged_under_every_method(options):
    assert errors(run(float16_graph(options, True), FEEDS), True).max() < 0.02


def layer_values(found, measure):
    return np.array([found[f"diagnostics/layer_{index}/{measure}"] for index in range(DEPTH)])


def test_diagnostics_show_where_a_scale_fails(tmp_path):
    found = run(float16_graph(StaticScale(2.0**28, diagnostics=True)), FEEDS)
    assert (layer_values(found, "scale") == 2.0**28).all()
    underflow, overflow = layer_values(found, "underflow"), layer_values(found, "overflow")
    assert underflow[0] > 0.9 and underflow[-1] == 0
    assert overflow[0] == 0 and overflow[-1] > 0.1

    found = run(float16_graph(AdaptiveScale(diagnostics=True)), FEEDS)
    assert layer_values(found, "underflow").max() < 1e-3
    assert layer_values(found, "overflow").max() == 0
    assert layer_values(found, "scale")[0] > 2.0**50
    plot_loss_scales(found, tmp_path / "scales.svg")
    assert "layer_23" in (tmp_path / "scales.svg").read_text()
    with pytest.raises(gr.OptionError, match="no diagnostics"):
        plot_loss_scales({"loss": 1.0}, tmp_path / "scales.png")


def test_caps_and_overrides_apply_to_their_layers():
    overrides = {"layer_2?": {"method": "fixed", "factor": 3}, "layer_20": {"factor": 5}}
    options = AdaptiveScale(overrides=overrides, max_factor=8, max_scale=2**30, diagnostics=True)
    scales = layer_values(evaluate(float16_graph(options), FEEDS), "scale")
    assert list(scales[19:]) == [135, 27, 9, 3, 1]
    assert (scales[:-1] / scales[1:]).max() == 8
    assert 2**29 < scales.max() <= 2**30


WINDOW = Window((3, 2), (2, 1), (1, 2), ((1, 1), (1, 1)))
PRODUCTS = {
    "batched": (lambda a, b: a @ b.transpose(0, 1, 3, 2), (2, 1, 5, 4), (1, 3, 6, 4)),
    "convolution": (Conv(WINDOW, 2), (2, 4, 7, 5), (6, 2, 3, 2)),
    "transposed": (ConvInputGradient(WINDOW, 2, (7, 5)), (2, 6, 4, 5), (6, 2, 3, 2)),
    "filter": (ConvFilterGradient(WINDOW, 1), (2, 4, 7, 5), (2, 6, 4, 5)),
}


@pytest.mark.parametrize("method", ["approx_range", "element_wise_range"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_both_operands_of_every_product_are_scaled(name, method):
    build, *shapes = PRODUCTS[name]
    rng = np.random.default_rng(0)
    feeds = {k: np.float32(rng.normal(size=s) * 1e-3) for k, s in zip("ab", shapes, strict=True)}
    y = build(gr.input("a", shapes[0]), gr.input("b", shapes[1]))
    graph = gr.Graph({"y": y * np.float32(rng.normal(size=y.shape) * 1e-9)})
    exact = evaluate(differentiate(graph, "y", ["a", "b"]), feeds)
    options = {"precision": "float16", "loss_scale": AdaptiveScale(method=method)}
    found = run(differentiate(graph, "y", ["a", "b"], **options), feeds)
    for name in ["a_grad", "b_grad"]:
        assert_close(found[name], exact[name], 3e-3)


def test_sums_over_the_batch_do_not_overflow_behind_a_confident_softmax():
    # A wide spread of magnitudes makes the lognormal cast fill the range.
    rng = np.random.default_rng(0)
    x = gr.input("x", (4096, 6))
    with gr.scope("hidden"):
        h = nn.relu(x @ gr.parameter("w", rng.normal(size=(6, 8))) + gr.parameter("b", np.ones(8)))
    logits = h @ gr.parameter("v", rng.normal(size=(8, 5)) * 3)
    losses = nn.sparse_softmax_cross_entropy_with_logits(np.zeros(4096, int), logits)
    graph, feeds = gr.Graph({"loss": gr.mean(losses)}), {"x": rng.normal(1, size=(4096, 6))}
    exact = run(differentiate(graph, "loss", ["w", "b", "v"]), feeds)
    options = {"precision": "float16", "loss_scale": AdaptiveScale(diagnostics=True)}
    found = run(differentiate(graph, "loss", ["w", "b", "v"], **options), feeds)
    assert found["diagnostics/MatMul/scale"] == 2**24
    for name in ["w_grad", "b_grad", "v_grad"]:
        assert_close(found[name], exact[name], 3e-3)
    options["loss_scale"] = AdaptiveScale(cast="normal", diagnostics=True)
    found = run(differentiate(graph, "loss", "v", **options), feeds)
    assert found["diagnostics/MatMul/scale"] < 2**12


@pytest.mark.parametrize("loss_scale", [4096, "adaptive"])
def test_a_custom_rule_sees_the_true_gradient(loss_scale):
    class Clipped(gr.Op):
        def infer(self, x):
            return x

        def evaluate(self, x):
            return x

    @gr.register_gradient(Clipped)
    def _clip(op, g, y, x):
        assert g.dtype == np.float32
        return (gr.clip(g, -3e-4, 3e-4),)

    x = gr.input("x", (1, 2))
    y = Clipped()(x @ np.eye(2)) @ np.diag([1, 8])
    graph = gr.Graph({"y": y * 1e-4})
    graph = differentiate(graph, "y", "x", precision="float16", loss_scale=loss_scale)
    assert_close(evaluate(graph, {"x": np.ones((1, 2))})["x_grad"], [[1e-4, 3e-4]], 1e-3)


@pytest.mark.parametrize(("linear", "expected"), [(True, 1e-9), (False, 0)])
def test_a_rule_that_is_declared_linear_gets_the_scaled_gradient(linear, expected):
    class Passed(gr.Op):
        def infer(self, x):
            return x

        def evaluate(self, x):
            return x

    gr.register_gradient(Passed, linear=linear)(lambda op, g, y, x: (g,))
    x = gr.input("x", (1,))
    y = Passed()(x.astype("float16")).astype("float32") * 1e-9  # below the least float16
    graph = differentiate(gr.Graph({"y": y}), "y", "x", loss_scale=2.0**24)
    assert evaluate(graph, {"x": [1]})["x_grad"][0] == pytest.approx(expected, rel=1e-3)


def test_our_own_rules_are_declared_linear_unless_their_bodies_may_hold_a_users_rule():
    ours = {k: v for k, v in registered_gradients().items() if k.__module__.startswith("gradir.")}
    undeclared = {kind.__name__ for kind, rule in ours.items() if not rule.linear}
    assert undeclared == {"Cond", "Scan", "While", "BindSize", "CustomGradient"}


def test_gradients_by_inner_tensors_and_outputs_are_whole():
    rng = np.random.default_rng(0)
    x = gr.input("x", ("batch", 4))
    first = gr.tanh(x @ rng.normal(size=(4, 5))).named("first")
    second = gr.tanh(first @ rng.normal(size=(5, 5)))
    y = (second @ rng.normal(size=(5, 5)) + gr.exp(first) + gr.exp(second)) * 1e-7
    graph = gr.Graph({"second": second, "y": y})
    feeds = {"x": rng.normal(size=(3, 4)), "y_grad": rng.normal(size=(3, 5))}
    exact, found = (
        run(differentiate(graph, "y", ["first", "second"], cotangent=True, precision=p), feeds)
        for p in ["float32", "float16"]
    )
    for name in exact:
        assert found[name].dtype == np.float32
        assert_close(found[name], exact[name], 5e-3)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: "fast", "must be 'none', a number"),
        (lambda: 0, "above 0"),
        (lambda: "nan", "above 0"),
        (lambda: "dynamic", "needs a training step"),
        (lambda: AdaptiveScale(method="range"), "method must be one of"),
        (lambda: AdaptiveScale(u_min=1e4), "u_min must be above 0 and below 4096"),
        (lambda: AdaptiveScale(interval=0), "interval must be a positive integer"),
        (lambda: AdaptiveScale(overrides={"layer_1": "fixed"}), "overrides cannot be"),
        (lambda: AdaptiveScale(overrides={"layer_1": {"interval": 2}}), "cannot set 'interval'"),
        (lambda: AdaptiveScale(overrides={"layer1": {"factor": 2}}), "did you mean 'layer_1'"),
        (lambda: gr.passes.DynamicScale(0.5), "below min_scale"),
    ],
)
def test_bad_options_are_refused_with_the_cause(build, message):
    with pytest.raises(gr.OptionError, match=message):
        float16_graph(build())
