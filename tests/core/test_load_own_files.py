"""What gradir saves, gradir loads: values, names, state and origins."""

import numpy as np
import onnx
import pytest

import gradir as gr
from gradir import nn, optim
from gradir.ir import Role, evaluate
from gradir.onnx import export, import_model
from gradir.ops.fence import Fence
from gradir.ops.slicing import pad_or_crop
from tests.support.checks import assert_all_close, with_gradients
from tests.support.table import SIZES, all_rows

rng = np.random.default_rng(0)


def small_step():
    x = gr.input("x", ("batch", "height", 7, 2))
    with gr.scope("body"):
        w = gr.parameter("w", rng.normal(size=(3, 3, 2, 4)))
        hidden = nn.relu(nn.conv2d(x, w, strides=2, padding="SAME")).named("hidden")
    with gr.scope("head"):
        loss = gr.mean(gr.square(hidden * gr.state("gain", [1.0, 2, 3, 4]) - 1))
    return gr.training_step(gr.Graph({"loss": loss}), optim.Adam(0.1))


@pytest.fixture
def saved(tmp_path):
    step = small_step()
    gr.save(step, tmp_path / "step.onnx")
    return step, tmp_path / "step.onnx"


@pytest.mark.parametrize("row", all_rows(), ids=lambda row: row.name)
def test_every_op_and_its_gradient_come_back(row, tmp_path):
    inputs = row.inputs("float32")
    y = row.build(*inputs)
    graph = gr.Graph({"y": y}, inputs=inputs)
    if y.type.is_float and (floats := [x for x in inputs if x.type.is_float]):
        graph = gr.Graph(with_gradients(y, floats, rng).outputs, inputs=inputs)
    gr.save(graph, tmp_path / "op.onnx")
    loaded = gr.load(tmp_path / "op.onnx")
    feeds = row.feeds("float32", SIZES[1], rng)
    if row.name == "dropout":  # its hash comes back as opaque ops, which NumPy cannot evaluate
        found = gr.compile(loaded, device="cpu", threads=1).run(feeds)
    else:
        found = evaluate(loaded, feeds)
    assert_all_close(found, evaluate(graph, feeds), 1e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: nn.avg_pool(nn.conv2d(x, w, 1, "SAME"), 2, 2, "SAME"),
        lambda x, w: nn.atrous_conv2d(x, w, 2, "SAME"),
        lambda x, w: nn.conv2d(x, w, (1, 3), [[0, 5], [3, 3]]),
    ],
)
def test_sizes_that_were_rounded_up_and_cropped_again_come_back(function):
    x, w = gr.input("x", ("n", "h", "w", 2)), gr.input("filter", (3, 1, 2, 2))
    graph = with_gradients(nn.conv2d(function(x, w), w, 1, "SAME"), [x, w], rng)
    fast = gr.optimize(graph, device="cpu", atrous="space-to-batch", forms="direct")
    loaded = import_model(export(fast).model)
    for size in (5, 4), (6, 9):
        feeds = {"x": rng.normal(size=(2, *size, 2)), "filter": rng.normal(size=w.shape)}
        assert_all_close(evaluate(loaded, feeds), evaluate(graph, feeds), 1e-4)


def test_a_crop_that_only_rounding_shows_to_be_one_comes_back():
    x = gr.input("x", ("n",))
    spare = x.shape[0] % 3
    loaded = import_model(export(gr.Graph({"y": pad_or_crop(x, [(0, spare - 4)])})).model)
    assert evaluate(loaded, {"x": np.arange(7)})["y"].tolist() == [0, 1, 2, 3]


def test_a_training_step_trains_on_as_the_original_does(saved):
    step, path = saved
    loaded = gr.load(path)
    assert list(loaded.inputs) == ["x"] and list(loaded.outputs) == ["loss"]
    assert list(loaded.parameters) == ["w"]
    assert loaded.updates.keys() == step.updates.keys()
    sessions = gr.compile(step), gr.compile(loaded)
    for batch, height in (2, 6), (3, 9):
        feeds = {"x": rng.normal(size=(batch, height, 7, 2))}
        assert_all_close(*(session.run(feeds) for session in sessions))
    assert_all_close(*(session.state for session in sessions))


def test_origins_and_names_come_back(saved):
    step, path = saved
    loaded = gr.load(path)
    hidden = loaded.tensor("hidden")
    assert (hidden.origin.scope, hidden.origin.source) == (
        "body",
        step.tensor("hidden").origin.source,
    )
    assert loaded.parameters["w"].origin.scope == "body"
    assert loaded.updates["w"].origin.role is Role.UPDATE
    roles = {node.origin.role for node in loaded.nodes if node.origin.site == hidden.origin.site}
    assert roles == {Role.FORWARD, Role.GRADIENT}


def test_fences_and_stopped_gradients_come_back():
    x, other = gr.input("x", ("n", 3)), gr.input("other", ("n", 2))
    y = Fence()(x, gr.exp(other), gr.sum(other)) * gr.stop_gradient(x)
    loaded = import_model(export(gr.Graph({"y": y})).model)
    (fence,) = [node for node in loaded.nodes if isinstance(node.op, Fence)]
    assert len(fence.inputs) == 3
    dx = gr.gradients(loaded.outputs["y"], loaded.inputs["x"])
    values = np.arange(6, dtype="float32").reshape(2, 3)
    graph = gr.Graph({"dx": dx}, inputs=loaded.inputs.values())
    assert_all_close(evaluate(graph, {"x": values, "other": values[:, :2]}), {"dx": values})


def test_a_newer_format_is_refused(saved):
    model = onnx.load(saved[1])
    next(entry for entry in model.metadata_props if entry.key == "gradir.format").value = "2"
    onnx.save(model, saved[1])
    with pytest.raises(gr.FileError, match=r"format version 2(.|\n)*upgrade gradir"):
        gr.load(saved[1])


def test_a_missing_damaged_or_foreign_state_file_is_refused(saved, tmp_path):
    state = saved[1].with_suffix(".safetensors")
    state.write_bytes(state.read_bytes()[:-9])
    with pytest.raises(gr.FileError, match=r"state file .* is damaged"):
        gr.load(saved[1])
    v = gr.parameter("v", [1.0])
    gr.save(gr.training_step(gr.Graph({"loss": gr.sum(v)}), optim.SGD(1)), tmp_path / "other.onnx")
    (tmp_path / "other.safetensors").replace(state)
    with pytest.raises(gr.FileError, match="belongs to another model"):
        gr.load(saved[1])
    state.unlink()
    with pytest.raises(gr.FileError, match=r"state file .* is missing"):
        gr.load(saved[1])
