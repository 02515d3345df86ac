import json
import signal
import tracemalloc
import warnings

import numpy as np
import pytest
import safetensors.numpy

import gradir as gr
from gradir import nn, optim
from gradir.passes import DynamicScale
from gradir.runtime import load_checkpoint, save_checkpoint, train
from tests.support.processes import run_python
from tests.support.saved_files import write_format_1
from tests.support.trainee import DATA, RUN, classifier, disturb, step


@pytest.fixture(scope="module")
def uninterrupted():
    session = gr.compile(step(0.3), threads=1)
    history = train(session, DATA, validation=(gr.compile(classifier(), threads=1), DATA), **RUN)
    return session.state, history


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def resume(path, graph=None, data=DATA, **options):
    session = gr.compile(graph or step(0.3), threads=1)
    validation = gr.compile(classifier(), threads=1), DATA
    options = RUN | {"resume": True, "validation": validation} | options
    history = train(session, data, checkpoint=path, **options)
    return session.state, history


def steps_in(path):
    return safetensors.numpy.load_file(path)["optimizer.step"]


@pytest.mark.parametrize(
    "disturbance, saved_steps",
    [
        ({"in_write": [4, "SIGKILL"], "checkpoint_every": 3}, 9),
        ({"in_step": [12, "SIGINT"]}, 12),
        ({"in_step": [5, "SIGTERM"]}, 5),
    ],
)
def test_a_killed_process_resumes_bit_equal(path, uninterrupted, disturbance, saved_steps):
    options = json.dumps({"rate": 0.3, "checkpoint": path.name, **disturbance})
    done = run_python("-m", "tests.support.trainee", options, cwd=path.parent)
    assert done.returncode == -signal.Signals[next(iter(disturbance.values()))[1]], done.stderr
    assert steps_in(path) == saved_steps
    np.testing.assert_equal(resume(path), uninterrupted)
    assert list(path.parent.iterdir()) == [path]


def test_a_run_resumes_bit_equal_from_every_step(path, uninterrupted):
    session = gr.compile(step(0.3), threads=1)
    validation = gr.compile(classifier(), threads=1), DATA
    for done in range(1, 20):
        vars(session).pop("run", None)
        disturb(session, "run", 2, "raise")
        with pytest.raises(RuntimeError):
            train(
                session,
                DATA,
                validation=validation,
                checkpoint=path,
                checkpoint_every=1,
                resume=True,
                **RUN,
            )
        assert steps_in(path) == done
        session.load_state({k: np.zeros_like(session.state[k]) for k in session.graph.updates})
    np.testing.assert_equal(resume(path), uninterrupted)


def test_a_finished_run_can_be_extended_or_repeated(path, uninterrupted):
    resume(path, epochs=1)
    np.testing.assert_equal(resume(path), uninterrupted)
    np.testing.assert_equal(resume(path), uninterrupted)
    resume(path, epochs=1, resume=False)
    assert steps_in(path) == 5


def test_given_batches_resume_where_they_stopped(path):
    batches = [{k: v[i : i + 8] for k, v in DATA.items()} for i in range(0, 40, 8)]

    def failing(epoch):
        yield from batches[: 2 if epoch else None]
        if epoch:
            raise OSError

    options = {"batch_size": None, "epochs": 2}
    with pytest.raises(OSError):
        resume(path, data=failing, checkpoint_every=1, **options)
    with pytest.raises(gr.FileError, match="unfinished run"):
        resume(path, data=batches, resume=False, **options)
    expected = resume(path.with_name("other"), data=batches, **options)
    np.testing.assert_equal(resume(path, data=batches, **options), expected)


