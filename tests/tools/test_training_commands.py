"""train-step and train."""

import os

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import gradir as gr
from tests.support.onnx_files import (
    LABELS,
    W1,
    W2,
    X,
    cross_entropy,
    interface,
    run_file,
    save_mlp,
    save_model,
    weights_of,
)
from tests.support.processes import run_python

SGD = "--optimizer sgd --lr 0.5"
STEP = "train-step m.onnx -o step.onnx"
TRAIN = "train m.onnx --data d.npz --loss cross-entropy --optimizer adam --lr 0.1 --batch-size 8"
HIDDEN = np.tanh(X @ W1)
MAPS = X.reshape(5, 3, 2, 4)


@pytest.fixture(autouse=True)
def files(gradir):
    save_mlp("m.onnx")
    np.savez("d.npz", x=X, labels=LABELS)


def take_step(**feeds):
    onnx.checker.check_model("step.onnx", full_check=True)
    state = load_file("step.safetensors")
    outputs = run_file("step.onnx", **feeds, **state)
    assert set(outputs) == {"loss", *(f"{name}.next" for name in state)}
    return outputs


@pytest.mark.parametrize(
    "last, flags",
    [("Identity", ""), ("Softmax", ""), ("LogSoftmax", ""), ("Softmax", "--memory checkpoint")],
)
def test_cross_entropy_takes_one_softmax_however_the_model_ends(gradir, last, flags):
    save_mlp("m.onnx", last)
    assert "trains 1 of 2" in gradir(f"{STEP} --loss cross-entropy {SGD} --freeze w1 {flags}").out
    outputs, logits = take_step(x=X, labels=LABELS), HIDDEN @ W2
    errors = np.exp(logits) / np.exp(logits).sum(1, keepdims=True) - np.eye(3)[LABELS]
    assert outputs["loss"] == pytest.approx(cross_entropy(logits, LABELS), rel=1e-5)
    np.testing.assert_allclose(outputs["w2.next"], W2 - 0.5 * HIDDEN.T @ errors / 30, atol=1e-5)
    assert "w1.next" not in outputs


