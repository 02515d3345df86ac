import json
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import safetensors.numpy

import gradir as gr
from gradir.onnx import export, serializing
from tests.support.checks import assert_all_close, assert_close, run_exported
from tests.support.networks import image_batch, image_step

X = gr.input("x", ("n", 3))


def plain_session(path):
    return ort.InferenceSession(path, providers=["CPUExecutionProvider"])


@pytest.fixture(scope="module")
def saved_step(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "step.onnx"
    gr.save(image_step(), path)
    return path


def test_onnxruntime_alone_trains_a_saved_step(saved_step):
    runtime, ours = plain_session(saved_step), gr.compile(image_step(), device="cpu")
    state = safetensors.numpy.load_file(saved_step.with_suffix(".safetensors"))
    for size in [1, 5, 7]:
        fetched = ["loss", *(f"{name}.next" for name in state)]
        loss, *following = runtime.run(fetched, image_batch(size) | state)
        state = dict(zip(state, following, strict=True))
        assert_close(loss, ours.run(image_batch(size))["loss"])
    assert_all_close(state, ours.state, 1e-4)


def test_a_file_is_standard_and_describes_itself(saved_step):
    model = onnx.load(saved_step)
    onnx.checker.check_model(model, full_check=True)
    assert (model.ir_version, [(o.domain, o.version) for o in model.opset_import]) == (
        10,
        [("", 21)],
    )
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    properties = {entry.key: entry.value for entry in model.metadata_props}
    assert properties["gradir.format"] == "1"
    assert "head/kernel" in json.loads(properties["gradir.parameters"])
    notes = [{e.key: e.value for e in node.metadata_props} for node in model.graph.node]
    roles = {note["gradir.role"] for note in notes if note.get("gradir.scope") == "head"}
    assert roles == {"forward", "gradient", "update"}


def test_equal_programs_write_equal_files_without_paths(saved_step, tmp_path):
    gr.save(image_step(), tmp_path / "again.onnx")
    assert (tmp_path / "again.onnx").read_bytes() == saved_step.read_bytes()
    assert b"networks.py" in saved_step.read_bytes()
    assert b"support" not in saved_step.read_bytes()


def test_a_file_computes_nothing_that_it_does_not_use(saved_step):
    graph = onnx.load(saved_step).graph
    used = {name for node in graph.node for name in node.input} | {y.name for y in graph.output}
    assert [node.name for node in graph.node if not used & set(node.output)] == []


def test_awkward_outputs_and_names():
    w, twice = gr.parameter("_0", [1, 2, 3]), (X * 2).named("_1")
    outputs = {"x": X, "copy": X, "_0": w, "a": twice, "b": twice, "é 1": gr.constant(4.0)}
    x = np.ones((1, 3), "f")
    expected = dict(zip(outputs, [x, x, [1, 2, 3], 2 * x, 2 * x, 4], strict=True))
    assert_all_close(run_exported(gr.Graph(outputs), {"x": x}), expected)


def test_naming_a_shared_size_does_not_break_its_other_readers():
    @dataclass(frozen=True)
    class ShapeOf(gr.Op):
        def infer(self, x):
            return gr.TensorType(np.dtype("int64"), (x.ndim,))

        def to_onnx(self, emit, x):
            return emit.sizes(emit.type_of(x).shape)

    graph = gr.Graph({"shape": ShapeOf()(X), "ones": gr.ones_like(X)})
    found = run_exported(graph, {"x": np.ones((2, 3), "f")})
    assert found["shape"].tolist() == list(found["ones"].shape) == [2, 3]


def test_graphs_that_cannot_be_written_are_refused():
    total = gr.state("total", 0.0)
    with pytest.raises(gr.GraphError, match="is needed for the next value"):
        export(gr.Graph({"total.next": X}, updates={total: -total}))
    with pytest.raises(gr.GraphError, match="no outputs"):
        export(gr.Graph({}))


def test_a_failed_save_changes_nothing(tmp_path):
    (tmp_path / "step.onnx").mkdir()
    (tmp_path / "step.safetensors").write_bytes(b"old")
    with pytest.raises(gr.FileError, match="it is a folder"):
        gr.save(image_step(), tmp_path / "step.onnx")
    with pytest.raises(gr.FileError, match="there is no folder"):
        gr.save(gr.Graph({"y": -X}), tmp_path / "absent" / "model.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step.onnx", "step.safetensors"]
    assert (tmp_path / "step.safetensors").read_bytes() == b"old"


def test_weights_too_large_for_protobuf_go_beside_the_model(monkeypatch, tmp_path):
    monkeypatch.setattr(serializing, "MAX_INLINE_BYTES", 1000)
    a, b = np.random.default_rng(0).normal(size=(2, 3, 500))
    graph = gr.Graph({"y": gr.sin(X @ gr.parameter("a", a)) @ gr.parameter("b", b.T)})
    feeds, path = {"x": np.eye(3, dtype="f")}, tmp_path / "model.onnx"
    gr.save(graph, path)
    assert path.stat().st_size < 2000 < (tmp_path / "model.onnx.data").stat().st_size
    assert_close(plain_session(path).run(None, feeds)[0], np.sin(a) @ b.T)
    assert_close(gr.compile(graph, device="cpu").run(feeds)["y"], np.sin(a) @ b.T)
