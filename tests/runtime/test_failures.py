"""What a failed run says: which label is out of range, or that memory has run out."""

import sys

import numpy as np
import pytest

import gradir as gr
from gradir import nn
from gradir.runtime import ShardedSession, evaluate, train
from gradir.runtime.loading import raise_if_out_of_memory
from tests.support.processes import run_python
from tests.support.trainee import DATA, classifier, step

KERNELS = ["portable", "generated"]


def with_label(row, value):
    labels = DATA["labels"].copy()
    labels[row] = value
    return DATA | {"labels": labels}


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("graph", [classifier, step])
def test_a_bad_label_is_given_with_its_row(graph, kernels):
    session = gr.compile(graph(), kernels=kernels)
    with pytest.raises(gr.FeedError, match=r"of the 3 classes: -7, in row 31 of 'labels'$"):
        session.run(with_label(31, -7))
    with pytest.raises(gr.FeedError, match=r"3, in row \d+ of 'labels'\nhint: .* from 1"):
        session.run(DATA | {"labels": DATA["labels"] + 1})


def test_the_row_is_that_of_the_users_arrays():
    bad, quiet = with_label(31, 3), {"batch_size": 4, "progress": False}
    with pytest.raises(gr.FeedError, match=r"3, in row 31 of 'labels'$"):
        ShardedSession(step(), accumulate=4).run(bad)
    for session in (gr.compile(step()), ShardedSession(step(), accumulate=2)):
        with pytest.raises(gr.FeedError, match=r"3, in row 31 of 'labels' in the data$"):
            train(session, bad, **quiet)
    with pytest.raises(gr.FeedError, match="row 31 of 'labels' in the validation data"):
        train(gr.compile(step()), DATA, validation=(gr.compile(classifier()), bad), **quiet)
    with pytest.raises(gr.FeedError, match=r"row 31 of 'labels'$"):
        train(gr.compile(step()), DATA, validation=(gr.compile(classifier()), [bad]), **quiet)
    with pytest.raises(gr.FeedError, match="row 31 of 'labels' in the data"):
        evaluate(gr.compile(classifier()), bad, batch_size=4)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(
    "read, message",
    [
        (lambda t, i: nn.embedding_lookup(t, i.reshape(-1)), r"9, in row 1 of 'ids', at \[1, 0\]"),
        (lambda t, i: nn.embedding_lookup(t, i + 1), "10, in row 1 of the values that the graph"),
        (lambda t, i: gr.take(t, i, 0), "axis of size 4: 9, in row 1 of 'ids'"),
        (
            lambda t, i: nn.cross_entropy(i, t * gr.ones((*i.shape, 4)), ignore_label=1),
            "4 classes: 9, in row 1 of 'ids'",
        ),
    ],
)
def test_ids_and_indices_likewise(read, message, kernels):
    y = read(gr.parameter("table", np.arange(4.0)), gr.input("ids", ("n", 2), "int64"))
    with pytest.raises(gr.FeedError, match=message):
        gr.compile(gr.Graph({"y": y}), kernels=kernels).run({"ids": [[0, 1], [9, 2]]})


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_running_out_of_memory_is_an_error_of_its_own(tmp_path):
    script = """
import resource, numpy as np, gradir as gr
x, w = gr.input("x", ("n", 8)), gr.parameter("w", np.ones(8))
scores = (x * w) @ x.T
step = gr.training_step(gr.Graph({"loss": gr.mean(gr.tanh(scores) @ x)}), gr.optim.SGD(1))
graphs = [gr.Graph({"y": scores}), step, step.replace(outputs={"y": scores})]
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**31,) * 2)
for graph in graphs:
    for kernels in ["portable", "generated"]:
        session = gr.compile(graph, device="cpu", kernels=kernels, threads=1)
        try:
            session.run({"x": np.ones((40_000, 8), "float32")})
        except gr.OutOfMemoryError as error:
            assert "memory=" in error.hint and "--accumulate" in error.hint
            print(error.cause)
        assert (session.state["w"] == 1).all()
"""
    done = run_python("-c", script, cwd=tmp_path)
    assert done.returncode == 0 and done.stdout.count("out of memory") == 6, done.stderr


@pytest.mark.parametrize(
    "text",
    [
        "Status Message: Failed to allocate memory for a kernel",
        "Status Message: CUDA failure 2: out of memory ; GPU=0 ; hostname=a",
        "CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED ; GPU=0",
        "Exception during initialization: std::bad_alloc",
    ],
)
def test_each_librarys_words_for_it_are_known(text):
    with pytest.raises(gr.OutOfMemoryError):
        raise_if_out_of_memory(RuntimeError(text))