def test_a_softmax_is_found_behind_a_transpose(gradir):
    text = """(float[N, 3, 2, 4] x) => (float[N, 2, 4, 3] y) {
        scaled = Mul(x, weight)  p = Softmax<axis = 1>(scaled)
        y = Transpose<perm = [0, 2, 3, 1]>(p) }"""
    save_model("m.onnx", text, weight=[1, 2, 3, 4])
    line = f"{STEP} --loss cross-entropy {SGD}"
    assert "--class-axis" in gradir.refuses(line)
    assert "not along axis 1" in gradir.refuses(f"{line} --class-axis 1")
    gradir(f"{line} --class-axis -1")
    labels = MAPS.argmin(1)
    expected = cross_entropy(MAPS * [1, 2, 3, 4], labels)
    assert take_step(x=MAPS, labels=labels)["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "adam", "adamw"])
def test_mse_is_a_mean(gradir, optimizer):
    gradir(f"{STEP} --loss mse --optimizer {optimizer} --lr 0.1 --weight-decay 0.1 --clip-norm 1")
    expected = np.mean((HIDDEN @ W2 - X[:, :3]) ** 2)
    assert take_step(x=X, target=X[:, :3].copy())["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_models_own_scalar_can_be_the_loss(gradir):
    text = "(float[N, 4] x) => (float cost) { y = MatMul(x, w) cost = ReduceSum<keepdims = 0>(y) }"
    save_model("m.onnx", text, w=W1)
    gradir(f"{STEP} --loss cost {SGD}")
    np.testing.assert_allclose(take_step(x=X)["w.next"], W1 - 0.5 * X.sum(0)[:, None], atol=1e-5)


@pytest.mark.parametrize(
    "flags, status, message",
    [
        (f"--loss crossentropy {SGD}", 1, "did you mean 'cross-entropy'"),
        (f"--loss y {SGD}", 1, "must be a scalar"),
        (f"--loss mse --freeze w3 {SGD}", 1, "no parameter matches 'w3'"),
        (f"--loss mse --freeze * {SGD}", 1, "nothing to train"),
        (f"--loss cross-entropy --class-axis 2 {SGD}", 1, "out of range"),
        (f"--loss mse --memory 1MiB {SGD}", 1, "--size N="),
        (f"--loss mse --memory some {SGD}", 2, "memory must be"),
        ("--loss mse --optimizer sgd --lr nan", 2, "positive"),
    ],
)
def test_train_step_refuses_with_the_cause(gradir, flags, status, message):
    assert message in gradir.refuses(f"{STEP} {flags}", status)


def test_the_state_file_replaces_only_an_earlier_one(gradir):
    for _ in range(2):
        gradir(f"{STEP} --loss mse {SGD}")
    assert "already a training step" in gradir.refuses(
        f"train-step step.onnx -o s.onnx --loss loss {SGD}"
    )
    save_file({"x": X}, "step.safetensors")
    assert "gradir did not write" in gradir.refuses(f"{STEP} --loss mse {SGD}")


@pytest.mark.parametrize(
    "flags", ["", "--accumulate 3", "--precision float16", "--precision bfloat16"]
)
def test_train_writes_tuned_weights_into_the_original_interface(gradir, flags):
    save_mlp("m.onnx", "Softmax")
    result = gradir(f"{TRAIN} -o t.onnx --epochs 10 --validation d.npz {flags}")
    assert interface("t.onnx") == interface("m.onnx")
    probabilities = run_file("t.onnx", x=X)["y"]
    np.testing.assert_allclose(probabilities.sum(1), 1, rtol=1e-5)
    accuracy = np.mean(probabilities.argmax(1) == LABELS)
    assert accuracy > 0.9 and result.err.endswith(f"validation_accuracy {accuracy:.4g}\n")


def test_a_model_exported_for_one_example_trains_on_batches(gradir):
    gradir(f"{TRAIN} -o any.onnx")
    gradir("optimize m.onnx -o one.onnx --size N=1")
    gradir(f"{TRAIN.replace('m.onnx', 'one.onnx')} -o t.onnx --validation d.npz")
    np.testing.assert_allclose(weights_of("t.onnx")["w1"], weights_of("any.onnx")["w1"], atol=1e-5)
    assert interface("t.onnx") == interface("one.onnx")


def test_hints_name_flags(gradir):
    assert "--memory checkpoint" in gradir.refuses(f"{STEP} --loss mse {SGD} --memory reversible")


def test_resuming_gives_the_same_file(gradir):
    gradir(f"{TRAIN} -o whole.onnx --epochs 3")
    gradir(f"{TRAIN} -o parts.onnx --resume")
    assert "resuming after step 4" in gradir(f"{TRAIN} -o parts.onnx --epochs 3 --resume").err
    np.testing.assert_equal(weights_of("parts.onnx"), weights_of("whole.onnx"))
    os.truncate("parts.checkpoint.safetensors", 900)
    assert "truncated" in gradir.refuses(f"{TRAIN} -o parts.onnx --epochs 4 --resume")


@pytest.mark.parametrize(
    "node, flag, moves",
    [
        ("h = BatchNormalization", "", False),
        ("h = BatchNormalization", "--batch-norm training", True),
        ("h, m, v = BatchNormalization<training_mode=1>", "", True),
        ("h, m, v = BatchNormalization<training_mode=1>", "--batch-norm inference", False),
    ],
)
def test_batch_norm_keeps_the_files_mode_unless_told(gradir, node, flag, moves):
    text = f"""(float[N, 4] x) => (float[N, 3] y) {{
        {node}(x, gamma, beta, mean, var)  y = MatMul(h, w) }}"""
    statistics = {"mean": [3] * 4, "var": [2] * 4}
    save_model("m.onnx", text, gamma=[1] * 4, beta=[0] * 4, w=W1[:, :3], **statistics)
    gradir(f"{TRAIN} -o t.onnx --validation d.npz {flag}")
    w = weights_of("t.onnx")
    assert (w["mean"] < 3).all() if moves else (w["mean"] == 3).all()
    assert interface("t.onnx") == interface("m.onnx")
    h = (X - w["mean"]) / np.sqrt(w["var"] + 1e-5) * w["gamma"] + w["beta"]
    np.testing.assert_allclose(run_file("t.onnx", x=X)["y"], h @ w["w"], atol=1e-5)


def test_dropout_is_on_in_training_and_off_in_the_tuned_model(gradir):
    text = """(float[N, 4] x) => (float[N, 3] y) <float rate = {0.5}, bool on = {1}> {
        h = Dropout(x, rate, on)  y = MatMul(h, w) }"""
    save_model("m.onnx", text, w=W1[:, :3])
    gradir(f"{TRAIN} -o t.onnx")
    assert load_file("t.checkpoint.safetensors")["random/counter"] == 4
    np.testing.assert_allclose(
        run_file("t.onnx", x=X)["y"], X @ weights_of("t.onnx")["w"], atol=1e-5
    )


def test_two_ranks_train_as_one_process_and_fail_with_one_message(gradir):
    line = f"{TRAIN} --batch-size 7 --epochs 4"  # 20 steps, on uneven shards
    gradir(f"{line} -o one.onnx")
    command = f"-m gradir {line} -o two.onnx".split()
    done = run_python(*command, cwd=".", ranks=2)
    assert done.returncode == 0 and done.stdout.count("wrote") == 1, done.stderr
    for name in ("w1", "w2"):
        np.testing.assert_allclose(
            weights_of("two.onnx")[name], weights_of("one.onnx")[name], atol=1e-5
        )
    np.savez("d.npz", x=X, labels=np.append(LABELS[1:], 3))
    done = run_python(*command, cwd=".", ranks=2)
    assert done.returncode == 1 and done.stderr.count("gradir: error: a label is outside") == 1


def test_resuming_needs_the_same_source_model_under_any_name(gradir):
    gradir(f"{TRAIN} -o t.onnx")
    os.rename("m.onnx", "renamed.onnx")
    gradir(f"{TRAIN.replace('m.onnx', 'renamed.onnx')} -o t.onnx --epochs 2 --resume")
    other = onnx.load("renamed.onnx")
    weight = other.graph.initializer[0]
    weight.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(weight), weight.name))
    onnx.save(other, "m.onnx")
    assert "another source model" in gradir.refuses(f"{TRAIN} -o t.onnx --epochs 3 --resume")


