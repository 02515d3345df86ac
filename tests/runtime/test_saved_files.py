"""Files that earlier releases wrote must open, and give the same results, for ever."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import gradir as gr
from gradir.runtime import load_checkpoint, train
from tests.support.saved_files import DATA, RUN, STEPS, graphs, steered_run

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=["format_1"])
def folder(request, tmp_path):
    return shutil.copytree(FIXTURES / request.param, tmp_path / "copy")


def assert_expected(folder, name, found):
    expected = json.loads((folder / "expected.json").read_text())[name]
    np.testing.assert_allclose(found, expected, atol=2e-5)


def test_a_model(folder):
    model = gr.load(folder / "model.onnx")
    result = gr.compile(model, device="cpu").run({"images": DATA["images"][:2]})
    assert_expected(folder, "logits", result["logits"])
    assert model.parameters.keys() == graphs()[0].parameters.keys()


def test_a_training_step(folder):
    session = gr.compile(gr.load(folder / "step.onnx"), device="cpu")
    assert_expected(folder, "losses", [session.run(DATA)["loss"] for _ in range(STEPS)])


@pytest.mark.parametrize("source", ["file", "python"])
def test_a_run_that_stopped_within_an_epoch(folder, source):
    step = gr.load(folder / "step.onnx") if source == "file" else graphs()[1]
    session = gr.compile(step, device="cpu")
    history = train(session, DATA, checkpoint=folder / "run.safetensors", resume=True, **RUN)
    assert_expected(folder, "history", history["loss"])
    assert_expected(folder, "head/kernel", session.state["head/kernel"])


def test_a_checkpoint_in_a_loop_of_ones_own(folder):
    session = gr.compile(graphs()[1], device="cpu")
    load_checkpoint(session, folder / "run.safetensors")
    assert session.state["optimizer.step"] == 4


@pytest.mark.parametrize("release", ["first", "second"])
def test_the_runs_that_each_release_wrote(folder, release):
    path = shutil.copy(FIXTURES / "checkpoint_1" / f"{release}.safetensors", folder)
    session = gr.compile(graphs()[1], device="cpu")
    history = train(session, DATA, checkpoint=path, resume=True, save_frozen=False, **RUN)
    assert_expected(folder, "history", history["loss"])
    assert_expected(folder, "head/kernel", session.state["head/kernel"])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("folder", ["checkpoint_2"], indirect=True)
def test_a_run_of_the_changing_state_with_metrics_and_best_weights(folder):
    state, history = steered_run(checkpoint=folder / "run.safetensors", resume=True)
    assert_expected(folder, "head/kernel", state["head/kernel"])
    for name in ("loss", "confusion"):
        assert_expected(folder, name, history[name])
