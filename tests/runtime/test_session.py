from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradir as gr
from gradir import ops, optim
from gradir.ir import CUDA
from gradir.runtime import program
from gradir.runtime.devices import cuda_problem
from tests.support.checks import assert_all_close, assert_close
from tests.support.networks import image_batch, image_step

X, TOTAL = gr.input("x", ("n",)), gr.state("total", 0.0)
COUNTER = gr.Graph({"before": TOTAL, "twice": X * 2}, updates={TOTAL: TOTAL + X.sum()})


@pytest.fixture(scope="module")
def trainer():
    session = gr.compile(image_step())
    session.run(image_batch(2))
    return session


def test_steps_follow_gradient_descent_by_hand():
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(3, 2))
    loss = gr.mean((gr.input("x", ("batch", 3)) @ gr.parameter("w", weights) - 1) ** 2)
    session = gr.compile(gr.training_step(gr.Graph({"loss": loss}), optim.SGD(0.1)))
    for size in [1, 5, 7, 5]:
        x = rng.normal(size=(size, 3))
        assert_close(session.run({"x": x})["loss"], np.mean((x @ weights - 1) ** 2))
        weights = weights - 0.1 * x.T @ (x @ weights - 1) / size
    assert_close(session.state["w"], weights)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": 0}, "no input named 'image'\nhint: did you mean 'images'"),
        ({"labels": None}, "'labels' .* was not fed"),
        ({"images": np.ones((5, 6, 2), "f")}, "'images' .* rank 3 instead of 4"),
        ({"images": np.ones((2, 5, 7, 2), "f")}, "'images' .* size 7 instead of 6 on axis 2"),
        ({"images": np.full((2, 5, 6, 2), 1e40)}, "'images' must be float32"),
        ({"images": [[1], [1, 2]]}, "'images' is not an array"),
        ({"labels": np.array([0, 1, 2])}, "'labels' has batch = 3, but input 'images' has"),
        ({"labels": np.array([0.5, 1])}, "'labels' must be int64, and its float64 value 0.5"),
        ({"labels": ["cat", "dog"]}, "'labels' must hold numbers"),
        ({"labels": np.array([0, 3])}, "a label is outside"),
        ({"labels": np.array([-1, 0])}, "a label is outside"),
    ],
)
def test_a_wrong_feed_is_named_and_leaves_the_state_alone(trainer, change, message):
    before = trainer.state
    feeds = {k: v for k, v in (image_batch(2) | change).items() if v is not None}
    with pytest.raises(gr.FeedError, match=message):
        trainer.run(feeds)
    assert_all_close(trainer.state, before, 0)


def test_a_failure_inside_a_run_leaves_the_state_alone():
    picked = gr.take(X, gr.input("i", (), "int64"))
    session = gr.compile(gr.Graph({}, updates={TOTAL: TOTAL + picked}), device="cpu")
    with pytest.raises(gr.FeedError, match="cannot run on these inputs"):
        session.run({"x": [3], "i": 1})
    assert session.run({"x": [3], "i": 0}) == {}
    assert session.state == {"total": 3}


def test_a_check_that_is_not_fatal_warns():
    y = ops.check(gr.all(X > 0), "not positive", carrier=X * 2, fatal=False)
    with pytest.warns(RuntimeWarning, match="not positive"):
        assert gr.compile(gr.Graph({"y": y})).run({"x": [-1]})["y"] == -2


@pytest.mark.parametrize("graph", [COUNTER, COUNTER.replace(updates={})], ids=["step", "plain"])
def test_ordinary_arrays_just_work(graph):
    session, values = gr.compile(graph), np.arange(6, dtype=np.float32)
    frozen = np.broadcast_to(np.float32(1), 3)
    for x in [values[:3], values[::-2], frozen, values[:3].astype(">f4"), [1, 2, 3], values[:0]]:
        assert session.run({"x": x})["twice"].tolist() == [2 * item for item in x]


def test_results_and_state_are_the_callers_own():
    session = gr.compile(COUNTER)
    results = [session.run({"x": [step]}) for step in (1, 2, 3)]
    session.state["total"][...] = 99
    assert [(r["before"], r["twice"]) for r in results] == [(0, 2), (1, 4), (3, 6)]
    assert session.state["total"] == 6


def test_updates_are_simultaneous_whatever_they_are_made_of():
    a, b, c, d, e = (gr.state(name, [float(i)]) for i, name in enumerate("abcde"))
    x = gr.input("x", (1,))
    updates = {a: b, b: a, c: x, d: gr.constant([7.0]), e: e}
    session = gr.compile(gr.Graph({"x": x, "a": a, "seven": updates[d]}, updates=updates))
    for step in range(3):
        assert session.run({"x": [step]}) == {"x": step, "a": step % 2, "seven": 7}
    assert session.state == {"a": 1, "b": 0, "c": 2, "d": 7, "e": 4}


def test_loading_state_reaches_compiled_weights_and_is_all_or_nothing():
    scale = gr.parameter("scale", 2.0)
    session = gr.compile(gr.Graph({"y": TOTAL * scale}, updates={TOTAL: TOTAL + 1}))
    session.run()
    with pytest.raises(gr.FeedError, match="state 'scale'"):
        session.load_state({"total": 5, "scale": [1, 2]})
    assert session.run()["y"] == 2
    session.load_state({"total": 5, "scale": 3})
    assert session.run()["y"] == 15


def test_the_cache_keeps_the_most_recent_shapes(monkeypatch):
    compiled, session = [], gr.compile(COUNTER)
    build = program.build_executable

    def record(graph, *others):
        compiled.append(graph.inputs["x"].size)
        return build(graph, *others)

    monkeypatch.setattr(program, "build_executable", record)
    monkeypatch.setattr(program, "_CACHED_PLANS", 2)
    monkeypatch.setattr(session._program._policy, "_fixed_plans", None)
    for size in [1, 2, 1, 3, 1, 2]:
        session.run({"x": np.ones(size)})
    assert (compiled, session.state["total"]) == ([1, 2, 3, 2], 10)


def test_steps_from_several_threads_all_count():
    session = gr.compile(COUNTER)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: session.run({"x": [1]}), range(100)))
    assert sorted(result["before"] for result in results) == list(range(100))


def test_sizes_that_do_not_fit_the_graph_are_a_feed_error():
    with pytest.raises(gr.FeedError, match="with n = 3, cannot reshape"):
        gr.compile(gr.Graph({"y": X.reshape(-1, 2)})).run({"x": [1, 2, 3]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "device must be"),
        ({"threads": 0}, "threads must be"),
        ({"atrous": "fast"}, "atrous must be"),
        ({"sizes": {"batch": 2}}, "no input has a size named 'batch'"),
        ({"cuda": {"tf32": False}}, "CudaOptions"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(gr.OptionError, match=message):
        gr.compile(COUNTER, **options)


@pytest.mark.skipif(cuda_problem(CUDA) is None, reason="this machine has a GPU")
def test_without_a_gpu_auto_is_quiet_and_cuda_is_an_error(capfd):
    cuda_problem.cache_clear()
    session = gr.compile(COUNTER)
    session.run({"x": [1]})
    assert (session.device, capfd.readouterr()) == ("cpu", ("", ""))
    with pytest.raises(gr.DeviceError, match="cannot run on cuda: "):
        gr.compile(COUNTER, device="cuda")


def test_a_small_state_is_a_plain_dict():
    graph = gr.Graph({"y": X * gr.parameter("w", 2.0)})
    assert type(gr.compile(graph).state) is dict
