"""Attention stays whole with its gradient, and is recognised where it is written out."""

import numpy as np
import pytest

import gradir as gr
from gradir import nn, optim
from gradir.ir import evaluate
from gradir.onnx.importer.model import import_model
from gradir.ops.attention import Attention
from gradir.passes import differentiate, mixed_precision
from gradir.passes.attention import recognize_attention
from gradir.passes.expansion import expand_for_onnx
from tests.support.checks import assert_all_close, assert_close
from tests.support.onnx_models import make_model

SHAPES = {"q": (2, 3, 5, 4), "k": (2, 3, 6, 4), "v": (2, 3, 6, 2), "bias": (3, 5, 6)}
LOWEST = float(np.finfo("float32").min)
TRIANGLE = np.tri(5, 6, dtype=bool)


def count(graph, kind):
    return sum(node.op.kind == kind for node in graph.nodes)


def feeds_of(graph):
    """One query may look nowhere."""
    rng = np.random.default_rng(0)
    mask = (rng.random((2, 1, 5, 6)) < 0.6) | (np.arange(6) == 2)
    mask[1, 0, 3] = False
    return {
        name: mask if name == "mask" else rng.normal(size=x.shape).astype(x.dtype)
        for name, x in graph.inputs.items()
    }


def written_out(scores_of, probabilities_of=nn.softmax, dtype="float64"):
    q, k, v, bias = (gr.input(name, shape, dtype) for name, shape in SHAPES.items())
    mask = gr.input("mask", (2, 1, 5, 6), "bool")
    scores = scores_of(q, gr.swapaxes(k, -1, -2).named("keys"), bias, mask).named("scores")
    return gr.Graph({"y": probabilities_of(scores) @ v})


def assert_keeps_gradients(graph, wrt, whole):
    """The reference is the sweep over the ops as they were written."""
    found = differentiate(graph, "y", wrt, cotangent=True)
    assert count(found, "Attention") == count(found, "AttentionGradient") == whole
    assert count(found, "Softmax") == 1 - whole
    y, xs = graph.outputs["y"], [graph.tensor(name) for name in wrt]
    plain = gr.gradients(y, xs, gr.input("y_grad", y.shape, y.dtype))
    expected = gr.Graph({"y": y, **{f"{k}_grad": dx for k, dx in zip(wrt, plain, strict=True)}})
    feeds = feeds_of(found)
    results = evaluate(found, feeds)
    assert all(np.isfinite(value).all() for value in results.values())
    assert_all_close(results, evaluate(expected, feeds), 1e-12 if y.dtype == "float64" else 1e-5)
    return found


def floats(graph):
    return [name for name, x in graph.inputs.items() if x.type.is_float]


RECOGNISED = {
    "plain": lambda q, kt, bias, mask: q @ kt,
    "scale on q": lambda q, kt, bias, mask: (q / 2) @ kt + bias,
    "scale on k": lambda q, kt, bias, mask: bias + q @ (0.3 * kt),
    "scale on both": lambda q, kt, bias, mask: (
        (q * 0.7) @ (kt * gr.sqrt(gr.constant(0.5, q.dtype)))
    ),
    "scale on the scores": lambda q, kt, bias, mask: q @ kt / 3 * 2 + bias,
    "negative scale on q": lambda q, kt, bias, mask: (q * -0.5) @ kt,
    "two biases": lambda q, kt, bias, mask: q @ kt + bias + gr.where(mask, 0, -3.0).astype(q.dtype),
    "filled": lambda q, kt, bias, mask: gr.where(mask, q @ kt * 0.5, LOWEST),
    "filled where true": lambda q, kt, bias, mask: gr.where(~mask, -1e4, q @ kt),
    "biased and filled": lambda q, kt, bias, mask: gr.where(TRIANGLE, q @ kt + bias, -np.inf),
    "a product as the bias": lambda q, kt, bias, mask: q @ kt + gr.sin(q) @ kt,
    "transposed flat": lambda q, kt, bias, mask: (
        q @ gr.swapaxes(kt.inputs[0].reshape(6, 6, 4), 1, 2).reshape(2, 3, 4, 6)
    ),
}
LEFT = {
    "a mild fill": lambda q, kt, bias, mask: gr.where(mask, q @ kt, -2),
    "a fill that a bias can tie": lambda q, kt, bias, mask: gr.where(mask, q @ kt, -1e9) + bias,
    "a scaled bias": lambda q, kt, bias, mask: (q @ kt + bias) * 0.5,
    "a reciprocal": lambda q, kt, bias, mask: 0.01 / (q @ kt),
    "capped": lambda q, kt, bias, mask: gr.tanh(q @ kt),
    "doubled": lambda q, kt, bias, mask: (s := q @ kt) + s,
    "masked by themselves": lambda q, kt, bias, mask: gr.where((s := q @ kt) > 0, s, -1e9),
}


@pytest.mark.parametrize("name", RECOGNISED | LEFT)
def test_written_out_attention_keeps_its_gradients(name):
    graph = written_out((RECOGNISED | LEFT)[name])
    assert_keeps_gradients(graph, floats(graph), whole=name in RECOGNISED)


@pytest.mark.parametrize(
    "probabilities_of",
    [
        lambda scores: nn.softmax(scores, 2),
        lambda scores: (p := nn.softmax(scores)) * p,
        lambda scores: nn.softmax(scores.astype("float32")).astype("float64"),
    ],
)
def test_other_probabilities_are_left(probabilities_of):
    graph = written_out(RECOGNISED["plain"], probabilities_of)
    assert recognize_attention(graph).nodes == graph.nodes


