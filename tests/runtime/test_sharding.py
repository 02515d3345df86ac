import json
import os

import numpy as np
import pytest

import gradir as gr
from gradir import optim
from gradir.ops.random import dropout
from gradir.runtime import ShardedSession, sharding, train
from gradir.runtime.cores import share_of_cores
from gradir.runtime.gpus import count_gpus, gpu_identities
from tests.support.processes import run_python
from tests.support.trainee import DATA, RUN, classifier, step


def trained(session):
    history = train(session, DATA, validation=(gr.compile(classifier()), DATA), **RUN)
    return {**session.state, **history}


def assert_close(found, expected):
    assert set(found) == set(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-5, atol=1e-5, err_msg=name)


def launch(folder, ranks, **options):
    options = json.dumps({"sharded": True, **options})
    return run_python("-m", "tests.support.trainee", options, cwd=folder, ranks=ranks)


@pytest.fixture(scope="module")
def one_process():
    return trained(gr.compile(step()))


@pytest.mark.parametrize("accumulate", [1, 3, 4])
def test_accumulation_matches_the_whole_batch(one_process, accumulate):
    assert_close(trained(ShardedSession(step(), accumulate=accumulate)), one_process)


def test_four_ranks_match_one_process_with_uneven_and_empty_shards(tmp_path, one_process):
    done = launch(tmp_path, 4, progress=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("epoch 4/4") == 1
    results = [dict(np.load(tmp_path / f"rank{rank}.npz")) for rank in range(4)]
    assert_close(results[0], one_process)
    np.testing.assert_equal(results[1:], results[:-1])


def test_a_dead_rank_ends_the_job_and_resuming_continues_it(tmp_path):
    options = {"rate": 0.3, "checkpoint": "run.safetensors", "resume": True, "victim": 1}
    for fate in ["SIGKILL", "raise", "SIGINT"]:
        done = launch(tmp_path, 2, in_step=[4, fate], checkpoint_every=2, **options)
        assert done.returncode != 0 and not list(tmp_path.glob("rank*"))
    done = launch(tmp_path, 2, progress=True, **options)
    assert "resuming after step 8" in done.stderr
    expected = trained(ShardedSession(step(0.3), accumulate=2))
    assert_close(dict(np.load(tmp_path / "rank1.npz")), expected)


def test_each_shard_and_each_step_has_its_own_dropout_mask():
    x, w = gr.input("x", ("batch", 400)), gr.parameter("w", np.zeros(400))
    graph = gr.Graph({"loss": gr.mean((dropout(x, 0.5) * w).sum(1))})
    session = ShardedSession(gr.training_step(graph, optim.SGD(1.0)), accumulate=2)
    session.run({"x": np.ones((2, 400))})
    first = session.state["w"]
    assert 150 < (first == -1).sum() < 250  # kept in exactly one of the two shards
    session.run({"x": np.ones((2, 400))})
    assert (session.state["w"] != 2 * first).sum() > 150


def test_moving_averages_are_averaged_and_frozen_state_can_be_loaded():
    x, w, frozen = gr.input("x", ("batch",)), gr.parameter("w", 0.0), gr.state("frozen", 1.0)
    mean = gr.state("mean", 0.0)
    y = gr.assign(mean, mean + gr.mean(x * frozen), carrier=x * w)
    session = ShardedSession(
        gr.training_step(gr.Graph({"loss": y.mean()}), optim.SGD(1)), accumulate=2
    )
    session.run({"x": [1, 2, 6]})
    session.load_state({"frozen": 10})
    session.run({"x": [1, 2, 6]})
    assert (session.state["mean"], session.state["w"]) == pytest.approx((33, -6))


def test_a_fixed_batch_size_is_that_of_one_shard():
    session = ShardedSession(step(), accumulate=5, sizes={"batch": 2})
    data = {name: array[:40] for name, array in DATA.items()}
    whole = gr.compile(step())
    assert_close(train(session, data), train(whole, data, batch_size=10))


def test_a_shard_that_fails_leaves_the_state_alone():
    session = ShardedSession(step(), accumulate=2)
    with pytest.raises(gr.FeedError, match="label is outside"):
        session.run({"x": DATA["x"][:2], "labels": [0, 3]})
    np.testing.assert_equal(session.state, dict(session.graph.state))


def step_of(loss):
    errors = gr.input("x", ("batch", 2)) * (w := gr.parameter("w", [1.0, -2.0]))
    return gr.training_step(gr.Graph({"loss": loss(errors, w)}), optim.SGD(0.1))


@pytest.mark.parametrize(
    "loss",
    [
        lambda e, w: gr.sum(e * e) / 32,
        lambda e, w: gr.sum(e.mean(1)) + gr.sum(w * w),
        lambda e, w: gr.mean(e) + 0.1 * gr.mean(e.sum(0)),
        lambda e, w: gr.mean(e) * e.shape[0],
        lambda e, w: e[:, 0] @ e[:, 1],
        lambda e, w: gr.sqrt(gr.sum(e * e)),
    ],
)
@pytest.mark.parametrize("sizes", [None, {"batch": 2}])
def test_a_loss_that_is_summed_over_the_batch_is_refused(loss, sizes):
    with pytest.raises(gr.GraphError, match="'loss' is a sum over the batch"):
        ShardedSession(step_of(loss), accumulate=2, sizes=sizes)


@pytest.mark.parametrize(
    "loss",
    [
        lambda e, w: gr.sum(e * e) / e.shape[0] + gr.sum(w * w),
        lambda e, w: gr.sum(e * (1 / gr.constant(e.shape[0], "float32"))),
        lambda e, w: gr.sum(e) / gr.maximum((abs(e) > 0).astype("float32").sum(), 1),
        lambda e, w: e[:, 0] @ e[:, 1] / e.shape[0],
    ],
)
def test_a_mean_may_be_written_in_any_way(loss):
    sharded, whole = ShardedSession(step_of(loss), accumulate=2), gr.compile(step_of(loss))
    batch = {"x": DATA["x"][:5, :2]}
    assert_close(sharded.run(batch) | sharded.state, whole.run(batch) | whole.state)


@pytest.mark.parametrize("count", [lambda x: (x > 0).sum(), lambda x: gr.argmax(x)])
def test_state_that_is_no_mean_is_refused(count):
    x, seen = gr.input("x", ("batch",)), gr.state("seen", 0)
    y = gr.assign(seen, seen + count(x), carrier=x * gr.parameter("w", 0.0))
    with pytest.raises(gr.GraphError, match="cannot be averaged"):
        ShardedSession(gr.training_step(gr.Graph({"loss": y.mean()}), optim.SGD(1))).run({"x": [1]})


@pytest.mark.parametrize("loss_scale", ["dynamic", "adaptive"])
def test_an_overflow_in_one_shard_skips_the_whole_float16_step(loss_scale):
    options = {"precision": "float16", "loss_scale": loss_scale}
    graph = gr.training_step(classifier(activation=abs), optim.SGD(0.1), **options)
    session, whole = ShardedSession(graph, accumulate=2), gr.compile(graph)
    batch = {"x": DATA["x"][:8] / 4, "labels": DATA["labels"][:8]}
    overflowing = batch | {"x": batch["x"] * np.repeat([1, 1e6], 4)[:, None]}
    for each in (session, whole):
        with pytest.warns(RuntimeWarning, match="skipped"):
            each.run(overflowing)
        np.testing.assert_equal(each.state["w2"], graph.state["w2"])
        each.run(batch)
    assert session.state["loss_scale.skipped"] == 1
    moved = [each.state["w2"] - graph.state["w2"] for each in (session, whole)]
    np.testing.assert_allclose(*moved, atol=0.01 * abs(moved[1]).max())


def test_a_memory_mode_applies_to_the_gradient_graph(one_process):
    graph = gr.training_step(classifier(), optim.Adam(0.05, clip_norm=0.5), memory="checkpoint")
    assert_close(trained(ShardedSession(graph, accumulate=2)), one_process)


def test_slurm_tasks_that_mpi_does_not_join_are_refused(tmp_path, monkeypatch):
    pytest.importorskip("mpi4py")
    monkeypatch.setenv("SLURM_NTASKS", "8")  # as in a batch script, which is one process
    assert ShardedSession(step()).shards == 1
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "8")
    done = launch(tmp_path, 1)
    assert "8 processes were started, but MPI sees 1" in done.stderr and "--mpi=" in done.stderr
    assert launch(tmp_path, 2).returncode == 0  # an mpiexec that srun has started


