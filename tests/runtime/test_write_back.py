"""Writing tuned weights, new heads and other changes back into a file's own nodes."""

import json
import tracemalloc

import numpy as np
import onnx
import pytest

import gradir as gr
from gradir import mapping, nn, optim
from gradir.finetune import add_lora, replace_head, write_back
from gradir.onnx.loading import ModelFile
from tests.support.finetuning import assert_same, normal, op_types, run, saved, tuned, written_back
from tests.support.onnx_models import run_in_onnxruntime

pytestmark = pytest.mark.filterwarnings("error:.*no longer fit")
X = {"x": normal(3, 6)}


def mlp(folder, opset=17):
    text = """g (float[n,6] x) => (float[n,5] y) {
        a = Gemm<transB=1>(x, w, b) h = Relu(a) m = MatMul(h, v) logits = Add(c, m)
        y = Softmax(logits) }"""
    return saved(folder, text, opset, w=normal(7, 6), b=normal(7), v=normal(7, 5), c=normal(5))


def test_only_the_weights_change(tmp_path):
    path = mlp(tmp_path, 9)
    model = gr.load(path)
    assert written_back(path, model, X) == onnx.load(path)
    written, original = written_back(path, tuned(model), X), onnx.load(path)
    for proto in (written, original):
        for tensor in proto.graph.initializer:
            tensor.ClearField("raw_data")
    assert written == original


def numbers(*shape):
    return ", ".join(map(str, normal(*shape).ravel()))


def test_weights_in_constant_nodes_and_subgraphs(tmp_path):
    def branch(name):
        stored = f"<float[6,4] v = {{{numbers(6, 4)}}}>"
        return f"{name} () => (float[3,4] r) {stored} {{ r = MatMul(h, v) }}"

    text = f"""g (float[3,6] x, bool flag) => (float[3,4] y) {{
        w = Constant<value = float[6,6] {{{numbers(6, 6)}}}>()  h = MatMul(x, w)
        y = If<then_branch = {branch("a")}, else_branch = {branch("b")}>(flag) }}"""
    path = saved(tmp_path, text)
    model = tuned(gr.load(path))
    assert len(model.parameters) == 3
    for flag in (True, False):
        written = written_back(path, model, X | {"flag": np.array(flag)})
        assert op_types(written) == op_types(path)
        assert not written.graph.initializer


def test_tensors_that_the_exporter_stored_once_part_ways(tmp_path):
    text = """g (float[3,6] x) => (float[3,6] y) {
        other = Identity(ones)
        h = BatchNormalization(x, ones, beta, mean, ones)  y = LayerNormalization(h, other) }"""
    path = saved(tmp_path, text, ones=np.ones(6), beta=normal(6), mean=normal(6))
    model = gr.load(path)
    written_back(path, tuned(model), X)
    written_back(path, model.with_state({"ones": normal(6)}), X)


def test_weights_in_attributes(tmp_path):
    text = f"""g (float[3,6] x) => (float[3,2] y) {{ y = ai.onnx.ml.LinearRegressor
        <coefficients = [{numbers(12)}], intercepts = [0.5, 1.5], targets = 2>(x) }}"""
    path = saved(tmp_path, text, domains=', "ai.onnx.ml": 1')
    assert op_types(written_back(path, tuned(gr.load(path)), X)) == ["LinearRegressor"]


def test_modes_of_norms_and_dropout(tmp_path):
    text = """g (float[3,6] x) => (float[3,6] y) {
        h, m, v = BatchNormalization<training_mode=1>(x, gamma, beta, mean, var)
        y = Dropout(h, rate, training) }"""
    weights = {"gamma": normal(6), "beta": normal(6), "mean": normal(6), "var": normal(6) ** 2}
    path = saved(tmp_path, text, rate=0.5, training=True, **weights)
    inference = tuned(ModelFile(path).load(batch_norm="inference", dropout="off"))
    assert op_types(written_back(path, inference, X)) == op_types(path)
    # A model that was loaded for training leaves the file's modes alone.
    for original in (path, path.with_name("tuned.onnx")):
        model = tuned(gr.load(original, batch_norm="training"))
        write_back(original, model, tmp_path / "again.onnx")
        assert onnx.load(tmp_path / "again.onnx").graph.node == onnx.load(original).graph.node
        again = gr.load(tmp_path / "again.onnx")
        np.testing.assert_array_equal(again.state["gamma"], model.state["gamma"])


