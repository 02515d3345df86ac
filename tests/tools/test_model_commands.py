"""grad, optimize, run, inspect, check and ops."""

import os
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

from gradir.ir import evaluate, registry
from gradir.onnx.loading import ModelFile
from gradir.ops.transcendental import Tanh
from gradir.runtime.arrays import read_arrays
from tests.support.onnx_files import W1, W2, X, interface, run_file, save_mlp, save_model
from tests.support.onnx_models import open_in_onnxruntime

HIDDEN = np.tanh(X @ W1)


@pytest.fixture(autouse=True)
def model(gradir):
    save_mlp("m.onnx")


def test_grad_adds_gradients_by_inputs_weights_and_inner_tensors(gradir):
    assert "w2_grad" in gradir("grad m.onnx -o g.onnx --wrt x w? --wrt hidden").out
    onnx.checker.check_model("g.onnx", full_check=True)
    found = run_file("g.onnx", x=X)
    dhidden = np.ones((30, 3)) @ W2.T
    dproduct = dhidden * (1 - HIDDEN**2)
    expected = {
        "y": HIDDEN @ W2,
        "x_grad": dproduct @ W1.T,
        "w1_grad": X.T @ dproduct,
        "w2_grad": HIDDEN.T @ np.ones((30, 3)),
        "hidden_grad": dhidden,
    }
    assert list(found) == list(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, atol=1e-4)
    assert sorted(os.listdir()) == ["g.onnx", "m.onnx"]


@pytest.mark.parametrize("command", ["grad --of y --wrt x", "optimize"])
def test_dropout_in_training_mode_stays_on_and_adds_no_input(gradir, command):
    text = """(float[N, 4] x) => (float[N, 4] y) <float rate = {0.5}, bool on = {1}> {
        y = Dropout(x, rate, on) }"""
    save_model("m.onnx", text)
    gradir(f"{command} -o d.onnx m.onnx")
    assert interface("d.onnx")[0] == interface("m.onnx")[0]
    assert sorted(os.listdir()) == ["d.onnx", "m.onnx"]
    session, ones = open_in_onnxruntime("d.onnx"), np.ones((100, 4), "float32")
    first, second = (session.run(None, {"x": ones}) for _ in range(2))
    assert set(first[0].flat) == {0, 2} and 0.25 < np.mean(first[0] != second[0]) < 0.75
    np.testing.assert_equal(first[-1], first[0])  # the gradient has the same mask


def test_grad_warns_that_quantised_activations_get_an_estimate(gradir):
    text = """(float[N, 4] x) => (float[N, 4] y) <float step = {0.1}> {
        q = QuantizeLinear(x, step)  y = DequantizeLinear(q, step) }"""
    save_model("m.onnx", text)
    with warnings.catch_warnings(action="default"):
        assert gradir("grad m.onnx -o g.onnx --wrt x").err.count("straight-through") == 1


@pytest.mark.parametrize("noise", ["RandomNormalLike(x)", "RandomUniform<shape=[4]>()"])
def test_check_holds_a_models_noise_fixed(gradir, noise):
    save_model("m.onnx", f"(float[N, 4] x) => (float[N, 4] y) {{ z = {noise}  y = Mul(x, z) }}")
    assert "are right" in gradir("check m.onnx --size N=3").out


def test_the_output_may_not_replace_the_models_external_weights(gradir):
    model = onnx.load("m.onnx")
    onnx.save(model, "m.onnx", save_as_external_data=True, location="w.onnx", size_threshold=0)
    assert "overwrite an input" in gradir.refuses("optimize m.onnx -o w.onnx")


@pytest.mark.parametrize("precision, tolerance", [("float32", 1e-5), ("float16", 2e-2)])
def test_grad_takes_a_cotangent_a_suffix_and_sizes(gradir, precision, tolerance):
    flags = f"--of logits --cotangent --suffix _d --size N=30 --precision {precision}"
    gradir(f"grad m.onnx -o g.onnx --wrt w2 {flags}")
    found = run_file("g.onnx", x=X, logits_d=X[:, :3].copy())["w2_d"]
    np.testing.assert_allclose(found, HIDDEN.T @ X[:, :3], atol=tolerance)
    assert interface("g.onnx")[0][0][1].tensor_type.shape.dim[0].dim_value == 30


