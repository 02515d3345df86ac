"""Losses, schedules, heads, adapters and early stopping, on the command line."""

import csv
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

from tests.support.commands import last_means
from tests.support.onnx_files import (
    LABELS,
    W1,
    W2,
    X,
    cross_entropy,
    run_file,
    save_mlp,
    save_model,
    weights_of,
)
from tests.support.text_models import HEAD, HIDDEN, TABLE, next_token_loss, save_language_model

pytestmark = pytest.mark.filterwarnings("default::UserWarning")
STEP = "train-step m.onnx -o step.onnx --optimizer sgd --lr 0.5"
TRAIN = "train m.onnx -o t.onnx --kernels portable --data d.npz --optimizer sgd"
CLASSIFY = f"{TRAIN} --loss cross-entropy --lr 0.5"
IDS = np.array([[4, 5, 6, 0], [0, 0, 7, 8], [9, 4, 0, 0]])
MASK = (IDS > 0).astype(np.int64)
PAIRS = [(4, 5), (5, 6), (7, 8), (9, 4)]


@pytest.fixture(autouse=True)
def files(gradir):
    save_mlp("m.onnx")
    np.savez("d.npz", x=X, labels=LABELS)


def take_step(**feeds):
    return run_file("step.onnx", **feeds, **load_file("step.safetensors"))


def test_next_token_ignores_padding_on_either_side(gradir):
    save_language_model()
    gradir(f"{STEP} --loss next-token")
    outputs, (tokens, following) = take_step(input_ids=IDS, attention_mask=MASK), np.array(PAIRS).T
    assert outputs["loss"] == pytest.approx(next_token_loss(PAIRS), rel=1e-5)
    hidden = np.tanh(TABLE[tokens] @ HIDDEN)
    weights = np.exp(hidden @ HEAD)
    errors = weights / weights.sum(1, keepdims=True) - np.eye(10)[following]
    np.testing.assert_allclose(outputs["head.next"], HEAD - 0.5 * hidden.T @ errors / 4, atol=1e-5)


def test_next_token_ignores_a_token_or_a_negative_label(gradir):
    save_language_model(mask=False)
    gradir(f"{STEP} --loss next-token --ignore-label 0")
    assert take_step(input_ids=IDS)["loss"] == pytest.approx(
        next_token_loss([*PAIRS, (0, 7)]), 1e-5
    )
    gradir(f"{STEP} --loss next-token --ignore-label -100")
    loss = take_step(input_ids=IDS, labels=np.where(IDS == 5, 5, -100))["loss"]
    assert loss == pytest.approx(next_token_loss([(4, 5)]), rel=1e-5)


@pytest.mark.parametrize(
    "labels, pairs", [({}, PAIRS), ({"labels": np.where(IDS < 6, -100, IDS)}, PAIRS[1:3])]
)
def test_next_token_on_arrays_reads_labels_if_there_are_any(gradir, labels, pairs):
    save_language_model()
    np.savez("d.npz", input_ids=IDS, attention_mask=MASK, **labels)
    means = last_means(gradir(f"{TRAIN} --loss next-token --lr 1e-12 --batch-size 2"))
    assert means["loss"] == pytest.approx(next_token_loss(pairs), rel=1e-3)


def test_a_padding_mask_is_not_taken_for_an_attention_mask(gradir):
    text = (
        "(int64[N, T] ids, bool[N, T] padding_mask) => (float[N, T, 10] y) { y = Gather(w, ids) }"
    )
    save_model("m.onnx", text, w=TABLE @ HIDDEN @ HEAD)
    assert "padding counts in the loss" in gradir(f"{STEP} --loss next-token").err


def test_labels_are_not_shifted_twice(gradir):
    save_language_model(mask=False)
    np.savez("d.npz", input_ids=IDS[:, :-1], labels=IDS[:, 1:])
    assert "shift them again" in gradir.refuses(f"{TRAIN} --loss next-token --lr 1")


@pytest.mark.parametrize("flags", ["", "--batch-size 7", "--accumulate 4"])
def test_an_ignored_label_counts_neither_in_the_loss_nor_in_the_accuracy(gradir, flags):
    counts = X[:, 3] > 0
    np.savez("d.npz", x=X, labels=np.where(counts, LABELS, 255))
    means = last_means(gradir(f"{CLASSIFY} --lr 1e-12 --ignore-label 255 {flags}"))
    logits, labels = np.tanh(X[counts] @ W1) @ W2, LABELS[counts]
    expected = {
        "loss": cross_entropy(logits, labels),
        "accuracy": np.mean(logits.argmax(1) == labels),
    }
    assert means == pytest.approx(expected, rel=1e-3)


