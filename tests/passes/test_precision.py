"""The precision pass, and float16 on the CPU."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import gradir as gr
from gradir import nn, optim
from gradir.ir import Trait, evaluate
from gradir.ops.reduction import Sum
from gradir.passes import differentiate, mixed_precision, simplify
from tests.support.checks import assert_all_close, assert_close, run_exported


def run(graph, feeds):
    return gr.compile(graph, device="cpu", threads=1).run(feeds)


def run_saved(graph, feeds, path):
    gr.save(gr.optimize(graph, device="cpu"), path, device="cpu")
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    return dict(zip(graph.outputs, session.run(list(graph.outputs), feeds), strict=True))


def classifier():
    x, labels = gr.input("x", ("batch", 6, 5, 3)), gr.input("labels", ("batch",), "int64")
    h = nn.Conv2d("first", 3, 4, 3)(x)
    h = nn.relu(nn.BatchNorm("norm", 4)(h, training=True)).named("features")
    h = h + gr.tanh(nn.Conv2d("second", 4, 4, 3)(h))
    logits = nn.Dense("head", 120, 7)(h.reshape(-1, 120))
    loss = gr.mean(nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
    return gr.Graph({"loss": loss, "logits": logits})


FEEDS = {"x": np.float32(np.random.default_rng(0).normal(size=(3, 6, 5, 3))), "labels": [1, 6, 2]}


def types_of(graph, kind):
    return {node.outputs[0].dtype.name for node in graph.nodes if node.op.kind == kind}


def test_products_and_activations_are_float16_and_the_rest_float32():
    graph = classifier()
    mixed = mixed_precision(graph)
    for kind in ["Conv", "MatMul", "BatchNorm", "Relu", "Tanh"]:
        assert types_of(mixed, kind) == {"float16"}, kind
    for kind in ["Sum", "LogSoftmax", "Variable"]:
        assert types_of(mixed, kind) == {"float32"}, kind
    assert mixed.updates.keys() == graph.updates.keys()
    assert_all_close(run(mixed, FEEDS), run(graph, FEEDS), 3e-3)
    assert str(mixed_precision(mixed)) == str(mixed)


def test_a_step_sums_in_float32_and_multiplies_in_float16():
    step = simplify(gr.training_step(classifier(), optim.Adam(), precision="float16"))
    for node in step.nodes:
        if isinstance(node.op, Sum) or Trait.CONTRACTS in node.op.traits:
            assert (node.outputs[0].dtype == np.float16) == (Trait.CONTRACTS in node.op.traits)


def test_dropout_stays_in_float16():
    x = gr.input("x", (4, 6))
    graph = gr.Graph({"y": nn.dropout(nn.gelu(x @ np.eye(6)), rate=0.25) @ np.eye(6)})
    mixed, feeds = mixed_precision(graph), {"x": np.random.default_rng(0).normal(size=(4, 6))}
    assert types_of(mixed, "Gelu") == {"float16"}
    assert_all_close(run(mixed, feeds), run(graph, feeds), 2e-3)


def test_scopes_can_be_kept_in_float32():
    mixed = mixed_precision(classifier(), keep_float32="he*")
    assert (types_of(mixed, "MatMul"), types_of(mixed, "Conv")) == ({"float32"}, {"float16"})
    with pytest.raises(gr.OptionError, match="did you mean 'head'"):
        mixed_precision(classifier(), keep_float32=["heat"])
    with pytest.raises(gr.OptionError, match="precision must be one of"):
        gr.training_step(classifier(), optim.Adam(), precision="half")


@pytest.mark.parametrize(
    "between",
    [
        lambda h: (h + 1e5) - 1e5,
        lambda h: gr.where(h > 0, h, -1e9) * 1e-9 + h,
        lambda h: h * 1e6 * 1e-6,
        lambda h: gr.square(h * 300) / 9e4,
    ],
)
def test_what_float16_cannot_hold_stays_float32(between):
    x = gr.input("x", (1, 2))
    graph, feeds = gr.Graph({"y": between(x @ np.eye(2)) @ np.eye(2)}), {"x": [[1.0, -2.0]]}
    assert_all_close(evaluate(mixed_precision(graph), feeds), evaluate(graph, feeds), 1e-3)


@pytest.mark.parametrize("saved", [False, True])
def test_an_unscaled_small_gradient_becomes_zero(saved, tmp_path):
    x = gr.input("x", (1, 1))
    graph = gr.Graph({"y": (x @ [[1e4]]) @ [[1e-4]] * 1e-4})

    def gradient(**options):
        both, feeds = differentiate(graph, "y", "x", **options), {"x": np.ones((1, 1), np.float32)}
        return (run_saved(both, feeds, tmp_path / "m.onnx") if saved else run(both, feeds))[
            "x_grad"
        ]

    assert_close(gradient(), [[1e-4]])
    assert gradient(precision="float16", loss_scale="none") == 0
    assert_close(gradient(precision="float16", loss_scale="adaptive"), [[1e-4]], 2e-3)


def test_random_float16_programs_are_bit_equal_to_numpy():
    rng = np.random.default_rng(0)
    steps = [gr.add, gr.subtract, gr.multiply, gr.divide, lambda a, b: gr.where(a < b, a.T, -b)]
    for _ in range(10):
        feeds = {
            k: np.float16(rng.normal(size=(4, 4)) * 10.0 ** rng.integers(-4, 3)) for k in "abc"
        }
        made = [gr.input(name, (4, 4), "float16") for name in feeds]
        for step in rng.choice(steps, 10):
            made.append(step(made[-1], made[rng.integers(len(made))]))
        graph = gr.Graph({"y": made[-1], "wide": made[7].astype("float32")}, inputs=made[:3])
        assert_all_close(run_exported(graph, feeds), evaluate(graph, feeds), 0)


def test_float16_is_real_inside_a_body():
    x = gr.input("x", (), "float16")
    graph = gr.Graph({"y": gr.cond(x > 0, lambda: x * x * 1e4, lambda: x)})
    assert run(graph, {"x": np.float16(1e-4)})["y"] == 0


def test_a_cuda_file_has_native_float16_ops(tmp_path):
    gr.save(mixed_precision(classifier()), tmp_path / "m.onnx", device="cuda")
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "m.onnx")).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    products = [node for node in graph.node if node.op_type in ("Conv", "MatMul")]
    assert [types[node.output[0]] for node in products] == [onnx.TensorProto.FLOAT16] * 3


def test_float16_parameters_get_float32_masters():
    x, w = gr.input("x", (1, 1), "float16"), gr.parameter("w", [[1.0]], "float16")
    graph = gr.Graph({"loss": gr.sum(x @ w)})
    session = gr.compile(gr.training_step(graph, optim.SGD(1e-5), precision="float16"))
    session.run({"x": np.ones((1, 1), np.float16)})
    assert session.state["w"] == np.float32(1) - np.float32(1e-5)


def test_an_imported_model_trains_in_float16_and_so_does_its_saved_step(tmp_path):
    gr.save(classifier(), tmp_path / "model.onnx", device="cpu")
    graph = gr.load(tmp_path / "model.onnx")
    options = {"precision": "float16", "loss_scale": gr.passes.AdaptiveScale(interval=2)}
    gr.save(
        gr.training_step(graph, optim.SGD(0.01), **options), tmp_path / "step.onnx", device="cpu"
    )
    sessions = [
        gr.compile(step, device="cpu", threads=1)
        for step in [gr.training_step(graph, optim.SGD(0.01)), gr.load(tmp_path / "step.onnx")]
    ]
    exact, found = ([session.run(FEEDS)["loss"] for _ in range(3)] for session in sessions)
    assert exact[2] < exact[0] * 0.8 and found != exact
    assert_close(found, exact, 3e-3)
    assert "Cond" not in str(sessions[1].optimized({"batch": 3}))
