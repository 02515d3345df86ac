"""A small classifier and its data. As a script, it trains as its JSON argument says."""

import json
import os
import signal
import sys

import numpy as np

import gradir as gr
from gradir import nn, optim
from gradir.ops.random import dropout
from gradir.runtime import ShardedSession, train

X = np.random.default_rng(0).normal(size=(43, 5))
DATA = {"x": X, "labels": X[:, :3].argmax(1)}
RUN = {"epochs": 4, "batch_size": 10, "progress": False}  # 20 steps, every fifth on 3 examples


def classifier(rate=0.0, hidden=7, activation=gr.tanh, seed=1):
    x, labels = gr.input("x", ("batch", 5)), gr.input("labels", ("batch",), "int64")
    rng = np.random.default_rng(seed)
    h = activation(x @ gr.parameter("w1", rng.normal(size=(5, hidden))))
    logits = dropout(h, rate) @ gr.parameter("w2", rng.normal(size=(hidden, 3)))
    loss = gr.mean(nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
    return gr.Graph({"loss": loss, "logits": logits})


def step(rate=0.0, **options):
    return gr.training_step(classifier(rate, **options), optim.Adam(0.05, clip_norm=0.5))


def disturb(owner, method, call, action):
    """Make the `call`th call of a method signal this process, or raise, before it does its work."""
    original, calls = getattr(owner, method), []

    def disturbed(*args):
        calls.append(None)
        if len(calls) == call and action == "raise":
            raise RuntimeError("this rank is broken")
        if len(calls) == call:
            os.kill(os.getpid(), signal.Signals[action])
        return original(*args)

    setattr(owner, method, disturbed)


def main(rate=0.0, sharded=False, victim=0, in_step=None, in_write=None, **options):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    rank = int(os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK", 0)))
    graph = step(rate, seed=1 + rank)  # all must start from the weights of rank 0
    session = ShardedSession(graph) if sharded else gr.compile(graph, threads=1)
    if in_step and rank == victim:
        disturb(session, "run", *in_step)
    if in_write:
        disturb(os, "fsync", *in_write)
    validation = gr.compile(classifier(), threads=1), DATA
    history = train(session, DATA, validation=validation, **RUN | options)
    np.savez(f"rank{rank}.npz", **session.state, **history)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
