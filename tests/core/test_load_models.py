"""Foreign models as a whole: weights, names, functions, opaque ops and the forms of a file."""

import numpy as np
import onnx
import pytest

import gradir as gr
from gradir import optim
from gradir.ir import evaluate
from gradir.onnx import Opaque, import_model
from tests.support.checks import assert_all_close, assert_close, run_exported
from tests.support.onnx_models import make_model, run_in_onnxruntime

rng = np.random.default_rng(0)
X = {"x": rng.normal(size=(4, 3)).astype("float32")}
STATISTICS = {"mean": [1.0, -2, 0.5], "var": [4.0, 1, 0.25]}


def dense():
    text = "g (float[n, 3] x) => (float[n, 2] y) { h = MatMul(x, w) y = Tanh(h) }"
    return make_model(text, w=rng.normal(size=(3, 2)))


def batch_norm(**options):
    text = "g (float[n, 3] x) => (y) { y = BatchNormalization<epsilon=0.0>(x, g, b, mean, var) }"
    return import_model(make_model(text, g=[2.0, 3, 4], b=[0.0, 0, 0], **STATISTICS), **options)


def test_weights_are_parameters_but_scalars_statistics_and_masks_are_not():
    model = make_model(
        """g (float[n, 3] x) => (y) {
            a = Sub(x, centre) b = BatchNormalization(a, gamma, beta, mean, var)
            c = Mul(b, gain) d = Mul(c, half) e = Mul(d, keep) f = Add(e, causal)
            t = Transpose(w) h = MatMul(f, t) i = Add(h, offset) y = Mul(i, one) }""",
        **{"centre": [0.4, 0.5, 0.6], "gamma": np.ones(3), "beta": np.zeros(3), **STATISTICS},
        gain=np.ones(3),
        half=0.5,
        keep=[1.0, 0, 1],
        causal=[0, 0, -np.inf],
        w=[[1.0, 0, 1]],
        offset=[0.1],
        one=[1.0],
        unused=[1.0, 2],
    )
    graph = import_model(model)
    assert list(graph.parameters) == ["gamma", "beta", "gain", "w", "offset"]
    assert graph.variables.keys() - graph.parameters.keys() == {"mean", "var"}


def test_weights_shared_through_identity_are_trained_apart():
    text = """g (float[n, 3] x) => (loss) { second = Identity(first)
        a = Mul(x, first) b = Mul(a, a) c = Add(b, second) loss = ReduceSum<keepdims=0>(c) }"""
    graph = import_model(make_model(text, first=np.ones(3)))
    session = gr.compile(gr.training_step(graph, optim.SGD(0.1)))
    session.run(X)
    assert_close(session.state["first"], 1 - 0.2 * (X["x"] ** 2).sum(0))
    assert_close(session.state["second"], np.full(3, 0.6))


def test_batch_norm_differentiates_with_its_stored_statistics():
    graph = batch_norm()
    dx = gr.gradients(graph.outputs["y"], graph.inputs["x"])
    assert not graph.updates
    assert_close(evaluate(gr.Graph({"dx": dx}), X)["dx"], np.tile([1.0, 3, 8], (4, 1)))


def test_batch_norm_can_be_switched_to_training():
    session, x = gr.compile(batch_norm(batch_norm="training")), X["x"]
    assert_close(session.run(X)["y"], (x - x.mean(0)) / x.std(0) * [2, 3, 4])
    assert_close(session.state["mean"], np.multiply(STATISTICS["mean"], 0.9) + x.mean(0) * 0.1)
    assert_close(session.state["var"], np.multiply(STATISTICS["var"], 0.9) + x.var(0) * 0.1)


def test_unsorted_nodes_odd_names_and_initializers_listed_as_inputs(tmp_path):
    model = dense()
    odd = {"x": "in put:0", "h": "_0", "w": "/wü\n", "y": "y.next"}
    graph = model.graph
    graph.input.append(onnx.helper.make_tensor_value_info("w", 1, [3, 2]))
    for item in [*graph.input, *graph.output, *graph.initializer]:
        item.name = odd[item.name]
    for node in graph.node:
        node.input[:], node.output[:] = [odd[k] for k in node.input], [odd[k] for k in node.output]
    graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(2, "float32"), "unused"))
    graph.input.append(onnx.helper.make_tensor_value_info("unused", 1, [2]))
    feeds = {"in put:0": X["x"]}
    expected = run_in_onnxruntime(model, feeds)
    graph.node.reverse()
    gr.save(import_model(model), tmp_path / "odd.onnx")
    loaded = gr.load(tmp_path / "odd.onnx")
    assert (list(loaded.inputs), list(loaded.parameters)) == (["in put:0"], ["/wü\n"])
    assert_all_close(run_exported(loaded, feeds), expected)