@pytest.mark.parametrize(
    "flags, status, message",
    [
        ("-o g.onnx --wrt hiden", 1, "did you mean 'hidden'"),
        ("-o g.onnx --wrt x --of logit", 1, "did you mean 'logits'"),
        ("-o g.onnx --wrt w2 --of hidden", 1, "does not depend on"),
        ("-o g.onnx --wrt x --size batch=3", 1, "no input has a size named 'batch'"),
        ("-o m.onnx --wrt x", 1, "would overwrite an input"),
        ("-o link.onnx --wrt x", 1, "would overwrite an input"),
        ("-o m.onnx.data --wrt x", 1, "end its name in .onnx"),
        ("-o nowhere/g.onnx --wrt x", 1, "there is no folder"),
        ("-o . --wrt x", 1, "it is a folder"),
        ("-o g.onnx", 2, "--wrt"),
        ("-o g.onnx --wrt x --size N", 2, "batch=32"),
        ("-o g.onnx --wrt x --device gpu", 2, "'cuda'"),
        ("-o g.onnx --wrt x --loss-scale big", 2, "loss scale"),
    ],
)
def test_grad_refuses_with_the_cause(gradir, flags, status, message):
    Path("link.onnx").symlink_to("m.onnx")
    assert message in gradir.refuses(f"grad m.onnx {flags}", status)


def test_a_glob_leaves_out_what_the_result_does_not_depend_on(gradir):
    gradir("grad m.onnx -o g.onnx --wrt w* --of hidden")
    assert list(run_file("g.onnx", x=X)) == ["y", "w1_grad"]


def test_metadata_and_declared_size_names_survive(gradir):
    text = "(float[N] x) => (float[twice] y) { y = Concat<axis = 0>(x, x) }"
    save_model("m.onnx", text)
    model = onnx.load("m.onnx")
    onnx.helper.set_model_props(model, {"classes": "cat, dog"})
    onnx.save(model, "m.onnx")
    gradir("optimize m.onnx -o o.onnx")
    assert interface("o.onnx") == interface("m.onnx")
    assert model.metadata_props[0] in onnx.load("o.onnx").metadata_props


@pytest.mark.parametrize(
    "command",
    [
        "optimize m.onnx -o o.onnx",
        "grad m.onnx -o o.onnx --wrt x",
        "train m.onnx -o o.onnx --data d.npz --validation d.npz --loss mse --optimizer sgd --lr 1",
    ],
)
def test_a_command_reads_its_model_once_and_never_its_output(gradir, monkeypatch, command):
    np.savez("d.npz", x=X, target=HIDDEN @ W2)
    Path("o.onnx").write_text("the last result")
    read, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path) or read_bytes(path))
    gradir(command)
    here = [path.name for path in read if path.resolve().parent == Path.cwd()]  # not the draft
    assert [name for name in here if name in ("m.onnx", "o.onnx")] == ["m.onnx"]


def test_loading_without_dropout_leaves_the_file_for_other_loads():
    text = (
        "(float[99] x) => (float[99] y) <float p = {0.5}, bool on = {1}> { y = Dropout(x, p, on) }"
    )
    save_model("m.onnx", text)
    file, feeds = ModelFile("m.onnx"), {"x": np.ones(99)}
    off, on = (evaluate(file.load(dropout=mode), feeds)["y"] for mode in ("off", "counted"))
    assert (set(off), set(on)) == ({1}, {0, 2})


@pytest.mark.parametrize("flags", ["--batch-size 7", "--size N=7"])
def test_run_and_check_take_more_examples_than_a_batch(gradir, flags):
    np.save("x.npy", X)
    gradir(f"run m.onnx --data x.npy -o y.npy {flags}")
    np.testing.assert_allclose(np.load("y.npy"), HIDDEN @ W2, atol=1e-5)
    gradir("check m.onnx --data x.npy --size N=7")


def test_an_output_without_rows_cannot_run_in_batches(gradir):
    save_model("m.onnx", "(float[N] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }")
    assert "no row for each example" in gradir.refuses("run m.onnx --batch-size 1")
    assert "too large" in gradir.refuses(f"run m.onnx --size N={2**62}")


def test_several_outputs_need_of(gradir):
    save_model("m.onnx", "(float[2] x) => (float[2] a, float[2] b) { a = Exp(x) b = Sin(x) }")
    assert "2 float outputs: 'a', 'b'" in gradir.refuses("grad m.onnx -o g.onnx --wrt x")
    assert "all 1 gradients are right" in gradir("check m.onnx").out


