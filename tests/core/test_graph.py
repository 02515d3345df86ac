import inspect

import networkx as nx
import numpy as np
import pytest

import gradir as gr
from gradir.ir import evaluate
from gradir.ir.dims import as_dim

X, W = gr.input("x", ("batch", 3)), gr.parameter("w", np.ones((3, 2)))
INDICES = gr.input("indices", (3,), "int64")


def small_graph():
    with gr.scope("encoder"), gr.scope("dense"):
        hidden = (X @ W).named("hidden")
    return gr.Graph({"y": gr.sum(hidden * hidden + 2, 1, keepdims=True)})


def test_a_shape_error_gives_both_shapes_a_hint_and_the_users_line():
    with pytest.raises(gr.ShapeError) as caught, gr.scope("encoder"):
        X @ W.T
    assert str(caught.value) == (
        "cannot multiply f32[batch, 3] by f32[2, 3]: inner sizes 3 and 2 differ\n"
        "hint: the right operand fits if you swap its last two axes\n"
        f"  in encoder, built at test_graph.py:{inspect.currentframe().f_lineno - 4}"
    )


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: X + W, gr.ShapeError, r"f32\[batch, 3\] and f32\[3, 2\]: sizes batch and 3"),
        (lambda: X * INDICES, gr.DTypeError, r"f32\[batch, 3\] and i64\[3\]"),
        (lambda: INDICES * 0.5, gr.DTypeError, "0.5 cannot be represented as int64"),
        (lambda: INDICES / 2, gr.DTypeError, "cannot divide integers"),
        (lambda: gr.exp(INDICES), gr.DTypeError, "must be float"),
        (lambda: W.reshape(4, -1), gr.ShapeError, "4 does not divide 6"),
        (lambda: W.reshape(2, 2), gr.ShapeError, r"f32\[3, 2\] to f32\[2, 2\]"),
        (lambda: W.sum(2), gr.ShapeError, "axis 2 is out of range"),
        (lambda: W.sum((0, -2)), gr.ShapeError, "twice"),
        (lambda: W[:0].max(0), gr.ShapeError, "empty axis"),
        (lambda: gr.concatenate([X, W]), gr.ShapeError, r"f32\[batch, 3\] and f32\[3, 2\]"),
        (lambda: gr.split(W, 2), gr.ShapeError, "2 equal parts"),
        (lambda: gr.pad(W, -1), gr.ShapeError, "negative"),
        (lambda: gr.where(X, 1.0, 0.0), gr.DTypeError, "must be boolean"),
        (lambda: 1 if X > 0 else 0, gr.DTypeError, "gr.where"),
        (lambda: X + "one", gr.DTypeError, "cannot make a constant of str"),
        (lambda: gr.constant([X, X]), gr.DTypeError, "gr.stack"),
        (lambda: gr.input("z", (None, 3)), gr.ShapeError, "name a size that varies"),
        (lambda: gr.input("z", (-1, 3)), gr.ShapeError, "name a size that varies"),
        (lambda: gr.input("z", (3,), "complex64"), gr.DTypeError, "complex64"),
        (lambda: gr.assign(W, X, carrier=X), gr.ShapeError, "cannot update state"),
    ],
)
def test_mistakes_are_reported_where_they_are_built(build, error, message):
    with pytest.raises(error, match=message) as caught:
        build()
    assert f"built at test_graph.py:{build.__code__.co_firstlineno}" in str(caught.value)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (X, "named outputs"),
        ({"y": 1.0}, "must be a tensor"),
        ({"x": -X}, "has the name of an input"),
        ({"y": X + gr.input("x", (3,))}, "two different tensors are named 'x'"),
        ({"y": gr.ones(as_dim("length"))}, "no input has an axis of size 'length'"),
        ({"y": gr.assign(W, -W, carrier=gr.assign(W, W * 2, carrier=X))}, "updated twice"),
    ],
)
def test_inconsistent_graphs_are_refused(outputs, message):
    with pytest.raises(gr.GraphError, match=message):
        gr.Graph(outputs)


def test_the_text_form_reads_like_code():
    assert str(small_graph()).splitlines() == [
        "graph(x: f32[batch, 3]):",
        "  w: f32[3, 2] = parameter",
        "  hidden: f32[batch, 2] = MatMul(x, w, transpose_a=False, transpose_b=False)"
        "  # encoder/dense",
        "  %0: f32[batch, 2] = Mul(hidden, hidden)",
        "  %1: f32[batch, 2] = Add(%0, 2.0)",
        "  %2: f32[batch, 1] = Sum(%1, axes=(1,))",
        "  return y=%2",
    ]


def test_networkx_sees_the_dataflow():
    graph = small_graph()
    view, hidden = graph.to_networkx(), graph.tensor("hidden")
    assert nx.is_directed_acyclic_graph(view)
    assert nx.ancestors(view, hidden.node) == {X.node, W.node}
    assert view.nodes[hidden.node] == {"op": "MatMul", "scope": "encoder/dense", "role": "forward"}
    assert [data["tensors"] for *_, data in view.out_edges(hidden.node, data=True)] == [[hidden]]


def test_a_mistyped_name_gets_a_suggestion():
    with pytest.raises(gr.GraphError, match="did you mean 'hidden'"):
        small_graph().tensor("hiden")


def test_new_state_and_sizes_make_a_copy():
    graph, feeds = small_graph(), {"x": np.ones((1, 3))}
    changed = graph.with_state({"w": np.zeros((3, 2)), "moment": 0}).with_sizes({"batch": 1})
    assert (evaluate(graph, feeds)["y"], evaluate(changed, feeds)["y"]) == (22, 4)
    assert changed.tensor("hidden").shape == (1, 2)
    with pytest.raises(gr.FeedError, match=r"state 'w' must be f32\[3, 2\]"):
        graph.with_state({"w": np.zeros((2, 3))})
    with pytest.raises(gr.FeedError, match="none of the given arrays"):
        graph.with_state({"v": np.zeros((3, 2))})


def test_a_graph_keeps_its_own_copy_of_an_array():
    array = np.ones(2, np.float32)
    graph = gr.Graph({"y": gr.parameter("w", array) + array})
    array[:] = 5
    assert evaluate(graph)["y"].tolist() == [2, 2]


def test_an_input_stays_if_only_its_size_is_used():
    graph = gr.Graph({"dx": gr.gradients(X.sum(), X)})
    assert gr.compile(graph).run({"x": np.zeros((2, 3))})["dx"].tolist() == [[1] * 3] * 2


def test_nothing_recurses_over_a_deep_graph():
    y = X
    for _ in range(1500):
        y = gr.sin(y)
    graph = gr.passes.simplify(gr.Graph({"dx": gr.gradients(y, X)}))
    assert str(graph).count("Cos") == 1500
    assert evaluate(graph, {"x": np.zeros((1, 3))})["dx"].tolist() == [[1, 1, 1]]
    assert len(gr.onnx.export(graph).sources) > 4000
