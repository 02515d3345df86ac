"""Callbacks, early stopping, the best weights and the history file."""

import csv
import json
import os

import numpy as np
import pytest

import gradir as gr
from gradir import optim
from gradir.runtime import Metric, load_checkpoint, train
from tests.support.processes import run_python
from tests.support.trainee import disturb

# The weight goes from 0 to 10, by a tenth of the way in each of an epoch's two steps.
DATA, HELD_OUT = {"y": np.full(4, 10.0)}, {"y": np.full(3, 5.0)}
WEIGHTS = 10 * (1 - 0.81 ** np.arange(1, 10))  # the third is nearest to 5


def model():
    y, w = gr.input("y", ("batch",)), gr.parameter("w", 0.0)
    return gr.Graph({"loss": gr.mean((y - w) ** 2), "fit": -gr.mean(abs(y - w)), "echo": y * w})


def run(session=None, **options):
    session = session or gr.compile(gr.training_step(model(), optim.SGD(0.05)))
    validation = gr.compile(model()), HELD_OUT
    defaults = {"epochs": 9, "batch_size": 2, "validation": validation, "progress": False}
    history = train(session, DATA, **defaults | options)
    return session.state["w"], history


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def test_callbacks_see_each_step_and_epoch_and_can_stop_the_run(path):
    steps, epochs = [], []

    def on_step(at):
        steps.append((at.epoch, at.step, at.values["loss"]))
        if at.step == 5:
            at.stop()

    def on_epoch(at):
        epochs.append((at.epoch, at.step, at.values["validation_loss"], len(at.history["loss"])))

    options = {"on_step": on_step, "on_epoch": on_epoch, "checkpoint": path, "resume": True}
    run(**options)
    np.testing.assert_allclose(steps, [(n // 2 + 1, n + 1, 100 * 0.81**n) for n in range(5)], 1e-5)
    np.testing.assert_allclose(
        epochs, [(n, 2 * n, (WEIGHTS[n - 1] - 5) ** 2, n) for n in (1, 2)], 1e-5
    )
    np.testing.assert_equal(run(**options), run())


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(
    "options, epochs, kept",
    [
        ({"patience": 2}, 5, 5),
        ({"patience": 2, "keep_best": True}, 5, 3),
        ({"keep_best": True, "maximize": "validation_fit"}, 9, 3),
        ({"keep_best": True, "patience": 1, "validation": None}, 9, 9),
    ],
)
def test_early_stopping_and_the_best_weights(path, on_disk, options, epochs, kept):
    w, history = run(checkpoint=path if on_disk else None, **options)
    assert len(history["loss"]) == epochs
    assert w == pytest.approx(WEIGHTS[kept - 1], 1e-5)


def test_the_best_weights_are_a_checkpoint_and_the_run_continues_from_the_last(path):
    options = {"checkpoint": path, "resume": True, "keep_best": True}
    stopped = run(patience=1, **options)
    np.testing.assert_equal(run(patience=1, **options), stopped)
    np.testing.assert_equal(run(**options), run(keep_best=True))
    load_checkpoint(inference := gr.compile(model()), path.with_name("run.best.safetensors"))
    assert inference.state["w"] == stopped[0]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("call", range(1, 13))
def test_a_failure_at_any_rename_leaves_a_run_that_resumes_bit_equal(path, monkeypatch, call):
    metrics = {"echoes": Metric(["echo"], np.asarray, lambda echo: [echo.sum(), echo.size])}
    options = {"patience": 1, "keep_best": True, "metrics": metrics}
    files = {"checkpoint": path, "resume": True, "history_file": path.with_name("h.jsonl")}
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(os, "replace", os.replace)
        disturb(os, "replace", call, "raise")
        run(checkpoint_every=3, **options | files)
    np.testing.assert_equal(found := run(**options | files), run(**options))
    rows = [json.loads(line) for line in files["history_file"].read_text().splitlines()]
    assert [row["echoes"] for row in rows] == [x.tolist() for x in found[1]["echoes"]]
    assert sorted(os.listdir(path.parent)) == ["h.jsonl", "run.best.safetensors", path.name]


def test_best_weights_that_are_gone_or_foreign_are_reported(path):
    options = {"checkpoint": path, "resume": True, "keep_best": True}
    run(epochs=4, **options)
    path.with_name("run.best.safetensors").unlink()
    with pytest.warns(UserWarning, match="epoch 3 (are no longer|had the best)"):
        assert run(**options)[0] == pytest.approx(WEIGHTS[4], 1e-5)
    path.replace(path.with_name("run.best.safetensors"))
    with pytest.raises(gr.FileError, match="is in the way of the best weights"):
        run(**options)


def test_the_history_file_follows_a_run_that_gains_validation(path):
    options = {"checkpoint": path, "resume": True, "history_file": path.with_name("h.csv")}
    run(epochs=1, validation=None, **options)
    _, history = run(epochs=3, **options)
    rows = list(csv.DictReader(options["history_file"].read_text().splitlines()))
    found = {name: [float(row[name]) for row in rows] for name in rows[0]}
    np.testing.assert_equal(found, {"epoch": [1, 2, 3], **history})
    assert np.isnan(history["validation_loss"]).tolist() == [True, False, False]


def test_a_callback_may_lower_the_learning_rate(path):
    def lowering(epochs, **options):
        step = gr.training_step(model(), optim.SGD(gr.state("rate", 0.05)))
        session = gr.compile(step)

        def on_epoch(at):
            session.load_state({"rate": session.state["rate"] / 2})

        return run(session, epochs=epochs, on_epoch=on_epoch, **options)

    options = {"checkpoint": path, "resume": True, "save_frozen": False}
    lowering(1, **options)
    np.testing.assert_equal(found := lowering(2, **options), lowering(2))
    assert found[0] == pytest.approx(10 * (1 - 0.81 * 0.95**2), 1e-5)


def test_the_validation_session_keeps_the_weights_that_training_ended_with():
    session, inference = gr.compile(gr.training_step(model(), optim.SGD(0.05))), gr.compile(model())
    w, _ = run(session, validation=(inference, HELD_OUT), keep_best=True)
    session.run(DATA)
    assert inference.state["w"] == w != session.state["w"]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"patience": 0}, "patience must be"),
        ({"patience": 1, "minimize": "val_loss"}, "no 'val_loss' to minimize\n.*validation_loss"),
        ({"keep_best": True, "minimize": "loss", "maximize": "fit"}, "not both"),
        ({"on_epoch": [print]}, "on_epoch must be a function"),
        ({"history_file": "history.txt"}, "end it in .csv or .jsonl"),
        ({"metrics": [Metric.perplexity()]}, "must be a dict"),
        ({"metrics": {"iou": Metric.mean_iou()}}, "finds no such outputs"),
        ({"metrics": {"loss": Metric.perplexity()}}, "name of an output"),
    ],
)
def test_bad_options_are_refused_before_the_first_step(options, message):
    with pytest.raises(gr.GradirError, match=message):
        run(on_step=pytest.fail, **options)


