from collections import namedtuple
from functools import cache

import numpy as np
import pytest

import gradir as gr
from gradir import nn, ops
from gradir.ir import evaluate
from gradir.onnx import export
from gradir.ops import random
from tests.support.checks import assert_all_close, assert_close, run_exported


def run_everywhere(graph, feeds):
    expected = evaluate(graph, feeds)
    assert_all_close(run_exported(graph, feeds), expected)
    assert_all_close(gr.compile(graph, threads=1).run(feeds), expected)
    return expected


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [0, 1, 4])
def test_one_graph_scans_any_length(length, reverse):
    xs, start = gr.input("xs", ("time", 2)), gr.input("start", (2,))
    last, ys = gr.scan(lambda c, x: (c * x, c), start, xs, reverse=reverse)
    dxs, dstart = gr.gradients(last, [xs, start])
    graph = gr.Graph({"last": last, "ys": ys, "dxs": dxs, "dstart": dstart})
    values = np.arange(1, 2 * length + 1, dtype="float32").reshape(length, 2)
    found = run_everywhere(graph, {"xs": values, "start": np.float32([2, 3])})
    product = values.prod(axis=0)
    assert found["ys"].shape == (length, 2)
    assert_close(found["last"], product * [2, 3])
    assert_close(found["dstart"], product)
    assert_close(found["dxs"], product * [2, 3] / values)


def test_scan_keeps_nested_structures():
    pair = namedtuple("pair", "total count")

    def step(carry, x):
        total, count = carry["sums"]
        return {"last": x[1], "sums": pair(total + x[0], count + 1)}, [None, total]

    init = {"sums": pair(0.0, 0), "last": 0.0}
    carry, ys = gr.scan(step, init, (np.float32([1, 2, 3]), np.float32([4, 5, 6])))
    assert ys[0] is None
    graph = gr.Graph({"last": carry["last"], "before": ys[1], **carry["sums"]._asdict()})
    expected = {"last": 6.0, "before": [0.0, 1, 3], "total": 6.0, "count": 3}
    assert_all_close(run_everywhere(graph, {}), expected)


def test_work_that_is_the_same_in_every_step_is_done_once():
    xs, w = gr.input("xs", (5, 2)), gr.input("w", (2,))
    total, _ = gr.scan(lambda c, x: (c + x * gr.exp(w), None), gr.zeros(2), xs)
    kinds = [node.op_type for node in export(gr.Graph({"total": total})).model.graph.node]
    assert {"Exp", "Scan"} <= set(kinds)


def test_the_other_branch_does_not_run():
    x, index = gr.input("x", (3,)), gr.input("index", (), "int64")
    y = gr.cond(index < 3, lambda: gr.sqrt(gr.take(x, index)), lambda: 0)
    graph = gr.Graph({"y": y, "dx": gr.gradients(y, x)})
    assert "If" in [node.op_type for node in export(graph).model.graph.node]
    for at, expected in [(1, {"y": 2.0, "dx": [0, 0.25, 0]}), (7, {"y": 0.0, "dx": [0.0] * 3})]:
        feeds = {"x": np.float32([-1, 4, 0]), "index": np.array(at)}
        assert_all_close(run_everywhere(graph, feeds), expected)


def test_state_changes_only_if_its_branch_is_taken():
    x, count = gr.input("x", ()), gr.state("count", 0)
    y = gr.cond(x > 0, lambda v: gr.assign(count, count + 1, carrier=v), lambda v: -v, x)
    session = gr.compile(gr.Graph({"y": y}), threads=1)
    assert [session.run({"x": value})["y"] for value in (1, -2, 3)] == [1, 2, 3]
    assert session.state["count"] == 2


def test_checks_inside_bodies_are_kept():
    def step(_, x):
        return None, gr.cond(x < 9, lambda: ops.check(x > 0, "not positive", carrier=x), lambda: x)

    ys = gr.scan(step, None, gr.input("xs", ("time",)))[1]
    session = gr.compile(gr.Graph({"ys": ys}), threads=1)
    assert list(session.run({"xs": [1, 10]})["ys"]) == [1, 10]
    with pytest.raises(gr.FeedError, match="not positive"):
        session.run({"xs": [1, -1, 10]})


