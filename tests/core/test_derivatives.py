from dataclasses import dataclass

import numpy as np
import pytest

import gradir as gr
from gradir.onnx import export
from tests.support.checks import assert_close, run_exported

RNG = np.random.default_rng(0)


def value(tensor, **feeds):
    graph = gr.Graph({"result": tensor})
    feeds = {name: np.asarray(feeds[name], x.dtype) for name, x in graph.inputs.items()}
    result = gr.compile(graph, threads=1).run(feeds)["result"]
    assert_close(run_exported(graph, feeds)["result"], result)
    return result


def rosenbrock(x):
    return gr.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def rosenbrock_hessian(x):
    diagonal = np.r_[1200 * x[:-1] ** 2 - 400 * x[1:] + 2, 0] + np.r_[0, [200] * (len(x) - 1)]
    return np.diag(diagonal) + np.diag(-400 * x[:-1], 1) + np.diag(-400 * x[:-1], -1)


@pytest.mark.parametrize(("size", "fed"), [(3, 3), (9, 9), ("n", 2), ("n", 7)])
def test_hessian_and_its_products(size, fed):
    x, v = gr.input("x", (size,)), gr.input("v", (size,))
    at, along = RNG.normal(size=(2, fed))
    y, expected = rosenbrock(x), rosenbrock_hessian(at)
    assert_close(value(gr.hessian(y, x), x=at), expected)
    assert_close(value(gr.hvp(y, x, v), x=at, v=along), expected @ along)
    assert_close(value(gr.jvp(gr.gradients(y, x), x, v), x=at, v=along), expected @ along)


def test_the_file_does_not_grow_with_the_number_of_inputs():
    def file_size(size):
        x = gr.input("x", (size,))
        graph = gr.Graph({"hessian": gr.hessian(rosenbrock(x), x)})
        assert "Scan" in [node.op.kind for node in graph.nodes]
        return export(graph).model.ByteSize()

    assert file_size(50_000) < 1.05 * file_size(1_000)


def test_several_tensors_give_blocks_and_unconnected_ones_give_zeros():
    a, b, c = gr.input("a", (2,)), gr.input("b", ()), gr.input("c", (5,))
    y, feeds = gr.sum(a * a) * b, {"a": [1, 2], "b": 3, "c": np.ones(5)}
    blocks = gr.hessian(y, [a, b, c])
    assert_close(value(blocks[0][0], **feeds), 6 * np.eye(2))
    assert_close(value(blocks[1][0], **feeds), [2.0, 4])
    assert_close(value(blocks[2][0], **feeds), np.zeros((5, 2)))
    assert value(gr.jvp(y, [a, b, c], [[1, 0], 2, 1]), **feeds) == 16
    assert value(gr.jvp(y, c, 1), **feeds) == 0
    assert_close(value(gr.hvp(y, [a, b], [[1, 0], 2])[0], **feeds), [10.0, 8])


def test_forward_mode_passes_through_scan_and_cond():
    x = gr.input("x", ())
    powers = gr.scan(lambda c, _: (gr.cond(c < 5, lambda: c * x, lambda: c), c), x, length=6)[1]
    assert_close(value(gr.jacobian(powers, x), x=2), [1.0, 4, 12, 12, 12, 12])


@pytest.mark.parametrize(
    ("function", "at", "order", "expected"),
    [
        (lambda x: gr.where(x > 0, gr.sqrt(x), 0), [-1, 0, 4], 1, [0, 0, 0.25]),
        (lambda x: gr.where(x > 0, gr.sqrt(x), 0), [-1, 0, 4], 2, [0, 0, -1 / 32]),
        (lambda x: (gr.sqrt(x) - 1) ** 2, [1], 2, [0.5]),
        (lambda x: x ** np.float32([2, 1, 0]), [0, 0, 0], 1, [0.0, 1, 0]),
        (lambda x: x * gr.stop_gradient(x), [3], 1, [3.0]),
    ],
)
@pytest.mark.parametrize("derive", [gr.gradients, lambda y, x: gr.jvp(y, x, 1)])
def test_known_answers_in_both_modes(derive, function, at, order, expected):
    x = gr.input("x", (len(at),))
    y = function(x)
    for _ in range(order):
        y = derive(y, x)
    assert_close(value(y, x=at), expected)


