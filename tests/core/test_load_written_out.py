"""Functions that a file writes out in pieces come back whole, and their pieces keep their names."""

import numpy as np
import onnx
import pytest

import gradir as gr
from gradir import passes
from gradir.ir import evaluate
from gradir.tools.commands.objective import with_loss
from tests.support.checks import assert_close
from tests.support.onnx_models import make_model, run_in_onnxruntime

EXTREME = np.float32([[-120, -30, 0, 25, 110], [-20, 0.5, 0, 2, -1], [95, 96, 97, 90, 94]])
WEIGHTS = np.sin(np.arange(1, 16)).reshape(3, 5)
SHIFT = "m = ReduceMax<axes=[1]>(x) d = Sub(x, m) e = Exp(d)"
FOLDED = "a = Abs(x) b = Neg(a) e = Exp(b) s = Add(e, one) tail = Log(s)"
CENTER = "m = ReduceMean<axes=[1]>(x) d = Sub(x, m) q = Pow(d, two) v = ReduceMean<axes=[1]>(q)"
LAYER_NORM = f"{CENTER} e = Add(v, eps) s = Sqrt(e) y = Div(d, s)"


def log_softmax(x):
    return x - np.logaddexp.reduce(x, 1, keepdims=True)


def softmax(x):
    return np.exp(log_softmax(x))


def softplus(x):
    return np.logaddexp(0, x)


def log_sigmoid(x):
    return -softplus(-x)


def layer_norm(x):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.001)


FORMS = {
    "softmax": ("e = Exp(x) s = ReduceSum(e, axes) y = Div(e, s)", softmax),
    "shifted softmax": (f"{SHIFT} s = ReduceSum(e, axes) r = Reciprocal(s) y = Mul(r, e)", softmax),
    "softmax with an expanded sum": (
        "e = Exp(x) s = ReduceSum<keepdims=0>(e, axes) u = Unsqueeze(s, axes) n = Shape(x) "
        "b = Expand(u, n) y = Div(e, b)",
        softmax,
    ),
    "log of softmax": ("p = Softmax(x) y = Log(p)", log_softmax),
    "log of written softmax": (
        f"{SHIFT} s = ReduceSum(e, axes) p = Div(e, s) y = Log(p)",
        log_softmax,
    ),
    "log of picked softmax": (
        "p = Softmax(x) q = Gather<axis=1>(p, order) y = Log(q)",
        lambda x: log_softmax(x)[:, ::-1],
    ),
    "log-softmax": ("e = Exp(x) s = ReduceSum(e, axes) l = Log(s) y = Sub(x, l)", log_softmax),
    "log-add-exp": (
        "a = Exp(x) h = Div(x, two) b = Exp(h) s = Add(a, b) y = Log(s)",
        lambda x: np.logaddexp(x, x / 2),
    ),
    "log-sigmoid": ("s = Sigmoid(x) y = Log(s)", log_sigmoid),
    "log of written sigmoid": (
        "n = Neg(x) e = Exp(n) s = Add(one, e) p = Reciprocal(s) y = Log(p)",
        log_sigmoid,
    ),
    "sigmoid": ("e = Exp(x) s = Add(one, e) y = Div(e, s)", lambda x: np.exp(log_sigmoid(x))),
    "folded log-sigmoid": (f"{FOLDED} low = Min(zero, x) y = Sub(low, tail)", log_sigmoid),
    "binary cross-entropy": (
        "p = Sigmoid(x) q = Sub(one, p) a = Log(p) b = Log(q) c = Mul(a, two) y = Add(c, b)",
        lambda x: 2 * log_sigmoid(x) + log_sigmoid(-x),
    ),
    "folded binary cross-entropy": (
        f"{FOLDED} r = Relu(x) t = Div(x, two) c = Sub(r, t) y = Add(c, tail)",
        lambda x: softplus(x) - x / 2,
    ),
    "softplus": ("e = Exp(x) s = Add(e, one) y = Log(s)", softplus),
    "layer norm": (LAYER_NORM, layer_norm),
}