def test_ranks_stop_together_and_end_with_the_same_best_weights_and_metrics(tmp_path):
    script = """
import numpy as np, gradir as gr
from gradir.runtime import Dataset, Metric, ShardedSession, train
from tests.support.trainee import DATA, RUN, classifier

class Logged(Dataset):
    taken = 0
    def __len__(self):
        return 43
    def take(self, rows, epoch):
        self.taken += len(rows)
        return {name: array[rows] for name, array in DATA.items()}

def run(make, **options):
    session = make(gr.training_step(classifier(), gr.optim.Adam(0.05)))
    rank = getattr(session, "rank", 0)
    stop = options.pop("stop", None)
    history = train(
        session, data := Logged(), validation=(gr.compile(classifier()), DATA),
        metrics={"confusion": Metric.confusion_matrix()}, maximize="validation_loss", patience=2,
        keep_best=True, on_step=lambda at: rank and at.step == stop and at.stop(), **RUN | options,
    )
    return session.state["w2"], history, data.taken

alone, whole = run(gr.compile), run(ShardedSession)
assert len(whole[1]["loss"]) == 3 and whole[2] in (63, 66)
np.testing.assert_allclose(whole[0], alone[0], atol=1e-5)
for name in ["confusion", "validation_confusion"]:
    np.testing.assert_equal(whole[1][name], alone[1][name])
options = {"checkpoint": "run.safetensors", "resume": True, "history_file": "h.csv"}
assert len(run(ShardedSession, stop=7, **options)[1]["loss"]) == 1
np.testing.assert_equal(run(ShardedSession, **options)[:2], whole[:2])
"""
    done = run_python("-c", script, cwd=tmp_path, ranks=2)
    assert done.returncode == 0, done.stderr
    assert len((tmp_path / "h.csv").read_text().splitlines()) == 4


def parabola(dtype="float32"):
    w = gr.parameter("w", np.ones(1, dtype))
    return gr.Graph({"loss": gr.mean((gr.input("x", ("n", 1)) * w.astype("float32")) ** 2)})


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_validation_session_ends_with_the_best_weights(dtype):
    session = gr.compile(gr.training_step(parabola(dtype), optim.SGD(0.25), loss_scale=1))
    validator, data = gr.compile(parabola(dtype)), {"x": np.ones((2, 1))}
    options = {"keep_best": True, "maximize": "validation_loss", "progress": False}
    train(session, data, epochs=3, validation=(validator, data), **options)
    assert session.state["w"] == validator.state["w"] == 0.5


def test_a_rate_that_a_callback_set_stays_in_the_checkpoint_of_a_continued_session(tmp_path):
    step = gr.training_step(parabola(), optim.SGD(gr.state("rate", 0.25)))
    first, second, data = gr.compile(step), gr.compile(step), {"x": np.ones((2, 1))}
    options = {"checkpoint": tmp_path / "run", "resume": True, "save_frozen": False}
    train(first, data, on_epoch=lambda _: first.load_state({"rate": 0.125}), **options)
    train(first, data, epochs=2, **options)
    train(second, data, epochs=3, **options)
    assert second.state["w"] == 0.5 * 0.75**2