def test_a_carry_off_the_gradients_path_needs_no_rule_and_spreads_no_nan():
    x = gr.input("x", ())
    (a, _), _ = gr.scan(lambda c, _: ((c[0] * x, gr.sqrt(c[1] * x)), None), (x, 0.0), length=2)
    assert run_everywhere(gr.Graph({"dx": gr.gradients(a, x)}), {"x": np.array(2, "f")})["dx"] == 12


def test_each_scan_iteration_and_run_has_a_dropout_mask_that_its_gradient_shares():
    xs = gr.input("xs", ("n", 2, 64))

    def rows(_, matrix):
        return gr.scan(lambda _, x: (None, nn.dropout(x, rate=0.5)), None, matrix)

    a, b = (gr.scan(rows, None, xs)[1] for _ in "ab")
    session = gr.compile(gr.Graph({"a": a, "b": b, "da": gr.gradients(a, xs)}), threads=1)
    runs = [session.run({"xs": np.ones((3, 2, 64))}) for _ in range(2)]
    masks = np.reshape([[run["a"], run["b"]] for run in runs], (-1, 64))
    assert len(np.unique(masks, axis=0)) == len(masks)
    assert masks.mean() == pytest.approx(1, abs=0.1)
    np.testing.assert_array_equal(runs[1]["da"], runs[1]["a"])


def test_a_mask_is_shared_by_the_iterations_only_if_it_is_drawn_before_the_loop():
    x = gr.input("x", (64,))
    before = nn.dropout(x, rate=0.5)
    _, ys = gr.scan(lambda *_: (None, [before, nn.dropout(x, rate=0.5)]), None, length=3)
    found = gr.compile(gr.Graph({"before": ys[0], "inside": ys[1]})).run({"x": np.ones(64)})
    assert [len(np.unique(masks, axis=0)) for masks in found.values()] == [1, 3]


def test_the_first_dropout_of_a_process_may_be_in_a_branch(monkeypatch):
    monkeypatch.setattr(random, "_shared_state", cache(random._shared_state.__wrapped__))
    x = gr.input("x", ())
    y = gr.cond(x > 0, lambda: nn.dropout(x, rate=0.5), lambda: x) + nn.dropout(x, rate=0.5)
    session = gr.compile(gr.Graph({"y": y}), threads=1)
    session.run({"x": -1})
    assert session.state[random.COUNTER] == 1


def test_a_step_can_take_gradients_of_its_own():
    w = gr.input("w", ())
    last, _ = gr.scan(lambda c, _: (c + gr.gradients(c * w, w), None), w * w, length=2)
    graph = gr.Graph({"last": last, "dw": gr.gradients(last, w)})
    assert run_everywhere(graph, {"w": np.array(3, "f")}) == {"last": 36, "dw": 24}


def test_a_tensor_that_leaks_out_of_a_step_is_refused():
    leaked = []
    gr.scan(lambda _, x: (leaked.append(-x), x), None, gr.input("xs", (3,)))
    with pytest.raises(gr.GraphError, match="used outside"):
        gr.compile(gr.Graph({"y": leaked[0]})).run({"xs": [1, 2, 3]})


X, STATE = gr.input("x", (3, 2)), gr.state("state", [0.0, 0.0])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gr.cond(gr.constant(True), X, X), "must be functions"),
        (lambda: gr.cond(X > 0, lambda: X, lambda: X), "one boolean"),
        (
            lambda: gr.cond(gr.constant(True), lambda: X, lambda: X[0]),
            r"same types, not f32\[3, 2\] and f32\[2",
        ),
        (lambda: gr.cond(gr.constant(True), lambda: (X, X), lambda: X), "same structure"),
        (lambda: gr.scan(lambda c, x: c + x, X[0], X), "must return a pair"),
        (lambda: gr.scan(lambda c, x: (c + x, None), 0.0, X), r"turns f32\[\] into f32\[2\]"),
        (lambda: gr.scan(lambda c, x: ((c, c), None), 0.0, X), "structure"),
        (lambda: gr.scan(lambda c, x: (c, x), None, (X, X.T)), "one length, not 3 and 2"),
        (lambda: gr.scan(lambda c, x: (c, x), X), "or a length"),
        (lambda: gr.scan(lambda c, x: (c, gr.assign(STATE, x, carrier=x)), None, X), "the carry"),
    ],
)
def test_misuse_is_explained_with_its_line(build, message):
    with pytest.raises(gr.GradirError, match=message) as caught:
        build()
    assert "test_control_flow.py" in str(caught.value)