def test_every_inner_name_has_a_gradient_of_its_own():
    text = "g (float[n, 3] x) => (y) { a = Sin(x) b = Identity(a) y = Mul(a, b) }"
    graph = import_model(make_model(text))
    da, db = gr.gradients(graph.outputs["y"], [graph.tensor("a"), graph.tensor("b")])
    sine = np.sin(X["x"])
    assert_all_close(evaluate(gr.Graph({"a": da, "b": db}), X), {"a": 2 * sine, "b": sine})


def test_scopes_come_from_names_and_from_metadata():
    model = dense()
    model.graph.node[0].name = "/encoder/layer.0/MatMul"
    scopes = "['', 'head', 'head.act', 'tanh']"
    model.graph.node[1].metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    graph = import_model(model)
    found = [graph.tensor(name).origin.scope for name in "why"]
    assert found == ["encoder/layer.0", "encoder/layer.0", "head/act"]


def test_local_functions_with_attributes_defaults_and_omitted_inputs():
    model = make_model(
        """g (float[n, 3] x) => (y) { a = local.Outer<slope=0.3>(x) y = local.Outer(a) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Outer <slope: float = 0.5> (x) => (y) { y = local.Inner<alpha: float = @slope>(x) }
        <domain: "local", opset_import: ["": 21]>
        Inner <alpha> (x, low) => (y) { a = LeakyRelu<alpha: float = @alpha>(x)
            y = Clip(a, low) }""",
        domains=', "local": 1',
    )
    assert_close(evaluate(import_model(model), X)["y"], np.maximum(X["x"], 0.15 * X["x"]))


@pytest.mark.parametrize("form", ["textproto", "json", "onnxtxt"])
@pytest.mark.filterwarnings("ignore:.*experimental")
def test_text_forms_are_told_by_their_contents(form, tmp_path):
    model = dense()
    onnx.save(model, tmp_path / "model.txt", form)
    assert_all_close(evaluate(gr.load(tmp_path / "model.txt"), X), run_in_onnxruntime(model, X))


def test_external_data_is_read_also_through_a_hub_cache(tmp_path):
    model, snapshot = dense(), tmp_path / "snapshots" / "0a1b"
    expected = run_in_onnxruntime(model, X)
    snapshot.mkdir(parents=True)
    options = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(model, snapshot / "model.onnx", **options)
    assert_all_close(evaluate(gr.load(snapshot / "model.onnx"), X), expected)
    (tmp_path / "blobs").mkdir()
    (snapshot / "weights").symlink_to((snapshot / "weights").rename(tmp_path / "blobs" / "f3"))
    assert_all_close(evaluate(gr.load(snapshot / "model.onnx"), X), expected)


@pytest.mark.parametrize("opset", [11, 25])
def test_an_opaque_op_off_the_path_is_carried(opset, tmp_path):
    text = """g (float[n, 3] x) => (y) { positive = Greater(x, zero) found = NonZero(positive)
        at = Transpose(found) picked = GatherND(x, at) y = Mul(picked, picked) }"""
    graph = import_model(make_model(text, opset, zero=0.0))
    y = graph.outputs["y"]
    both = gr.Graph({"y": y, "dx": gr.gradients(gr.mean(y), graph.inputs["x"])})
    x = X["x"]
    expected = {"y": x[x > 0] ** 2, "dx": 2 * np.maximum(x, 0) / (x > 0).sum()}
    assert_all_close(gr.compile(both).run(X), expected)
    gr.save(both, tmp_path / "grad.onnx")
    assert_all_close(run_exported(gr.load(tmp_path / "grad.onnx"), X), expected)


def test_a_loop_whose_carry_grows_with_the_data_is_carried_with_what_it_captures():
    model = make_model(
        """g (float[n, 3] x) => (float[m, 3] y) { y = Loop("", yes, x) <
        body = b (int64 i, bool go, float[k, 3] c) => (bool on, float[l, 3] d) {
            d = Concat<axis=0>(c, x) size = ReduceL1<keepdims=0>(d) on = Less(size, limit) }> }""",
        yes=True,
        limit=100.0,
    )
    graph = import_model(model)
    assert [node.op.op_type for node in graph.nodes if isinstance(node.op, Opaque)] == ["Loop"]
    assert_all_close(run_exported(graph, X), run_in_onnxruntime(model, X))


def test_all_ops_that_block_a_gradient_are_listed_by_node_and_op():
    model = make_model(
        """g (float[n, 3] x) => (float[n, 3] y) <float[n, 3] a> {
            [first] a = com.microsoft.Trilu(x) b = Sin(a)
            [second] y = com.microsoft.Trilu<upper = 0>(b) }""",
        domains=', "com.microsoft": 1',
    )
    with pytest.warns(UserWarning, match="domain com.microsoft"):
        graph = import_model(model)
    assert graph.outputs["y"].type == graph.inputs["x"].type
    assert_all_close(gr.compile(graph).run(X), run_in_onnxruntime(model, X))
    with pytest.raises(gr.GradientError, match=r"Trilu.*'first'.*\n.*Trilu.*'second'"):
        gr.gradients(graph.outputs["y"], graph.inputs["x"])