def test_a_model_that_onnxruntime_refuses_does_not_replace_the_old_file(gradir, monkeypatch):
    Path("o.onnx").write_text("the last result")
    monkeypatch.setattr(Tanh, "to_onnx", lambda op, emit, x: emit.node("Mystery", x))
    assert "onnxruntime cannot load it" in gradir.refuses("optimize m.onnx -o o.onnx")


@pytest.mark.parametrize("content", [None, b"", b"not a model"])
@pytest.mark.parametrize(
    "line", ["grad -o g.onnx --wrt x", "optimize -o o.onnx", "run", "inspect", "check"]
)
def test_an_unreadable_model_is_one_message(gradir, line, content):
    if content is not None:
        Path("bad.onnx").write_bytes(content)
    assert "bad.onnx" in gradir.refuses(f"{line.split()[0]} bad.onnx {line.partition(' ')[2]}")


def test_optimize_keeps_the_interface_and_the_values(gradir):
    assert "simplify" in gradir("optimize m.onnx -o o.onnx --device cuda").out
    assert interface("o.onnx") == interface("m.onnx")
    np.testing.assert_allclose(run_file("o.onnx", x=X)["y"], HIDDEN @ W2, atol=1e-5)


@pytest.mark.parametrize("suffix", ["npz", "npy", "safetensors"])
def test_run_saves_the_outputs(gradir, suffix):
    np.save("in.npy", X.astype(np.float64))
    assert "f32[30, 3]" in gradir(f"run m.onnx --data in.npy -o out.{suffix}").out
    (y,) = read_arrays(f"out.{suffix}").values()
    np.testing.assert_allclose(y, HIDDEN @ W2, atol=1e-5)
    assert "overwrite an input" in gradir.refuses("run m.onnx --data x=in.npy -o in.npy")


def test_run_without_data_says_that_the_inputs_are_random(gradir):
    output = gradir("run m.onnx --size N=7").out
    assert "random inputs" in output and "f32[7, 3]" in output


def test_inspect_describes_the_model(gradir):
    output = " ".join(gradir("inspect m.onnx --size N=2 --tensors").out.split())
    for part in ["x f32[N, 4]", "w2 f32[5, 3]", "hidden f32[N, 5] Tanh", "35 numbers in 2"]:
        assert part in output
    assert f"FLOPs {2 * (2 * 4 * 5 + 5 + 2 * 5 * 3)} at N=2" in output
    assert "nothing blocks" in output


def test_inspect_names_what_blocks_a_gradient(gradir):
    model = onnx.load("m.onnx")
    model.opset_import.add(domain="com.example", version=1)
    model.graph.node[-1].domain, model.graph.node[-1].op_type = "com.example", "Mystery"
    onnx.save(model, "m.onnx")
    assert "Mystery" in gradir("inspect m.onnx").out.partition("gradients")[2]


def test_names_from_a_file_cannot_steer_the_terminal(gradir):
    model = onnx.load("m.onnx")
    model.graph.input[0].name = model.graph.node[0].input[0] = "[red]\x1b[2J"
    onnx.save(model, "m.onnx")
    assert "[red]\\x1b[2J" in gradir("inspect m.onnx").out


def test_check_passes_right_gradients_and_catches_a_wrong_rule(gradir, monkeypatch):
    assert "all 3 gradients are right" in gradir("check m.onnx").out
    wrong = registry.GradientRule(lambda op, g, y, x: (g * (1 - y),), takes_wanted=False)
    monkeypatch.setitem(registry._rules, Tanh, wrong)
    assert "2 of 3 gradients are off" in gradir.refuses("check m.onnx")


def test_check_catches_a_wrong_lowering(gradir, monkeypatch):
    monkeypatch.setattr(Tanh, "to_onnx", lambda op, emit, x: emit.node("Sin", x))
    assert "1 of 1 gradients are off" in gradir.refuses("check m.onnx --wrt w1")


def test_ops_lists_the_registries(gradir):
    translated, _, rest = gradir("ops").out.partition("ONNX ops that are expanded")
    carried, _, own = rest.partition("gradir ops")
    assert {"Conv", "LSTM"} <= set(translated.split()) and "NonMaxSuppression" in carried
    assert "ConvFilterGradient" in own