class SimulatedRanks:
    """One rank's view of ranks on one host, each of which sees some GPUs."""

    def __init__(self, rank, visible):
        self.rank, self.size, self.visible = rank, len(visible), visible

    def on_this_host(self, value):
        return self.rank, self.visible

    def gather(self, value):
        return [value]


@pytest.mark.parametrize(
    "visible, devices",
    [
        (["ab", "ab"], ["cuda", "cuda:1"]),
        (["a", "b", "c"], ["cuda", "cuda", "cuda"]),
        (["ab", "cd", "ab", "cd"], ["cuda", "cuda", "cuda:1", "cuda:1"]),
        (["a", "a"], ["cuda", None]),
    ],
)
def test_each_rank_takes_a_gpu_of_its_own_among_those_it_sees(monkeypatch, visible, devices):
    monkeypatch.setattr(sharding, "cuda_problem", lambda gpu: None)
    for rank, device in enumerate(devices):
        ranks = SimulatedRanks(rank, visible)
        if device:
            assert sharding._own_device("auto", ranks) == device
        else:
            with pytest.raises(gr.DeviceError, match="not every rank has a GPU of its own"):
                sharding._own_device("auto", ranks)


@pytest.mark.gpu
def test_each_gpu_has_an_identity():
    identities = gpu_identities()
    assert len(set(identities)) == count_gpus() and all(map(any, identities))


@pytest.mark.parametrize(
    "allowed, shares",
    [
        ([range(8)] * 2, [4, 4]),
        ([range(4), range(4, 8)], [4, 4]),
        ([range(6)] * 3 + [range(6, 12)], [2, 2, 2, 6]),
        ([range(2)] * 3, [1, 1, 1]),
    ],
)
def test_ranks_divide_the_cores_that_they_are_allowed(allowed, shares):
    cores = [set(each) for each in allowed]
    assert [share_of_cores(own, cores) for own in cores] == shares


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="needs Linux")
def test_default_threads_stay_on_the_allowed_cores(tmp_path):
    script = """
import os
os.sched_setaffinity(0, allowed := {min(os.sched_getaffinity(0))})
import gradir as gr
before = os.listdir("/proc/self/task")
session = gr.compile(gr.Graph({"y": gr.input("x", (2,)) * 2}), device="cpu")
session.run({"x": [1, 2]})
assert len(os.listdir("/proc/self/task")) <= len(before)
"""
    done = run_python("-c", script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