@gr.custom_gradient
def reverse_gradient(x, *, strength):
    return x, lambda g: -strength * g


def test_a_custom_gradient_survives_passes_and_bodies():
    x = gr.input("x", ("n",))
    y = gr.scan(lambda c, _: (reverse_gradient(c, strength=2) * 3, None), x, length=3)[0]
    graph = gr.optimize(gr.Graph({"y": y + reverse_gradient(x, strength=1)}), sizes={"n": 2})
    assert_close(value(graph.outputs["y"], x=[1, 2]), [28.0, 56])
    dx = gr.gradients(graph.outputs["y"], graph.inputs["x"])
    assert_close(value(dx, x=[1, 2]), [-217.0, -217])


def test_a_custom_gradient_applies_at_higher_orders_too():
    @gr.custom_gradient
    def opaque_exp(x):
        y = gr.stop_gradient(gr.exp(x))
        return y, lambda g: g * y

    x = gr.input("x", ())
    assert_close(value(gr.gradients(gr.hessian(opaque_exp(x), x), x), x=1), np.e)


def test_a_custom_gradient_takes_and_gives_several_tensors():
    @gr.custom_gradient
    def pair(a, index, b, scale):
        return (a * scale, b), lambda first, second: (first + second + 1, None, None)

    a, b = gr.input("a", ()), gr.input("b", ())
    da, db = gr.gradients(pair(a, gr.constant(1), b, 5)[0] * 2, [a, b])
    assert (value(da, a=1, b=1), value(db, a=1, b=1)) == (3, 0)


def test_a_parameter_hidden_from_a_custom_gradient_is_an_error():
    x, w = gr.input("x", ()), gr.parameter("w", 2.0)
    y = gr.custom_gradient(lambda x: (x * w, lambda g: g * w))(x)
    assert value(gr.gradients(y, x), x=1) == 2
    with pytest.raises(gr.GradientError, match="has a custom gradient, but none for 'w'"):
        gr.gradients(y, w)


@dataclass(frozen=True)
class Sinh(gr.Op):
    def infer(self, x):
        return x

    def to_onnx(self, emit, x):
        return emit.node("Sinh", x)


class SinhWithRule(Sinh):
    pass


@gr.register_gradient(SinhWithRule)
def sinh_gradient(op, g, y, x):
    return (g * gr.sqrt(1 + y * y),)


def test_a_users_op_has_derivatives_of_any_order():
    x = gr.input("x", ())
    assert_close(value(gr.hessian(SinhWithRule()(x), x), x=0.7), np.sinh(0.7))


def test_each_reason_for_no_gradient_has_its_error_with_tensor_and_line():
    x = gr.input("x", (2,))
    unused = gr.input("unused", (2,))
    counts = gr.input("counts", (2,), "int64")
    foreign = Sinh()(x).named("foreign")
    guarded = gr.prevent_gradient(x, "sampling is not differentiable")
    cases = [
        (x, unused, unused, gr.DisconnectedGradientError, "does not depend on 'unused'"),
        (x, counts, counts, gr.IntegerGradientError, "'counts' .* not floating-point"),
        (foreign, x, foreign, gr.UnimplementedGradientError, "Sinh, which gives 'foreign'"),
        (guarded, x, guarded, gr.GradientError, "'x' .*: sampling is not differentiable"),
    ]
    for y, by, culprit, error, message in cases:
        with pytest.raises(error, match=message) as caught:
            gr.gradients(y * 2, by)
        assert caught.type is error
        assert culprit.origin.source.startswith("test_derivatives.py:")
        assert culprit.origin.source in str(caught.value)


X = gr.input("x", (2,))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gr.jvp(X, X, [1, 2, 3]), r"the tangent f32\[3\] does not fit 'x'"),
        (lambda: gr.jvp(X, [X], X), "a list of 1 tangents"),
        (lambda: gr.jacobian(X > 0, X), "not floating-point"),
        (lambda: gr.custom_gradient(lambda x: x)(X), "must return a pair"),
        (lambda: gr.custom_gradient(lambda x: (x, lambda g: (g, g)))(X), "not 2"),
        (lambda: gr.custom_gradient(lambda x: (x, lambda g: g[0]))(X), r"f32\[\] for f32\[2\]"),
    ],
)
def test_misuse_is_explained(build, message):
    with pytest.raises(gr.GradirError, match=message):
        build()
