"""Weights exist once: in files that are mapped, in graphs, and in all plans of all sessions."""

import copy
import gc
import os
import pickle

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

import gradir as gr
from gradir import mapping, nn, optim
from gradir.files import write_atomically
from gradir.ir.arrays import mapping_of
from gradir.onnx.reading import read_model
from gradir.onnx.serializing import Stubs, serialize
from gradir.passes.fusion.nests import Commit
from gradir.passes.lowering import committing
from gradir.runtime import ShardedSession, evaluate, program, save_checkpoint, train, weights
from tests.support.checks import assert_all_close, assert_close
from tests.support.onnx_files import save_model

RNG = np.random.default_rng(0)
A, B = (RNG.normal(size=shape).astype("f") / 8 for shape in [(70, 90), (90, 65)])
X = RNG.normal(size=(9, 70)).astype("f")


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    monkeypatch.setattr(mapping, "LEAST_MAPPED_BYTES", 1)
    monkeypatch.setattr(weights, "_LEAST_TOTAL_BYTES", 1)
    monkeypatch.setattr(committing, "LEAST_SAVING", 1)
    monkeypatch.setattr("gradir.runtime.session.LEAST_UNCOPIED_BYTES", 1)


def two_layers():
    x = gr.input("x", ("n", 70))
    return gr.Graph({"y": gr.tanh(x @ gr.parameter("a", A)) @ gr.parameter("b", B)})


def save_foreign(path, scale=1, **external):
    nodes = [
        helper.make_node("MatMul", ["x", "a"], ["h"]),
        helper.make_node("Constant", [], ["b"], value=numpy_helper.from_array(B)),
        helper.make_node("MatMul", ["h", "b"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(k, 1, ["n", n]) for k, n in [("x", 70), ("y", 65)])
    graph = helper.make_graph(nodes, "g", [x], [y], [numpy_helper.from_array(A * scale, "a")])
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])
    onnx.save(model, path, **external)
    return path


