"""How Jacobians are batched: their chunks, and their direction."""

from dataclasses import dataclass

import numpy as np
import pytest

import gradir as gr
from gradir.autodiff import basis
from gradir.ir.traversal import nested_nodes
from gradir.ops.looping import Scan
from tests.support.checks import assert_close
from tests.support.running import run


def sines(x, w, b):
    return gr.sin(x @ w + b)


def scans(graph):
    return [node for node in graph.nodes if isinstance(node.op, Scan)]


@pytest.mark.parametrize("budget", [1, 2_000, basis.CHUNK_BYTES])
@pytest.mark.parametrize("free", [(), (0,)])
@pytest.mark.parametrize("count", [1, 3, 11])
def test_any_chunks_in_either_direction_give_the_jacobian(count, free, budget, monkeypatch):
    monkeypatch.setattr(basis, "CHUNK_BYTES", budget)
    rng = np.random.default_rng(0)
    x, w, b = (rng.normal(size=shape).astype("float32") for shape in [(count, 3), (3, 2), (2,)])
    by_w, by_b, again = run(
        lambda x, w, b: gr.jacobian(sines(x, w, b), [w, b, w]), x, w, b, free=free
    )
    slopes = np.cos(x @ w + b)
    assert_close(by_w, np.einsum("nk,nj,kl->nkjl", slopes, x, np.eye(2)))
    assert_close(by_b, slopes[..., None] * np.eye(2))
    assert_close(again, by_w)


def test_no_tensor_of_a_chunk_outgrows_the_budget_at_any_size():
    x = gr.input("x", ("n", 500))
    graph = gr.Graph({"j": gr.jacobian(gr.sum(gr.sin(x) @ np.ones((500, 900)), 1), x)})
    assert not scans(gr.passes.simplify(graph.with_sizes({"n": 8})))
    for count in (100, 600):
        (loop,) = scans(graph.with_sizes({"n": count}))
        inner = [y.size * y.dtype.itemsize for n in loop.op.body.nodes for y in n.outputs]
        assert basis.CHUNK_BYTES / 20 < max(inner) <= basis.CHUNK_BYTES


@pytest.mark.parametrize(("count", "passes"), [(7, 7), (100_000, 40)])
def test_the_direction_follows_the_sizes_that_are_fed(count, passes, monkeypatch):
    monkeypatch.setattr(basis, "CHUNK_BYTES", 1)
    x, w = gr.input("x", ("n", 40)), gr.input("w", (40,))
    graph = gr.Graph({"j": gr.jacobian(gr.sin(x @ w), w)})
    (loop,) = scans(gr.passes.simplify(graph.with_sizes({"n": count})))
    assert loop.op.length == passes


def test_a_jacobian_by_many_weights_is_built_by_rows_alone():
    x, w = gr.input("x", ("n", 20_000)), gr.input("w", (20_000,))
    graph = gr.Graph({"j": gr.jacobian(gr.sin(x @ w), w)})
    assert "Cond" not in {node.op.kind for node in nested_nodes(graph.nodes)}


@dataclass(frozen=True)
class Twice(gr.Op):
    def infer(self, x):
        return x

    def to_onnx(self, emit, x):
        return emit.node("Add", x, x)


@gr.register_gradient(Twice)
def twice_gradient(op, g, y, x):
    return (gr.prevent_gradient(op(g), "only once"),)


gr.register_batching(Twice)(lambda op, x: op(x))


def test_rows_serve_where_a_gradient_has_no_gradient():
    (found,) = run(lambda x, w: gr.jacobian(Twice()(x * w), w), [1, 2, 3], [5], free=[0])
    assert_close(found, [[2.0], [4], [6]])


@pytest.mark.parametrize("free", [(), (0,)])
def test_the_steps_of_a_while_loop_do_not_decide_the_chunks(free):
    def build(x):
        y = gr.while_loop(lambda y: y.sum() < 20, lambda y: y * x, x)
        return gr.jacobian(y, x), gr.hessian(y.sum(), x)

    first, second = run(build, [2, 1, 3], free=free)  # x ** 3
    assert_close(first, np.diag([12.0, 3, 27]))
    assert_close(second, np.diag([12.0, 6, 18]))