def test_a_float32_softmax_of_halves_is_recognised():
    def wide_softmax(scores):
        return nn.softmax(scores.astype("float32")).astype("float16")

    graph = written_out(RECOGNISED["scale on q"], wide_softmax, "float16")
    whole, feeds = recognize_attention(graph), feeds_of(graph)
    assert count(whole, "Attention") == 1
    assert_all_close(evaluate(whole, feeds), evaluate(graph, feeds), 2e-3)


@pytest.mark.parametrize(("inner", "whole"), [("scores", False), ("keys", True)])
def test_a_gradient_by_an_inner_tensor_is_still_found(inner, whole):
    assert_keeps_gradients(written_out(RECOGNISED["scale on k"]), ["q", inner], whole)


def test_scores_that_are_an_output_stay():
    graph = written_out(RECOGNISED["plain"])
    graph = graph.replace(outputs={**graph.outputs, "also": graph.tensor("scores") * 2})
    assert not count(recognize_attention(graph), "Attention")


@pytest.mark.parametrize(("mask", "causal"), [(TRIANGLE, True), (np.tri(5, 6, 1) > 0, False)])
def test_a_constant_triangle_is_causal(mask, causal):
    graph = written_out(lambda q, kt, *_: gr.where(mask, q @ kt, LOWEST))
    found = assert_keeps_gradients(graph, floats(graph), whole=True)
    (node,) = (node for node in found.nodes if isinstance(node.op, Attention))
    assert (node.op.causal, len(node.inputs)) == (causal, 3 if causal else 4)


def imported(body, opset, **initializers):
    inputs = [f"float{list(shape)} {name}" for name, shape in SHAPES.items() if name in body]
    inputs += ["bool[2, 1, 5, 6] mask"] * ("mask" in body)
    text = f"g ({', '.join(inputs)}) => (y) {{ {body} }}"
    return import_model(make_model(text, opset, **initializers))


@pytest.mark.parametrize("opset", [23, 24])
@pytest.mark.parametrize(
    "call",
    ["(q, k, v)", "<is_causal=1>(q, k, v)", "<scale=0.3>(q, k, v, mask)", "(q, k, v, bias)"],
)
def test_onnx_attention_is_recognised(call, opset):
    graph = imported(f"y = Attention{call}", opset)
    assert_keeps_gradients(graph, floats(graph), whole=True)


def test_pytorchs_blanking_of_masked_rows_is_recognised():
    body = """t = Transpose<perm=[0, 1, 3, 2]>(k) a = Mul(q, root) b = Mul(t, root) s = MatMul(a, b)
        m = Where(mask, zero, never) x = Add(s, m) p = Softmax<axis=-1>(x) nan = IsNaN(p)
        safe = Where(nan, zero, p) y = MatMul(safe, v)"""
    graph = imported(body, 17, root=0.7, zero=0.0, never=-np.inf)
    found = assert_keeps_gradients(graph, floats(graph), whole=True)
    assert not evaluate(found, feeds_of(found))["y"][1, :, 3].any()


def test_a_training_step_recognises_it_too():
    graph = written_out(lambda q, kt, *_: (q * gr.parameter("w", np.ones(4), q.dtype)) @ kt)
    step = gr.training_step(gr.Graph({"loss": gr.sum(graph.outputs["y"])}), optim.SGD(0.1))
    assert count(step, "AttentionGradient") == 1


def self_attention(length=8, gain=1.0):
    x = gr.input("x", (2, length, 16))
    y = nn.MultiHeadAttention("heads", 16, 2, seed=0)(x * gain, training=True, causal=True)
    return gr.Graph({"loss": gr.mean(gr.sin(y + x)) * 1e-5})


def test_the_expansion_computes_the_probabilities_once(tmp_path):
    step = gr.training_step(self_attention(), optim.SGD(0.1))
    expanded = expand_for_onnx(step)
    assert (count(expanded, "Softmax"), count(expanded, "Log")) == (1, 0)
    assert count(expanded, "MatMul") == count(step, "MatMul") + 6
    gr.save(step, tmp_path / "step.onnx", device="cpu")
    assert count(gr.load(tmp_path / "step.onnx"), "Softmax") == 1


def test_mixed_precision_multiplies_halves_and_leaves_the_mask_and_the_softmax_wide():
    q, k, v, bias = (gr.input(name, shape) for name, shape in SHAPES.items())
    graph = gr.Graph({"y": nn.attention(q, k, v, mask=bias * 1e6)})
    mixed, feeds = mixed_precision(graph), feeds_of(graph)
    types = {n.op.kind: n.outputs[0].dtype.name for n in expand_for_onnx(mixed).nodes}
    assert (types["MatMul"], types["Softmax"]) == ("float16", "float32")
    assert_all_close(evaluate(mixed, feeds), evaluate(graph, feeds), 2e-3)


@pytest.mark.parametrize("gain", [1, 0.02])
def test_adaptive_scaling_keeps_the_small_gradients_of_long_rows(gain):
    graph = self_attention(256, gain)
    halved = differentiate(graph, "loss", "*kernel", precision="float16")
    assert count(halved, "AttentionGradient") == 1
    feeds = feeds_of(graph)
    found = evaluate(halved, feeds)
    for name, expected in evaluate(differentiate(graph, "loss", "*kernel"), feeds).items():
        assert_close(found[name], expected, 4e-3, name)


def test_a_named_number_of_features_scales_the_scores():
    q, k = gr.input("q", (3, "d")), gr.input("k", (4, "d"))
    rng = np.random.default_rng(0)
    feeds = {"q": rng.normal(size=(3, 9)), "k": rng.normal(size=(4, 9))}
    weights = np.exp(feeds["q"] @ feeds["k"].T / 3)
    expected = weights / weights.sum(1, keepdims=True) @ feeds["k"]
    assert_close(evaluate(gr.Graph({"y": nn.attention(q, k, k)}), feeds)["y"], expected)