def test_external_data_is_mapped_and_shared_between_loads(tmp_path):
    path = save_foreign(tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    first, second = gr.load(path), gr.load(path)
    assert mapping_of(first.state["a"]) and np.shares_memory(first.state["a"], second.state["a"])
    assert_close(gr.compile(first).run({"x": X})["y"], X @ A @ B)


def test_a_mapped_file_may_be_replaced_but_not_overwritten(tmp_path):
    path = save_foreign(tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    session = gr.compile(gr.load(path))
    (tmp_path / "m.data").unlink()
    save_foreign(path, 2, save_as_external_data=True, location="m.data")
    assert_close(session.run({"x": X})["y"], X @ A @ B)
    graph = gr.load(path)
    session = gr.compile(graph)
    constant = gr.Graph({"y": gr.input("x", ("n", 70)) @ gr.constant(graph.state["a"])})
    os.chmod(tmp_path / "m.data", 0o600)
    session.run({"x": X})
    os.truncate(tmp_path / "m.data", 0)
    for use in (
        lambda: session.run({"x": X}),
        lambda: session.state["a"],
        lambda: save_checkpoint(session, tmp_path / "run.safetensors"),
        lambda: gr.save(graph, tmp_path / "other.onnx"),
        lambda: gr.compile(graph),
        lambda: gr.compile(constant),
    ):
        with pytest.raises(gr.FileError, match=r"m\.data was overwritten"):
            use()


def test_weights_inside_a_file_are_read_once_and_outlive_it(tmp_path):
    path = save_foreign(tmp_path / "m.onnx")
    assert read_model(path).ByteSize() < 1000
    first, second = gr.load(path), gr.load(path)
    assert np.shares_memory(first.state["a"], second.state["a"])
    path.write_bytes(b"")
    assert_close(gr.compile(first).run({"x": X})["y"], X @ A @ B)


def test_another_file_with_the_same_size_and_time_is_read_anew(tmp_path):
    path, graphs = tmp_path / "m.onnx", []
    for scale in (1, 2):
        before = path.stat().st_ctime_ns if graphs else 0
        save_foreign(path, scale)
        os.utime(path, (0, 0))  # as an archive may
        while path.stat().st_ctime_ns == before:  # the clock is coarse
            os.utime(path, (0, 0))
        graphs.append(gr.load(path))
    np.testing.assert_array_equal(graphs[1].state["a"], 2 * A)


@pytest.mark.parametrize("external", [False, True])
def test_a_model_that_was_read_is_written_with_all_its_weights(tmp_path, external):
    source, out = save_foreign(tmp_path / "m.onnx"), tmp_path / "out.onnx"
    write_atomically(serialize(read_model(source), out, Stubs(tmp_path), external=external))
    assert_close(
        ort.InferenceSession(out, providers=["CPUExecutionProvider"]).run(None, {"x": X})[0],
        X @ A @ B,
    )
    assert external or out.read_bytes() == source.read_bytes()


def test_a_truncated_large_file_is_refused(tmp_path):
    path = save_foreign(tmp_path / "m.onnx")
    os.truncate(path, 30_000)
    with pytest.raises(gr.FileError, match="truncated"):
        gr.load(path)


def test_graphs_share_their_arrays_but_never_the_users():
    graph, own = two_layers(), B.copy()
    view = own.view()
    view.flags.writeable = False
    other = graph.with_state({"a": graph.state["a"], "b": view})
    own += 1
    assert other.state["a"] is graph.state["a"]
    np.testing.assert_array_equal(other.state["b"], B)


@pytest.mark.parametrize(
    "take",
    [
        lambda state: state["a"],
        lambda state: state.get("a"),
        lambda state: state.pop("a"),
        lambda state: next(iter(state.values())),
        lambda state: next(iter(state.items()))[1],
        lambda state: {**state}["a"],
        lambda state: (state | {})["a"],
        lambda state: state.copy()["a"],
        lambda state: copy.deepcopy(state)["a"],
        lambda state: pickle.loads(pickle.dumps(state))["a"],
    ],
)
def test_frozen_state_is_copied_only_when_it_is_asked_for(take):
    graph = two_layers()
    session = gr.compile(graph)
    assert graph.with_state(session.state).state["a"] is graph.state["a"]
    take(session.state)[:] = 0
    np.testing.assert_array_equal(session.state["a"], A)
    assert type(pickle.loads(pickle.dumps(session.state))) is dict


@pytest.mark.parametrize("kernels", ["portable", "generated"])
def test_plans_and_sessions_read_the_same_weights(kernels):
    gc.collect()
    graph, before = two_layers(), len(weights._weights)
    sessions = [gr.compile(graph, device="cpu", kernels=kernels) for _ in range(2)]
    for session in sessions:
        for x in (X, X[:8]):
            assert_close(session.run({"x": x})["y"], np.tanh(x @ A) @ B)
    assert len(weights._weights) == before + 2


def test_a_filter_in_another_layout_is_shared_too():
    x, w = gr.input("x", ("n", 32, 6, 5)), RNG.normal(size=(24, 32, 3, 3))
    filters = gr.transpose(gr.parameter("w", w), (2, 3, 1, 0))
    graph = gr.Graph({"y": nn.conv2d(x, filters, 1, "SAME", data_format="NCHW")})
    plans = [gr.plan(graph, device="cpu", kernels="generated", sizes={"n": n}) for n in (2, 3)]
    first, second = (
        [n.op.value for n in plan.graph.nodes if n.op.kind == "Constant" and n.op.value.size > 999]
        for plan in plans
    )
    assert len(first) == 1 and first[0] is second[0]


def embedding_step(optimizer, **options):
    table, head = gr.parameter("table", A), gr.parameter("head", B)
    h = nn.dropout(gr.take(table, gr.input("ids", (9,), "int64"), axis=0), rate=0.1, seed=1)
    h = nn.BatchNorm("norm", 90)(h, training=True)
    outputs = {"loss": gr.mean(gr.square(h @ head)), "old": head.reshape(-1)}
    return gr.training_step(gr.Graph(outputs), optimizer, **options)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (optim.AdamW(0.01, clip_norm=0.1), {}),
        (optim.SGD(0.1, momentum=0.9), {"precision": "float16", "loss_scale": 64}),
    ],
)
def test_a_step_in_place_equals_one_with_spare_buffers(optimizer, options, monkeypatch):
    step, ids = embedding_step(optimizer, **options), np.arange(9) * 7
    in_place, spare = (gr.compile(step, device="cpu", kernels="generated") for _ in range(2))
    found = [in_place.run({"ids": ids}) for _ in range(3)]
    assert isinstance(in_place.plan().graph.nodes[-1].op, Commit)
    assert in_place._buffers.set_count == 1
    before = in_place.state
    with pytest.raises(gr.FeedError, match="70"):
        in_place.run({"ids": ids + 70})
    np.testing.assert_equal(in_place.state, before)
    monkeypatch.setattr(committing, "LEAST_SAVING", 1 << 40)
    np.testing.assert_equal(found, [spare.run({"ids": ids}) for _ in range(3)])
    np.testing.assert_equal(before, spare.state)
    np.testing.assert_array_equal(found[0]["old"], B.reshape(-1))