def test_an_ignored_target_does_not_count(gradir):
    gradir(f"{STEP} --loss mse --ignore-label -1")
    target = np.where(X[:, :3] > 0, X[:, :3], np.float32(-1))
    expected = np.mean((np.tanh(X @ W1) @ W2 - target)[target > 0] ** 2)
    assert take_step(x=X, target=target)["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "flags, rates",
    [
        ("--warmup 4", [0.25, 0.5, 0.75, 1, 1, 1]),
        ("--schedule linear --warmup 2", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("--schedule cosine --decay-steps 3", [1, 0.75, 0.25, 0, 0, 0]),
    ],
)
def test_a_schedule_spans_the_run(gradir, flags, rates):
    text = "(float[N, 4] x) => (float y) { p = Mul(x, w)  y = ReduceMean<keepdims = 0>(p) }"
    save_model("m.onnx", text, w=[1, 2, 3, 4])
    np.savez("d.npz", x=np.full((5, 4), 4))  # each weight's gradient is 1
    gradir(f"{TRAIN} --loss y --lr 1 --epochs 2 --batch-size 2 {flags}")
    np.testing.assert_allclose(weights_of("t.onnx")["w"], np.arange(1, 5) - sum(rates), atol=1e-5)


def test_a_saved_step_says_how_long_a_schedule_it_assumes(gradir):
    assert "1000 steps" in gradir(f"{STEP} --loss mse --schedule cosine").err
    assert not gradir(f"{STEP} --loss mse --schedule cosine --decay-steps 50").err


def test_lora_is_merged_into_the_original_nodes_and_saved_alone(gradir):
    text = """(float[N, 4] x) => (float[N, 3] y) {
        p = MatMul(x, "fc.weight")  h = Tanh(p)  y = MatMul(h, w2) }"""
    save_model("m.onnx", text, **{"fc.weight": W1, "w2": W2})
    flags = "--lora 2 --lora-alpha 6 --lora-targets fc --save-adapter new/adapter --epochs 3"
    result = gradir(f"{CLASSIFY} --optimizer momentum {flags}")
    assert "trains 2 of 4 parameters (18 of 53 numbers)" in result.out
    adapter, tuned = load_file("new/adapter/adapter_model.safetensors"), weights_of("t.onnx")
    a, b = (adapter[name] for name in sorted(adapter))
    config = json.loads(Path("new/adapter/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (2, 6) and abs(b).max() > 0.01
    np.testing.assert_allclose(tuned["fc.weight"], W1 + 3 * (b @ a).T, atol=1e-5)
    np.testing.assert_equal(tuned["w2"], np.float32(W2))
    assert onnx.load("t.onnx").graph.node == onnx.load("m.onnx").graph.node
    assert not {"fc.weight", "w2"} & load_file("t.checkpoint.safetensors").keys()


def test_a_step_trains_the_adapters_and_the_new_head(gradir):
    gradir("optimize m.onnx -o one.onnx --size N=1")
    line = STEP.replace("m.onnx", "one.onnx")
    gradir(f"{line} --loss cross-entropy --head 7 --lora 2 --dynamic-batch")
    outputs = take_step(x=X, labels=LABELS + 4)
    shapes = {value.shape for name, value in outputs.items() if value.ndim == 2}
    assert shapes == {(2, 4), (5, 2), (5, 7)}


def test_a_new_head_can_be_trained_alone_and_has_no_old_class_names(gradir):
    model = onnx.load("m.onnx")
    model.metadata_props.add(key="class_names", value='["a", "b", "c"]')
    onnx.save(model, "m.onnx")
    gradir(f"{CLASSIFY} --head 4 --trainable w2*")
    tuned = weights_of("t.onnx")
    assert tuned["w2"].shape == (5, 4) and (tuned["w1"] == np.float32(W1)).all()
    assert "class_names" not in {entry.key for entry in onnx.load("t.onnx").metadata_props}


def test_a_run_with_adapters_and_a_head_resumes(gradir):
    line = f"{CLASSIFY} --lora 2 --head 4 --seed 5 --optimizer adam --warmup 3 --batch-size 16"
    gradir(f"{line} --epochs 2 -o whole.onnx")
    gradir(line)
    gradir(f"{line} --epochs 2 --resume")
    np.testing.assert_equal(weights_of("t.onnx"), weights_of("whole.onnx"))


def test_a_run_does_not_resume_with_another_scale_of_its_adapters(gradir):
    gradir(f"{CLASSIFY} --lora 2 --lora-alpha 32")
    error = gradir.refuses(f"{CLASSIFY} --lora 2 --resume")
    assert "is of a run with --lora 2 --lora-alpha 32" in error


def test_a_run_stops_early_and_keeps_its_best_epoch(gradir):
    np.savez("v.npz", x=X, labels=(LABELS + 1) % 3)  # training makes this worse in the end
    gradir(
        f"{CLASSIFY} --validation v.npz --epochs 50 --early-stopping 2 --keep-best --history h.csv"
    )
    with open("h.csv") as file:
        losses = [float(row["validation_loss"]) for row in csv.DictReader(file)]
    assert len(losses) == np.argmin(losses) + 3 < 50
    kept = cross_entropy(run_file("t.onnx", x=X)["y"], (LABELS + 1) % 3)
    assert kept == pytest.approx(min(losses), rel=1e-5)


def test_the_best_epoch_may_be_that_of_the_highest_accuracy(gradir):
    gradir(
        f"{CLASSIFY} --validation d.npz --epochs 8 --keep-best --monitor accuracy --history h.jsonl"
    )
    rows = map(json.loads, Path("h.jsonl").read_text().splitlines())
    kept = np.mean(run_file("t.onnx", x=X)["y"].argmax(1) == LABELS)
    assert kept == pytest.approx(max(row["validation_accuracy"] for row in rows))


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--lora-targets w1", "--lora-targets applies only with --lora"),
        ("--save-adapter a", "--save-adapter applies only with --lora"),
        ("--lora 2 --save-adapter d.npz/a", "d.npz is a file"),
        ("--lora 2 --save-adapter a", "PEFT could not find the layer 'w1'"),
        ("--lora 2 --lora-targets w3", "'w3'"),
        ("--decay-steps 5", "applies only with --schedule"),
        ("--monitor accuracy", "applies only with --early-stopping or --keep-best"),
        ("--history d.npz", "would overwrite an input"),
        ("--loss next-token", "no input clearly takes token ids"),
        ("--loss hidden --ignore-label 0", "--ignore-label applies only to"),
    ],
)
def test_flags_that_cannot_apply_are_refused(gradir, flags, message):
    assert message in gradir.refuses(f"{CLASSIFY} {flags}")