@pytest.mark.parametrize("external", [False, True])
def test_large_weights_are_merged_one_at_a_time(external, tmp_path, monkeypatch):
    monkeypatch.setattr(mapping, "LEAST_MAPPED_BYTES", 1)
    nodes = " ".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(16))
    weights = {f"w{i}": normal(384, 384, scale=0.05) for i in range(16)}
    path = saved(tmp_path, f"g (float[2,384] h0) => (float[2,384] h16) {{ {nodes} }}", **weights)
    onnx.save(onnx.load(path), path, save_as_external_data=external, location="weights.bin")
    model, out = tuned(add_lora(gr.load(path), "w*", alpha=1)), tmp_path / "out/tuned.onnx"
    out.parent.mkdir()
    tracemalloc.start()
    write_back(path, model, out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(w.nbytes for w in weights.values()) / 2
    assert out.with_name("tuned.onnx.data").exists() == external
    feeds = {"h0": normal(2, 384)}
    assert_same(run_in_onnxruntime(str(out), feeds), run(model, feeds))


def test_a_new_head_keeps_the_nodes_and_takes_class_names(tmp_path):
    path = mlp(tmp_path)
    model = replace_head(gr.load(path), 3)
    assert (model.state["v"].shape, model.state["c"].shape) == ((7, 3), (3,))
    written = written_back(path, tuned(model), X, class_names=["é", "b", "c"])
    assert op_types(written) == op_types(path)
    assert [
        d.dim_param or d.dim_value for d in written.graph.output[0].type.tensor_type.shape.dim
    ] == ["n", 3]
    assert json.loads(written.metadata_props[0].value) == ["é", "b", "c"]
    named = path.with_name("tuned.onnx").rename(tmp_path / "named.onnx")
    assert not written_back(named, replace_head(gr.load(named), 4), X).metadata_props
    with pytest.raises(gr.OptionError, match="a name for each class"):
        write_back(path, model, tmp_path / "x.onnx", class_names=["a", "b"])


HEADS = {
    "pooled": "h = Conv(x, w, b) r = Relu(h) p = GlobalAveragePool(r) y = Reshape(p, flat)",
    "resized": 'h = Conv(x, w, b) y = Resize<mode="linear">(h, , , sizes)',
    "without bias": "h = Conv(x, w) p = ReduceMean<axes=[2,3], keepdims=0>(h) y = LogSoftmax(p)",
    "softmax written out": "h = Conv(x, w, b) e = Exp(h) s = ReduceSum(e, one) y = Div(e, s)",
}


@pytest.mark.parametrize("old", [1, 5])
@pytest.mark.parametrize("case", HEADS)
def test_what_follows_a_head_takes_the_new_classes(case, old, tmp_path):
    def file(folder, classes, w, b):
        dims = "?,?" if "p = " in HEADS[case] else "?,?,?,?"
        text = f"g (float[2,4,3,6] x) => (float[{dims}] y) {{ {HEADS[case]} }}"
        shapes = {"flat": [-1, classes], "sizes": [2, classes, 6, 9], "one": [1]}
        return saved(folder, text, w=w, b=b, **shapes)

    path, feeds = file(tmp_path, old, normal(old, 4, 1, 1), normal(old)), {"x": normal(2, 4, 3, 6)}
    model = replace_head(gr.load(path), 3)
    model = model.with_state({"w": (w := normal(3, 4, 1, 1))})
    (tmp_path / "expected").mkdir()
    expected = file(tmp_path / "expected", 3, w, np.zeros(3))
    assert_same(run(model, feeds), run_in_onnxruntime(str(expected), feeds))
    kinds = op_types(written_back(path, tuned(model), feeds))
    assert [k for k in kinds if k in op_types(path)] == op_types(path)


def test_a_model_without_one_head_is_refused(tmp_path):
    x = gr.input("x", (3, 6))
    a, b = (nn.Dense(name, 6, 4)(x) for name in "ab")
    with pytest.raises(gr.GraphError, match="has no head"):
        replace_head(gr.Graph({"y": a + b}), 3)
    with pytest.raises(gr.OptionError, match="several heads"):
        replace_head(gr.Graph({"p": a, "q": b}), 3)
    assert replace_head(gr.Graph({"p": a, "q": b}), 3, output="q").outputs["q"].shape == (3, 3)
    with pytest.raises(gr.GraphError, match="cannot take 3 classes"):
        replace_head(gr.Graph({"y": a[:, 1:]}), 3)
    with pytest.raises(gr.GraphError, match="a table of 4 labels"):
        replace_head(gr.Graph({"y": gr.take(gr.constant([2, 3, 5, 7]), gr.argmax(a, 1))}), 3)


CHANGES = {
    "inner": lambda m: m.replace({"h": m.tensor("h") * gr.parameter("gain", normal(7))}),
    "weight": lambda m: m.replace({"w": gr.tanh(m.tensor("w"))}),
    "input": lambda m: m.replace({"x": m.tensor("x") - m.tensor("x").mean(0)}),
    "output": lambda m: m.replace({"y": m.tensor("y")[:, 1:] * 2}),
    "own head": lambda m: gr.Graph({"y": nn.softmax(nn.Dense("head", 7, 2)(m.tensor("h")))}),
    "features": lambda m: gr.Graph({"features": m.tensor("h"), "x2": m.tensor("x"), **m.outputs}),
    "crossed names": lambda m: gr.Graph({"h": m.tensor("a"), "a": m.tensor("h")}),
}


@pytest.mark.parametrize("opset", [11, 13, 21])
@pytest.mark.parametrize("case", CHANGES)
def test_other_changes_are_added_at_the_files_opset(case, opset, tmp_path):
    path = mlp(tmp_path, opset)
    written = written_back(path, tuned(CHANGES[case](gr.load(path))), X)
    assert {"Gemm", "Relu"} <= set(op_types(written))
    assert ("v" in {x.name for x in written.graph.initializer}) == (
        case not in ("own head", "crossed names")
    )


def test_a_second_call_and_a_new_input_are_written_too(tmp_path):
    path = mlp(tmp_path)
    model = tuned(gr.load(path))
    other = model({"x": gr.input("other", ("m", 6))})["y"]
    both = gr.Graph({"scores": model.outputs["y"] @ other.T})
    with pytest.warns(UserWarning, match="no longer fit"):
        written_back(path, both, X | {"other": normal(2, 6)})


def test_gradirs_own_files(tmp_path):
    x = gr.input("x", (3, 6))
    hidden = nn.gelu(nn.LayerNorm("norm", 7)(nn.Dense("first", 6, 7)(x)))
    gr.save(gr.Graph({"y": nn.Dense("last", 7, 4)(hidden)}), path := tmp_path / "model.onnx")
    model = tuned(add_lora(replace_head(gr.load(path), 2), rank=2))
    assert op_types(written_back(path, model, X)) == op_types(path)
    assert set(gr.load(tmp_path / "tuned.onnx").parameters) == set(gr.load(path).parameters)


def test_gradirs_own_file_keeps_its_dropout(tmp_path):
    hidden = nn.Dropout("drop", 0.5)(nn.Dense("first", 6, 7)(gr.input("x", (3, 6))), training=True)
    gr.save(gr.Graph({"y": nn.Dense("last", 7, 4)(hidden)}), path := tmp_path / "model.onnx")
    model = tuned(add_lora(replace_head(gr.load(path), 2), rank=2))
    write_back(path, model, out := tmp_path / "tuned.onnx", class_names=["a", "b"])
    assert {x.key: x.value for x in onnx.load(out).metadata_props}["class_names"] == '["a", "b"]'
    assert set(gr.load(out).parameters) == set(gr.load(path).parameters)
    found, expected = (gr.compile(g, kernels="portable") for g in (gr.load(out), model))
    first, second = found.run(X), found.run(X)
    assert not np.allclose(first["y"], second["y"])
    assert_same(first, expected.run(X))
    assert_same(second, expected.run(X))


def test_what_cannot_be_written_is_refused(tmp_path):
    path, out = mlp(tmp_path, 11), tmp_path / "tuned.onnx"
    model = gr.load(path)
    h = model.tensor("h")
    step = gr.training_step(gr.Graph({"loss": h.mean()}), optim.SGD(0.1))
    refused = {
        "training step": step,
        "updates 'random/counter'": model.replace({"h": nn.dropout(h, rate=0.5)}),
        "the file's opset, 11.*LayerNormalization": model.replace({"h": nn.LayerNorm("n", 7)(h)}),
        "no weight or node of": gr.Graph({"y": gr.input("x", (3, 6)) * 2}),
    }
    for message, graph in refused.items():
        with pytest.raises(gr.GraphError, match=message):
            write_back(path, graph, out)
    assert not out.exists()


def test_a_node_that_imports_as_its_operand_stays(tmp_path):
    """Strided SAME padding on named sizes is saved with a Slice that never cuts anything."""
    x = gr.input("x", ("batch", "height", "width", 2))
    y = gr.nn.Conv2d("b", 3, 2, 3, strides=2)(gr.nn.Conv2d("a", 2, 3, 3, strides=2)(x))
    source, tuned = tmp_path / "m.onnx", tmp_path / "tuned.onnx"
    gr.save(gr.Graph({"y": y}), source)
    model = gr.load(source)
    model = model.with_state({name: 2 * value for name, value in model.state.items()})
    gr.finetune.write_back(source, model, tuned)
    assert list(onnx.load(tuned).graph.node) == list(onnx.load(source).graph.node)
    np.testing.assert_equal(dict(gr.load(tuned).state), dict(model.state))