def test_a_borrowed_state_follows_the_lender_and_is_copied_before_it_moves_on():
    model = two_layers()
    step = gr.training_step(gr.Graph({"loss": gr.mean(model.outputs["y"] ** 2)}), optim.SGD(1.0))
    lender, borrower = (gr.compile(graph, kernels="portable") for graph in (step, model))
    with lender._lending():
        for _ in range(2):
            lender.run({"x": X})
            borrower._share_state(lender)
            state = lender.state
            assert_close(borrower.run({"x": X})["y"], np.tanh(X @ state["a"]) @ state["b"])
    assert borrower._program.graph is model
    lender.run({"x": X})
    assert_close(borrower.run({"x": X})["y"], np.tanh(X @ state["a"]) @ state["b"])
    np.testing.assert_equal(borrower.state["a"], state["a"])


def regression(prefix=""):
    y = gr.input("x", ("n", 70)) @ gr.parameter(f"{prefix}a", A)
    is_high = (y > 0).astype("float32")
    return gr.Graph({"loss": gr.mean(y**2), "high": gr.sum(y * is_high) / gr.sum(is_high)})


def test_a_validation_session_keeps_the_weights_that_it_last_received():
    session = gr.compile(gr.training_step(regression(), optim.SGD(1.0)))
    validators, trained = [gr.compile(regression()) for _ in range(2)], []
    for validator in validators:
        train(session, {"x": X}, validation=(validator, {"x": X}), progress=False)
        trained.append(session.state["a"])
    np.testing.assert_equal([validator.graph.state["a"] for validator in validators], trained)


def test_a_validation_session_of_another_model_is_refused_before_any_step():
    session = gr.compile(gr.training_step(regression(), optim.SGD(1.0)))
    with pytest.raises(gr.FeedError, match="shares no state with the training step"):
        train(session, {"x": X}, validation=(gr.compile(regression("other/")), {"x": X}))
    np.testing.assert_array_equal(session.state["a"], A)


def test_a_count_of_predictions_is_compiled_once(monkeypatch):
    build, built = program.build_executable, []
    monkeypatch.setattr(program, "build_executable", lambda *x: built.append(x) or build(*x))
    found = evaluate(gr.compile(regression()), {"x": X}, batch_size=1)["high"]
    assert found == pytest.approx((X @ A)[X @ A > 0].mean()) and len(built) == 2


@pytest.mark.parametrize("kernels", ["portable", "generated"])
def test_shards_without_buffers_equal_the_whole_batch(kernels, monkeypatch):
    monkeypatch.setattr("gradir.passes.plan._LARGE_ARENA", 1)
    loss = gr.Graph({"loss": gr.mean(two_layers().outputs["y"] ** 2)})
    step = gr.training_step(loss, optim.Adam(0.01, epsilon=1e-3), memory="checkpoint")
    whole = gr.compile(step, device="cpu", kernels="portable")
    sharded = ShardedSession(step, accumulate=3, device="cpu", kernels=kernels)
    for _ in range(3):
        assert_close(sharded.run({"x": X})["loss"], whole.run({"x": X})["loss"])
    assert_all_close(sharded.state, whole.state, 1e-5)
    (gradient,) = sharded._parts[0]._executables.values()
    assert gradient._bindings is None


def test_a_step_in_place_may_have_an_output_whose_size_depends_on_data(tmp_path):
    text = """(float[9, 70] x) => (float loss, int64[2, m] places) {
        y = MatMul(x, a) loss = ReduceSumSquare<keepdims=0>(y) r = Relu(y) places = NonZero(r) }"""
    save_model(tmp_path / "m.onnx", text, a=A)
    step = gr.training_step(gr.load(tmp_path / "m.onnx"), optim.Adam())
    session = gr.compile(step, device="cpu", kernels="generated")
    np.testing.assert_array_equal(session.run({"x": X})["places"], np.nonzero(X @ A > 0))
    assert session._buffers.set_count == 1


def test_scratch_memory_has_a_reader_so_that_onnxruntime_frees_it():
    x = gr.input("x", (600, 1024))
    graph = gr.Graph({"y": gr.tanh(x - x.mean(0)).sum(0)})
    session, feeds = gr.compile(graph, device="cpu", kernels="generated"), {"x": np.ones(x.shape)}
    assert not session.run(feeds)["y"].any()
    (executable,) = session._program._executables.values()
    nodes = executable.export().model.graph.node
    read = {name for node in nodes for name in node.input}
    scratch = [n.output[-1] for n in nodes if n.op_type == "Kernel" and len(n.output) > 1]
    assert scratch and read.issuperset(scratch)