@pytest.mark.parametrize(
    "graph, options, message",
    [
        (step(0.3, hidden=6), {}, r"another model.* 'w1' is f32\[5, 7\], not f32\[5, 6\]"),
        (step(0.3, activation=nn.relu), {}, "another model: the layers differ"),
        (step(0.3, activation=nn.relu), {"resume": False}, "another model"),
        (gr.training_step(classifier(0.3), optim.SGD(0.1)), {}, "or optimizer: it has 'opt"),
        (gr.training_step(classifier(0.3), optim.SGD(0.1, 0.9)), {}, "has no 'w1.velocity'"),
        (None, {"batch_size": 9}, "batch size 10, not 9"),
        (None, {"seed": 4}, "seed 0, not 4"),
        (None, {"data": {k: v[1:] for k, v in DATA.items()}}, "examples 43, not 42"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(path, graph, options, message):
    resume(path, epochs=1)
    before = path.read_bytes()
    with pytest.raises(gr.FileError, match=message):
        resume(path, graph, **options)
    assert path.read_bytes() == before


def test_a_model_that_differs_only_in_its_rate_is_another_model(path):
    def run(rate):
        y = nn.Conv2d("conv", 1, 1, 3, rate=rate)(gr.input("x", ("batch", 4, 4, 1)))
        session = gr.compile(gr.training_step(gr.Graph({"loss": y.mean()}), optim.SGD(0.1)))
        train(session, {"x": np.ones((2, 4, 4, 1))}, checkpoint=path, resume=True, progress=False)

    run(2)
    with pytest.raises(gr.FileError, match="the layers differ"):
        run(3)


def test_damage_anywhere_is_refused_and_nothing_is_overwritten(path):
    resume(path, epochs=1)
    whole, rng, session = path.read_bytes(), np.random.default_rng(0), gr.compile(step(0.3))
    damaged = [whole[:length] for length in [0, 7, *rng.integers(len(whole), size=40)]]
    for place in rng.integers(len(whole), size=200):
        damaged.append(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
    for content in damaged:
        path.write_bytes(content)
        with pytest.raises(gr.FileError, match=path.name):
            train(session, DATA, checkpoint=path, resume=True, **RUN)
        assert path.read_bytes() == content
    np.testing.assert_equal(session.state, dict(session.graph.state))


@pytest.mark.parametrize(
    "metadata, message",
    [(None, "not a gradir checkpoint"), ({"gradir.checkpoint": "3"}, "format '3'")],
)
def test_other_safetensors_are_refused(path, metadata, message):
    safetensors.numpy.save_file(dict(step().state), path, metadata)
    with pytest.raises(gr.FileError, match=message):
        resume(path, resume=False)


@pytest.mark.filterwarnings("ignore:the data differs")
def test_divergence_keeps_the_last_sound_checkpoint(path):
    resume(path, epochs=1)
    before = path.read_bytes()
    with pytest.raises(gr.GradirError, match="diverged"):
        resume(path, data=DATA | {"x": DATA["x"] * np.inf}, checkpoint_every=1)
    assert path.read_bytes() == before


def test_a_checkpoint_loads_into_the_inference_graph(path):
    trained, inference = gr.compile(step()), gr.compile(classifier())
    trained.run(DATA)
    save_checkpoint(trained, path)
    load_checkpoint(inference, path)
    np.testing.assert_allclose(
        inference.run(DATA)["logits"], trained.run(DATA)["logits"], atol=1e-6
    )


@pytest.mark.parametrize("name", ["run.safetensors", "link.safetensors"])
def test_a_second_run_on_one_checkpoint_is_refused(path, name):
    path.with_name("link.safetensors").symlink_to(path)

    def batches(epoch):
        yield DATA
        options = json.dumps({"checkpoint": name, "resume": True})
        second = run_python("-m", "tests.support.trainee", options, cwd=path.parent)
        assert second.returncode == 1 and f"{name} is in use by another run" in second.stderr
        yield DATA

    train(gr.compile(step()), batches, checkpoint=path, checkpoint_every=1, progress=False)
    assert steps_in(path) == 2


def test_a_checkpoint_of_another_source_is_not_resumed(path):
    resume(path, epochs=1, source="a")
    resume(path, epochs=2)
    with pytest.raises(gr.FileError, match="another source model"):
        resume(path, source="b")
    resume(path, source="b", resume=False)
    with pytest.warns(UserWarning, match="nothing is trained"):
        resume(path, source="b", epochs=3)


def test_statistics_that_overflow_are_an_error_though_the_loss_is_finite(path):
    x, peak = gr.input("x", ("batch",)), gr.state("peak", [-np.inf, -np.inf])
    y = gr.assign(peak, gr.maximum(peak, gr.max(x * x)), carrier=x * 0)
    graph = gr.training_step(gr.Graph({"loss": y.mean() + gr.parameter("w", 0.0)}), optim.SGD(1))
    train(gr.compile(graph), {"x": [1.0, 2.0]}, progress=False)
    with pytest.raises(gr.GradirError, match="'peak' is not finite"):
        train(gr.compile(graph), {"x": [1.0, 1e30]}, checkpoint=path, progress=False)
    assert not path.exists()


@pytest.mark.filterwarnings("ignore:.*step was skipped", "ignore:the data differs")
def test_a_run_that_skips_every_step_is_an_error_also_when_resumed(path):
    graph = gr.training_step(classifier(), optim.SGD(0.1), precision="float16")
    spoiled = DATA | {"x": DATA["x"] * np.nan}
    for _ in range(2):
        with pytest.raises(gr.GradirError, match="all 5 steps were skipped"):
            resume(path, graph, spoiled, epochs=1, checkpoint_every=1)
    resume(path, graph, epochs=2)
    with pytest.raises(gr.GradirError, match="all 10 steps were skipped"):
        resume(path, graph, spoiled)


def test_float16_weights_pass_between_a_model_and_its_training_step(path):
    w = gr.parameter("w", [1, 2], "float16")
    graph = gr.Graph({"loss": w.sum().astype("float32")})
    trained = gr.compile(gr.training_step(graph, optim.SGD(0.25), loss_scale="none"))
    start, inference = trained.state, gr.compile(graph)
    trained.run()
    save_checkpoint(trained, path)
    load_checkpoint(inference, path)
    assert inference.run()["loss"] == 2.5
    write_format_1({**start, "w": np.float16([3, 4])}, path)
    load_checkpoint(trained, path)
    assert trained.state["w"].tolist() == [3, 4]


def test_a_checkpoint_of_format_1_in_which_a_buffer_was_trained_still_loads(path):
    def session_with(table):
        loss = gr.sum(gr.parameter("w", [1.0, 2.0]) * table("table", [3.0, 4.0]))
        return gr.compile(gr.training_step(gr.Graph({"loss": loss}), optim.Adam(0.1)))

    before, now = session_with(gr.parameter), session_with(gr.state)
    before.run()
    write_format_1(before.state, path)
    load_checkpoint(now, path)
    np.testing.assert_equal(dict(now.state), {name: before.state[name] for name in now.state})


def head_only(seed=1):
    return gr.training_step(classifier(0.3, seed=seed), optim.Adam(0.05), frozen="w1")


def test_a_checkpoint_of_the_changing_state_resumes_and_loads(path):
    expected = resume(path.with_name("whole"), head_only())
    resume(path, head_only(), epochs=1, save_frozen=False)
    assert safetensors.numpy.load_file(path).keys() == {*head_only().updates, "random/seed"}
    np.testing.assert_equal(resume(path, head_only(), save_frozen=False), expected)
    load_checkpoint(inference := gr.compile(classifier()), path)
    np.testing.assert_equal(inference.state["w2"], expected[0]["w2"])


def test_it_is_refused_for_other_frozen_weights(path):
    resume(path, head_only(), epochs=1, save_frozen=False)
    with pytest.raises(gr.FileError, match="other values of 'w1'"):
        resume(path, head_only(seed=2))
    save_checkpoint(gr.compile(head_only()), path, save_frozen=False)
    other = gr.compile(classifier(seed=2))
    with pytest.raises(gr.FileError, match="other values of 'w1'"):
        load_checkpoint(other, path)
    np.testing.assert_equal(other.state, dict(other.graph.state))


def test_frozen_state_that_was_loaded_during_the_run_stays_in_the_checkpoint(path):
    first, _ = resume(path, head_only(), epochs=1)
    for epochs in (2, 3):
        state, _ = resume(path, head_only(seed=2), epochs=epochs, save_frozen=False)
        np.testing.assert_equal(state["w1"], first["w1"])


@pytest.mark.parametrize("in_batches", [False, True])
def test_resuming_on_other_data_of_the_same_length_warns(path, in_batches):
    def run(data, epochs):
        given = {"data": [data], "batch_size": None} if in_batches else {"data": data}
        resume(path, epochs=epochs, **given)

    run(DATA, 1)
    with warnings.catch_warnings(action="error", category=UserWarning):
        run(DATA | {"x": DATA["x"].astype("float32")}, 2)
    labels = DATA["labels"].copy()
    labels[17] = (labels[17] + 1) % 3
    with pytest.warns(UserWarning, match="the data differs from that of the run"):
        run(DATA | {"labels": labels}, 3)


@pytest.mark.filterwarnings("ignore:.*step was skipped")
def test_an_epoch_skipped_while_the_loss_scale_settles_only_warns(path):
    def graph(least):
        scale = DynamicScale(2.0**26, min_scale=least)
        return gr.training_step(classifier(), optim.SGD(0.1), precision="float16", loss_scale=scale)

    with pytest.warns(UserWarning, match="nothing is learned yet: all 5 steps"):
        resume(path, graph(1), epochs=1)
    assert resume(path, graph(1))[0]["optimizer.step"] > 0
    with pytest.raises(gr.GradirError, match="all 5 steps were skipped"):
        resume(path.with_name("stuck"), graph(2.0**25), epochs=1)


def test_a_checkpoint_is_written_and_read_without_a_copy_of_the_state(path):
    w = gr.parameter("w", np.ones((2048, 2100), "f"))
    loss = gr.mean(gr.input("x", ("batch", 2048)) @ w)
    graph = gr.training_step(gr.Graph({"loss": loss}), optim.Adam())
    session, data = gr.compile(graph, kernels="portable"), {"x": np.ones((2, 2048), "f")}
    options = {"checkpoint": path, "resume": True, "keep_best": True, "progress": False}
    train(session, data, **options)
    tracemalloc.start()
    train(session, data, epochs=2, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < graph.state["w"].nbytes / 4