@pytest.mark.filterwarnings("ignore:.*step was skipped")
def test_no_model_is_written_after_skipping_every_step(gradir):
    np.savez("d.npz", x=X * np.nan, labels=LABELS)
    result = gradir.attempt(f"{TRAIN} -o t.onnx --precision float16")
    assert result.status == 1 and "all 4 steps were skipped" in result.err
    assert not os.path.exists("t.onnx")


def test_no_model_is_written_with_statistics_that_are_not_finite(gradir):
    text = """(float[N, 4] x) => (float[N, 3] y) {
        h = BatchNormalization(x, gamma, beta, mean, var)  y = MatMul(h, w) }"""
    statistics = {"mean": [0] * 4, "var": [1] * 4}
    save_model("m.onnx", text, gamma=[1] * 4, beta=[0] * 4, w=W1[:, :3], **statistics)
    np.savez("d.npz", x=X * 1e20, labels=LABELS)
    assert "'var' is not finite" in gradir.refuses(f"{TRAIN} -o t.onnx --batch-norm training")


def test_the_outputs_keep_their_mode_and_their_links(gradir):
    os.mkdir("store")
    for name in ("step.onnx", "step.safetensors"):
        os.symlink(f"store/{name}", name)
    gradir(f"{STEP} --loss mse {SGD}")
    os.chmod("store/step.onnx", 0o600)
    gradir(f"{STEP} --loss cross-entropy {SGD}")
    assert os.path.islink("step.onnx") and os.path.islink("step.safetensors")
    assert os.stat("step.onnx").st_mode & 0o777 == 0o600
    assert "labels" in gr.load("store/step.onnx").inputs