def load(folder, body, dtype="float32", result="[n, 5]"):
    name = {"float32": "float", "float16": "float16"}[dtype]
    model = make_model(
        f"g ({name}[n, 5] x) => ({name}{result} y) {{ {body} }}",
        17,
        axes=[1],
        order=[4, 3, 2, 1, 0],
    )
    for key, value in {"zero": 0, "one": 1, "two": 2, "eps": 0.001}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(value, dtype), key))
    onnx.save(model, folder / "model.onnx")
    return gr.load(folder / "model.onnx")


def slopes(function, x):
    steps = np.eye(x.size).reshape(-1, *x.shape) * 1e-5
    changes = [((function(x + step) - function(x - step)) * WEIGHTS).sum() for step in steps]
    return np.reshape(changes, x.shape) / 2e-5


def with_gradient(graph, name="x"):
    graph = graph.with_sizes({"n": 3})
    y = graph.outputs["y"]
    return gr.Graph({"y": y, "dx": gr.gradients(y, graph.tensor(name), WEIGHTS[:, : y.shape[1]])})


@pytest.mark.parametrize("kernels", ["portable", "generated"])
@pytest.mark.parametrize("form", FORMS)
def test_values_and_gradients_are_right_where_the_pieces_overflow(form, kernels, tmp_path):
    body, function = FORMS[form]
    graph = with_gradient(load(tmp_path, body))
    found = gr.compile(graph, device="cpu", kernels=kernels).run({"x": EXTREME})
    assert_close(found["y"], function(np.float64(EXTREME)))
    assert_close(found["dx"], slopes(function, np.float64(EXTREME)))


def test_a_standard_deviation_of_equal_values_has_a_gradient_of_zero(tmp_path):
    graph = load(tmp_path, f"{CENTER} u = Mul(v, two) y = Sqrt(u)", result="[n, 1]")
    x = np.float32([[3] * 5, [1, 2, 3, 4, 5], [0] * 5])
    found = gr.compile(with_gradient(graph)).run({"x": x})
    assert_close(found["y"], [[0.0], [2], [0]])
    assert_close(found["dx"], (x - x.mean(1, keepdims=True)) * 0.2 * WEIGHTS[:, :1])


def test_a_sum_over_another_axis_is_no_softmax(tmp_path):
    graph = load(tmp_path, "e = Exp(x) s = ReduceSum<keepdims=0>(e, axes) y = Div(e, s)")
    feeds = {"x": np.random.default_rng(0).normal(size=(5, 5)).astype("float32")}
    expected = run_in_onnxruntime(str(tmp_path / "model.onnx"), feeds)
    assert_close(gr.compile(graph).run(feeds)["y"], expected["y"])


def test_a_piece_keeps_its_name_its_value_and_its_gradient(tmp_path):
    graph, x = load(tmp_path, FORMS["log of written softmax"][0]), np.float32(WEIGHTS)
    p = softmax(x)
    assert_close(evaluate(gr.Graph({"p": graph.tensor("p")}), {"x": x})["p"], p)
    assert_close(gr.compile(with_gradient(graph, "p")).run({"x": x})["dx"], WEIGHTS / p)
    found = gr.compile(passes.differentiate(graph, "y", ["x", "p", "s"])).run({"x": x})
    assert_close(found["p_grad"], 1 / p)
    assert_close(found["s_grad"], -5 * p.max(1, keepdims=True))
    assert_close(found["x_grad"], 1 - 5 * p)


def test_a_saved_file_has_the_stable_form_alone(tmp_path):
    gr.save(load(tmp_path, FORMS["shifted softmax"][0]), tmp_path / "saved.onnx")
    assert [node.op_type for node in onnx.load(tmp_path / "saved.onnx").graph.node] == ["Softmax"]


def test_a_written_out_softmax_gets_no_second_one_in_the_loss(tmp_path):
    graph = with_loss(load(tmp_path, FORMS["shifted softmax"][0]), "cross-entropy", None, None)
    labels = np.array([4, 1, 2])
    found = gr.compile(graph).run({"x": EXTREME, "labels": labels})
    assert_close(found["loss"], -log_softmax(np.float64(EXTREME))[range(3), labels].mean())


