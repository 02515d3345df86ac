import math

import numpy as np
import pytest

import gradir as gr
from gradir import nn, optim
from gradir.ir import evaluate
from gradir.ops.random import COUNTER, SEED
from tests.support.checks import assert_all_close, assert_close, run_exported

N = 20_000


def run(**outputs):
    return gr.compile(gr.Graph(outputs)).run()


def assert_independent(samples):
    correlations = np.corrcoef([np.ravel(x) for x in samples])
    assert abs(correlations - np.eye(len(samples))).max() < 4.5 / math.sqrt(np.size(samples[0]))


def assert_distributed(sample, cdf):
    """By Kolmogorov's test, at a level of one in a thousand."""
    levels = np.vectorize(cdf)(np.sort(sample.astype(float), None))
    assert (
        abs(levels - (np.arange(sample.size) + 0.5) / sample.size).max() < 1.95 / sample.size**0.5
    )


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_distributions_are_right(dtype):
    found = run(
        normal=gr.random.normal((N // 4, 4), 1, 2, dtype),
        uniform=gr.random.uniform(N, -1, 3, dtype),
        unit=gr.random.uniform(N, dtype=dtype),
        coins=gr.random.bernoulli((N, 4), [0, 0.1, 0.7, 1], dtype),
    )
    assert {x.dtype for x in found.values()} == {np.dtype(dtype)}
    assert_distributed(found["normal"], lambda x: (1 + math.erf((x - 1) / math.sqrt(8))) / 2)
    assert_distributed(found["uniform"], lambda x: (x + 1) / 4)
    assert found["unit"].min() > 0 and found["unit"].max() < 1
    assert found["coins"].mean(0, dtype=float) == pytest.approx([0, 0.1, 0.7, 1], abs=0.01)
    assert_independent(found["normal"].T)


def test_integers_cover_their_range_evenly():
    dice = run(dice=gr.random.uniform(N, -2, 4, "int32"))["dice"]
    assert dice.dtype == np.int32
    assert np.bincount(dice + 2) / N == pytest.approx([1 / 6] * 6, abs=0.01)


def two_draws(seed=None):
    return gr.Graph({name: gr.random.normal(N, seed=seed) for name in "ab"})


def test_each_call_run_and_seed_has_its_own_numbers():
    session = gr.compile(graph := two_draws())
    samples = [*session.run().values(), *session.run().values()]
    samples += evaluate(graph.with_state({SEED: 1})).values()
    samples += evaluate(two_draws(seed=7)).values()
    assert_independent(samples)
    assert session.state == {SEED: 0, COUNTER: 2}


def test_each_step_of_nested_loops_and_each_branch_has_its_own_numbers():
    def inner(*_):
        return None, gr.cond(gr.constant(True), lambda: gr.random.uniform(N), lambda: gr.zeros(N))

    _, rows = gr.scan(lambda *_: gr.scan(inner, None, length=2), None, length=3)
    session = gr.compile(gr.Graph({"rows": rows, "outside": gr.random.uniform((1, 1, N))}))
    found = [x.reshape(-1, N) for _ in range(2) for x in session.run().values()]
    assert_independent(np.concatenate(found))


def test_a_rebuilt_model_and_a_file_resume_from_saved_state(tmp_path):
    session = gr.compile(two_draws())
    session.run()
    gr.random.normal(3)  # a draw that the model does not use
    resumed = two_draws().with_state(session.state)
    gr.save(gr.optimize(resumed), tmp_path / "noise.onnx")
    expected = session.run()
    loaded = gr.compile(gr.load(tmp_path / "noise.onnx"))
    for found in (evaluate(resumed), run_exported(resumed, {}), loaded.run()):
        assert_close([found["a"], found["b"]], [expected["a"], expected["b"]])
    assert_close(loaded.run()["b"], session.run()["b"])


def test_a_tensor_keeps_its_numbers_in_every_graph():
    a, b = gr.random.normal(5), gr.random.normal(5)
    both = run(a=a, b=b)
    assert_close(run(y=b * 2)["y"], both["b"] * 2)


def test_draws_of_separate_graphs_differ_once_they_meet(tmp_path):
    gr.save(two_draws().with_state({COUNTER: 5}), tmp_path / "noise.onnx")
    graphs = [gr.load(tmp_path / "noise.onnx"), two_draws(), two_draws()]
    draws = [y for graph in graphs for y in graph.outputs.values()]
    session = gr.compile(gr.Graph({"y": gr.stack([*draws, gr.random.normal(N)])}))
    assert_independent([*session.run()["y"], *session.run()["y"]])
    assert session.state[COUNTER] == 7


def test_parameters_have_gradients_through_the_noise_of_their_run():
    mean, stddev = gr.input("mean", ("n", 1)), gr.input("stddev", (3,))
    z = gr.random.normal(("n", 3), mean, stddev)
    by_mean, by_stddev = gr.gradients(z * z, [mean, stddev])
    session = gr.compile(gr.Graph({"z": z, "mean'": by_mean, "stddev'": by_stddev}))
    feeds = {"mean": np.float32([[1], [-2]]), "stddev": np.float32([0.5, 1, 2])}
    for _ in range(2):
        found = session.run(feeds)
        noise = (found["z"] - feeds["mean"]) / feeds["stddev"]
        assert_close(found["mean'"], 2 * found["z"].sum(1, keepdims=True))
        assert_close(found["stddev'"], (2 * found["z"] * noise).sum(0))


def test_recomputation_replays_the_noise():
    h = gr.input("x", (8, 16))
    for layer in range(6):
        w = gr.parameter(f"w{layer}", np.random.default_rng(layer).normal(size=(16, 16)) / 4)
        h = nn.tanh(h @ w) * gr.random.normal(h.shape, 1, 0.5)
    states = []
    for memory in ("store", "checkpoint"):
        step = gr.training_step(gr.Graph({"loss": gr.mean(h * h)}), optim.SGD(1.0), memory=memory)
        roles = {node.origin.role for node in gr.optimize(step).nodes}
        assert ("recompute" in roles) == (memory == "checkpoint")
        session = gr.compile(step)
        for _ in range(2):
            session.run({"x": np.ones((8, 16))})
        states.append(session.state["w0"])
    assert_close(*states)


def test_each_shard_has_its_own_numbers():
    x, w = gr.input("x", ("batch", 1)), gr.parameter("w", np.zeros(N))
    loss = gr.mean(x * gr.sum(w * gr.random.normal(N)))
    step = gr.training_step(gr.Graph({"loss": loss}), optim.SGD(1.0))
    session = gr.runtime.ShardedSession(step, accumulate=4)
    session.run({"x": np.ones((4, 1))})
    assert session.state["w"].std() == pytest.approx(0.5, abs=0.01)  # the mean of four draws


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gr.random.normal((-1, 3)), "a size is negative"),
        (lambda: gr.random.normal(3, dtype="int32"), "must be float"),
        (lambda: gr.random.normal(3, stddev=-1), "stddev must be at least 0"),
        (lambda: gr.random.normal(3, np.zeros((2, 3))), "mean .* does not broadcast"),
        (lambda: gr.random.normal(3, seed="a"), "seed must be an integer"),
        (lambda: gr.random.uniform(3, 2, 1), "from minval 2 up to maxval 1"),
        (lambda: gr.random.uniform(3, 0, 300, "uint8"), "uint8 from minval 0"),
        (lambda: gr.random.uniform(3, 0, gr.ones(3), "int64"), "integers with the maxval"),
        (lambda: gr.random.bernoulli(3, 1.5), "between 0 and 1"),
        (lambda: gr.random.bernoulli(0.3, (2, 2)), "0.3 is not a shape"),
        (lambda: gr.random.normal(gr.input("x", ("n",))), "'x' .* is not a shape"),
        (lambda: gr.random.uniform(3, dtype="int64"), "maxval is needed to draw int64"),
        (lambda: gr.random.uniform(3, -(2**62), 2**62, "int64"), r"a range of 2\*\*63"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(gr.GradirError, match=message):
        call()


def test_generated_kernels_draw_the_same_numbers():
    draws = {
        "normal": gr.random.normal((7, 9)),
        "uniform": gr.random.uniform(50, dtype="bfloat16").astype("float32"),
        "integers": gr.random.uniform(50, -3, 9, "int64"),
        "coins": gr.random.bernoulli(50),
    }
    graph = gr.Graph(draws)
    assert_all_close(gr.compile(graph, device="cpu", kernels="generated").run(), evaluate(graph))
