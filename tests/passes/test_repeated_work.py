"""Derivatives repeat parts of the model and of each other. The passes compute those once."""

from collections import Counter

import numpy as np

import gradir as gr
from gradir import optim
from gradir.ir import evaluate
from gradir.passes import simplify
from tests.support.checks import assert_all_close, assert_close, run_exported

RNG = np.random.default_rng(0)
XS, W = gr.input("xs", ("time", 3)), gr.parameter("w", RNG.normal(size=(3, 3)))
FEEDS = {"xs": RNG.normal(size=(5, 3)).astype("float32")}


def scans_after_simplifying(outputs):
    graph = gr.Graph(outputs)
    simple = simplify(graph)
    assert_all_close(run_exported(simple, FEEDS), evaluate(graph, FEEDS))
    assert str(simplify(simple)) == str(simple)
    return [node for node in simple.nodes if node.op.kind == "Scan"]


def test_a_recurrence_and_its_gradient_are_two_scans():
    _, ys = gr.scan(lambda h, x: (gr.tanh(h @ W + x), h * x), gr.zeros(3), XS)
    assert len(scans_after_simplifying({"dw": gr.gradients(gr.sin(ys), W), "ys": ys})) == 2


def test_scans_with_different_carries_stay_apart():
    a, b = (gr.scan(lambda h, x, f=f: (f(h + x), h), XS[0], XS)[1] for f in (gr.sin, gr.cos))
    assert len(scans_after_simplifying({"a": a, "b": b})) == 2


def test_an_output_that_nothing_reads_is_not_stacked():
    _, (ys, _) = gr.scan(lambda h, x: (h + x, (h, gr.exp(h))), XS[0], XS)
    (scan,) = scans_after_simplifying({"ys": ys})
    assert [node.op.kind for node in scan.op.body.nodes if node.inputs] == ["Add"]


def test_derivatives_in_a_loss_are_merged_before_it_is_differentiated():
    u = gr.tanh(gr.tanh(XS @ W) @ W)
    loss = gr.mean(sum(gr.jvp(gr.jvp(u, XS, axis), XS, axis) for axis in np.eye(3)) ** 2)
    step = gr.training_step(gr.Graph({"loss": loss}), optim.SGD(1))
    plain = gr.Graph({"loss": loss, "next": W - gr.gradients(loss, W)})
    assert_close(run_exported(step, FEEDS)["w.next"], evaluate(plain, FEEDS)["next"])
    merged, unmerged = (Counter(n.op.kind for n in simplify(g).nodes) for g in (step, plain))
    assert merged["Mul"] < unmerged["Mul"] and merged["MatMul"] <= unmerged["MatMul"]