SHIFTED_POWERS = "m = ReduceMax<axes=[1]>(x) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, axes)"


@pytest.mark.parametrize(
    "body",
    [
        f"{SHIFTED_POWERS} t = Add(s, eps) y = Div(e, t)",
        f"{SHIFTED_POWERS} t = Add(eps, s) r = Reciprocal(t) y = Mul(e, r)",
        f"{SHIFTED_POWERS} t = Clip(s, eps) y = Div(e, t)",
        "e = Exp(x) s = ReduceSum(e, axes) t = Max(s, eps) y = Div(e, t)",
        "p = Softmax(x) y = Add(p, eps)",
        "p = Softmax(x) y = Clip(p, eps, one)",
    ],
)
def test_nor_does_one_with_an_epsilon(body, tmp_path):
    graph, labels = with_loss(load(tmp_path, body), "cross-entropy", None, None), [4, 1, 2]
    found = evaluate(graph, {"x": EXTREME, "labels": labels})
    assert_close(found["loss"], -log_softmax(np.float64(EXTREME))[range(3), labels].mean())


def test_a_sum_with_one_added_is_no_softmax(tmp_path):
    graph = load(tmp_path, "e = Exp(x) s = ReduceSum(e, axes) t = Add(s, one) y = Div(e, t)")
    x, labels = np.float32(WEIGHTS), [4, 1, 2]
    scores = np.exp(x) / (np.exp(x).sum(1, keepdims=True) + 1)
    found = evaluate(with_loss(graph, "cross-entropy", None, None), {"x": x, "labels": labels})
    assert_close(found["loss"], -log_softmax(scores)[range(3), labels].mean())


RMS_NORM = "q = Mul(x, x) v = ReduceMean<axes=[1]>(q) e = Add(v, eps) s = Sqrt(e) y = Div(x, s)"


@pytest.mark.parametrize("body", [LAYER_NORM, RMS_NORM], ids=["layer", "rms"])
def test_a_float16_norm_squares_in_float32(body, tmp_path):
    """NumPy rounds every op, as a GPU does."""
    graph, x = load(tmp_path, body, "float16"), np.float16(WEIGHTS * 3000)
    expected = run_in_onnxruntime(str(tmp_path / "model.onnx"), {"x": x})["y"]
    assert_close(evaluate(graph, {"x": x})["y"], expected, 2e-3)


def test_a_float16_file_has_the_range_on_the_cpu_that_onnxruntime_gives_it(tmp_path):
    body = "q = Mul(x, x) c = Mul(q, x) m = ReduceMean<axes=[1]>(q) y = Div(c, m)"
    graph, feeds = load(tmp_path, body, "float16"), {"x": np.float16(WEIGHTS * 3000)}
    expected = run_in_onnxruntime(str(tmp_path / "model.onnx"), feeds)["y"]
    assert np.isfinite(expected).all()
    gr.save(graph, tmp_path / "plain.onnx", device="cpu")
    gr.save(gr.optimize(graph, device="cpu"), tmp_path / "optimized.onnx")
    for name in "plain.onnx", "optimized.onnx":
        assert_close(run_in_onnxruntime(str(tmp_path / name), feeds)["y"], expected, 2e-3)
    for kernels in "portable", "generated":
        found = gr.compile(graph, device="cpu", kernels=kernels).run(feeds)["y"]
        assert_close(found, expected, 2e-3)


def test_float16_weights_are_trained_in_float32():
    w, frozen = (gr.parameter(name, [0.5, 0.5], "float16") for name in ("w", "frozen"))
    graph = gr.Graph({"loss": gr.sum(w * frozen).astype("float32"), "w": w})
    session = gr.compile(gr.training_step(graph, gr.optim.SGD(4e-5), frozen="frozen"))
    for _ in range(100):
        session.run({})
    assert_close(session.state["w"], [0.498, 0.498])
    assert session.state["frozen"].dtype == "float16"
    assert_close(graph.with_state(session.state).state["w"], np.float16([0.498, 0.498]))
