import numpy as np
import pytest

import gradir as gr
from gradir import optim
from gradir.runtime import evaluate, train

RNG = np.random.default_rng(0)
X = RNG.normal(size=(23, 3))
DATA = {"x": X, "y": X @ [1.0, -2.0, 0.5]}


def regression(batch="batch"):
    x, y = gr.input("x", (batch, 3)), gr.input("y", (batch,))
    error = (x * gr.parameter("w", np.zeros(3))).sum(1) - y
    return gr.Graph({"loss": gr.mean(error * error), "error": error})


def stepper(rate=0.1, batch="batch"):
    return gr.compile(gr.training_step(regression(batch), optim.SGD(rate)))


def in_batches(size):
    return [{k: v[i : i + size] for k, v in DATA.items()} for i in range(0, 23, size)]


@pytest.mark.parametrize(
    "data, options",
    [
        (DATA, {"batch_size": 5, "shuffle": False}),
        (in_batches(5), {}),
        (lambda epoch: iter(in_batches(5)), {}),
    ],
)
def test_every_kind_of_data_matches_numpy_with_a_ragged_last_batch(data, options):
    w, expected = np.zeros(3), []
    for _ in range(2):
        squares = 0
        for batch in in_batches(5):
            error = batch["x"] @ w - batch["y"]
            squares += error @ error
            w -= 0.1 * 2 * error @ batch["x"] / len(error)
        expected.append(squares / 23)
    session = stepper()
    history = train(session, data, epochs=2, **options)
    assert list(history) == ["loss"]
    np.testing.assert_allclose(history["loss"], expected, rtol=1e-4)
    np.testing.assert_allclose(session.state["w"], w, rtol=1e-5)


def test_shuffling_visits_every_example_once_in_a_new_order_each_epoch(monkeypatch):
    session, seen = stepper(), []
    run = session.run
    monkeypatch.setattr(session, "run", lambda batch: seen.extend(batch["y"]) or run(batch))
    train(session, DATA, epochs=2, batch_size=5)
    assert sorted(seen[:23]) == sorted(seen[23:]) == sorted(DATA["y"])
    assert list(DATA["y"]) != seen[:23] != seen[23:]


def test_validation_and_evaluation_use_the_trained_state(capsys):
    session, inference = stepper(), gr.compile(regression())
    history = train(session, DATA, epochs=2, batch_size=5, validation=(inference, DATA))
    expected = np.mean((X @ session.state["w"] - DATA["y"]) ** 2)
    assert history["validation_loss"][-1] == pytest.approx(expected, rel=1e-3)
    assert evaluate(inference, DATA, batch_size=7) == {"loss": pytest.approx(expected, rel=1e-3)}
    assert "epoch 2/2  loss" in capsys.readouterr().err


def test_a_fixed_batch_size_is_the_default_and_drops_the_rest():
    with pytest.warns(UserWarning, match="leaves out 3 examples"):
        history = train(stepper(batch=4), DATA, epochs=2, shuffle=False)
    assert history == train(stepper(), in_batches(4)[:5], epochs=2)


@pytest.mark.parametrize(
    "data, options, message",
    [
        ({"x": X}, {}, "no array for input 'y'"),
        ({"x": X, "y": X[:5, 0]}, {}, "'x' has 23, 'y' has 5"),
        ({"x": X[:0], "y": X[:0, 0]}, {}, "no examples"),
        (X, {}, "dict of arrays"),
        ([], {}, "no batches"),
        ([(X, X)], {}, "feeds must be a dict"),
        (iter(in_batches(5)), {"epochs": 2}, "used up"),
        (in_batches(5), {"batch_size": 5}, "is in batches"),
        (DATA, {"batch_size": 0}, "batch_size must be"),
        (DATA, {"epochs": 1.5}, "epochs must be"),
        (DATA, {"resume": True}, "need a checkpoint"),
        (DATA | {"x": X * np.nan}, {}, "diverged: 'w' is not finite after step 1"),
    ],
)
def test_bad_input_is_refused_with_its_cause(data, options, message):
    with pytest.raises(gr.GradirError, match=message):
        train(stepper(), data, **options)


def test_training_and_inference_sessions_are_not_mixed_up():
    with pytest.raises(gr.GraphError, match="would train it"):
        evaluate(stepper(), DATA)
    with pytest.raises(gr.GraphError, match="updates nothing"):
        train(gr.compile(regression()), DATA)
