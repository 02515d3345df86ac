"""What the commands say of a guess, and runs that began under an earlier release's guesses.

Each checkpoint in the fixtures was written by `gradir train` of the release that its number names,
with the flags of `TRAIN`: after one epoch, and after resuming to three. Never regenerate them.
"""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

import gradir as gr
from gradir.runtime import train
from gradir.tools.commands.objective import with_loss
from tests.support.checks import assert_close
from tests.support.onnx_models import make_model
from tests.support.saved_files import write_format_1

FIXTURES = Path(__file__).parents[1] / "fixtures" / "weight_rules"
IDS = np.arange(12) % 6
DATA = {"ids": IDS, "labels": (IDS + 1) % 6}
CHECKPOINT = "o.checkpoint.safetensors"
TRAIN = "train model.onnx -o o.onnx --data d.npz --loss cross-entropy --lr 0.1 --batch-size 4"
TRAIN += " --device cpu --kernels portable"


@pytest.fixture(autouse=True)
def files(gradir):
    """The model has a tied table, a recorded buffer, anchors, and a bias in a Constant node."""
    shutil.copy(FIXTURES / "model.onnx", ".")
    np.savez("d.npz", **DATA)


def stored(path):
    graph = onnx.load(path).graph
    tensors = {t.name: t for t in graph.initializer}
    tensors |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    return {name: onnx.numpy_helper.to_array(tensor) for name, tensor in tensors.items()}


def changed():
    before, after = stored("model.onnx"), stored("o.onnx")
    return {name for name in before if not np.array_equal(before[name], after[name])}


def test_inspect_gives_the_reason_for_each_guess(gradir):
    guesses = gradir("inspect model.onnx").out.partition("guesses\n")[2]
    rows = {line.split()[0]: line for line in guesses.splitlines()}
    assert "kept fixed" in rows["anchors"] and "named like a buffer" in rows["anchors"]
    assert "tied to val_7" in rows["table"] and "trained" in rows["shift"]
    assert "inv_freq" not in rows and "--trainable" in rows


def test_what_lora_freezes_is_not_called_a_guess(gradir):
    out = gradir(f"{TRAIN} --optimizer sgd --lora 1").out
    assert "guess: anchors: kept fixed" in out and "shift" not in out


def test_train_says_what_it_guessed_and_writes_both_copies_of_a_tie(gradir):
    assert "guess: anchors: kept fixed" in gradir(f"{TRAIN} --optimizer sgd").out
    assert changed() == {"table", "val_7", "shift"}
    np.testing.assert_array_equal(stored("o.onnx")["val_7"], stored("o.onnx")["table"].T)


def test_flags_overrule_a_guess_either_way(gradir):
    said = gradir(f"{TRAIN} --optimizer sgd --trainable * anchors --freeze shift").out
    assert "guess: anchors" not in said and "guess: shift" not in said
    assert changed() == {"table", "val_7", "anchors"}


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("rules", [1, 2])
def test_an_earlier_releases_run_ends_as_it_would_have(gradir, rules, optimizer):
    shutil.copy(FIXTURES / f"{rules}_{optimizer}_epoch_1.safetensors", CHECKPOINT)
    for epochs in 2, 3:  # the second time, the checkpoint is of today's format
        gradir(f"{TRAIN} --optimizer {optimizer} --epochs {epochs} --resume")
    expected = load_file(FIXTURES / f"{rules}_{optimizer}_epoch_3.safetensors")
    assert changed() == {"table", "val_7", "anchors"} | ({"inv_freq"} if rules == 1 else set())
    for name in changed():
        assert_close(stored("o.onnx")[name], expected[name])


def resume(model):
    step = gr.training_step(with_loss(model, "cross-entropy", None, None), gr.optim.Adam(0.1))
    session = gr.compile(step, device="cpu", kernels="portable")
    train(session, DATA, epochs=3, batch_size=4, checkpoint=CHECKPOINT, resume=True, progress=False)
    return session.state


@pytest.mark.parametrize("rules", [1, 2])
def test_a_program_is_told_which_rules_resume_its_run(rules):
    shutil.copy(FIXTURES / f"{rules}_adam_epoch_1.safetensors", CHECKPOINT)
    with pytest.raises(gr.FileError, match=f"weight_rules={rules}"):
        resume(gr.load("model.onnx"))
    state = resume(gr.load("model.onnx", weight_rules=rules))
    for name, value in load_file(FIXTURES / f"{rules}_adam_epoch_3.safetensors").items():
        assert_close(state[name], value)


def test_a_program_is_warned_if_only_a_buffer_stops_training():
    shutil.copy(FIXTURES / "1_adam_epoch_1.safetensors", CHECKPOINT)
    with pytest.warns(UserWarning, match=r"trained 'inv_freq', which is now fixed.*weight_rules=1"):
        state = resume(gr.load("model.onnx", weight_rules=2))
    assert_close(state["inv_freq"], load_file(FIXTURES / "1_adam_epoch_1.safetensors")["inv_freq"])


def test_an_old_checkpoint_need_not_hold_what_was_a_constant():
    text = "g (float[n, 6] x) => (y) { a = Sub(x, centre) y = MatMul(a, w) }"
    rng = np.random.default_rng(0)
    onnx.save(make_model(text, centre=rng.normal(size=6), w=rng.normal(size=(6, 2))), "m.onnx")
    assert "centre" not in gr.load("m.onnx", weight_rules=2).state
    write_format_1({"w": np.ones((6, 2), "float32")}, Path("old.safetensors"))
    session = gr.compile(gr.load("m.onnx"))
    gr.runtime.load_checkpoint(session, "old.safetensors")
    assert (session.state["w"] == 1).all() and "centre" in session.state
