from dataclasses import dataclass

import numpy as np
import pytest

import gradir as gr
from gradir import nn
from gradir.ir import Role, upstream
from tests.support.checks import assert_close

X, Z = gr.input("x", ("n",)), gr.input("z", ("n",))


def value(tensor, **feeds):
    graph = gr.Graph({"value": tensor})
    return gr.compile(graph).run({name: feeds[name] for name in graph.inputs})["value"]


@dataclass(frozen=True)
class Mystery(gr.Op):
    def infer(self, x):
        return x


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (gr.max, [5, 5, 1], [0.5, 0.5, 0]),
        (lambda x: gr.maximum(x, x), [1, 2], [1, 1]),
        (lambda x: gr.clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
        (gr.abs, [-2, 0, 3], [-1, 0, 1]),
        (lambda x: x.reshape(3) ** [2, 1, 0], [0, 0, 0], [0, 1, 0]),
        (lambda x: gr.zeros_like(x) ** x, [2, 1], [0, 0]),
        (lambda x: gr.where(x > 0, gr.sqrt(x), 0), [-1, 0, 4], [0, 0, 0.25]),
        (lambda x: gr.where(x <= 0, 0, x * gr.log(x)), [-1, 0, 1], [0, 0, 1]),
        (lambda x: gr.sqrt(nn.relu(x)), [-1, 0, 4], [0, 0, 0.25]),
        (lambda x: gr.gradients((gr.sqrt(x) - 1) ** 2, x), [1], [0.5]),
        (lambda x: x * gr.stop_gradient(x), [2, 3], [2, 3]),
        (gr.floor, [0.5], [0]),
        (lambda x: nn.log_softmax(x)[0], [-1e4, 1e4], [1, -1]),
    ],
)
def test_gradients_at_awkward_points(function, x, expected):
    assert_close(value(gr.gradients(function(X), X), x=x), np.float32(expected))


@pytest.mark.parametrize(
    "spread",
    [
        lambda roots, v: roots * v.T,
        lambda roots, v: gr.sin(roots * 0)[None] + roots[None] * v.T,
    ],
)
def test_an_unselected_nan_stays_out_through_broadcasting(spread):
    v = gr.stack([Z, Z - 2], 1)
    y = gr.where(v.T > 0, spread(gr.sqrt(X), v), 0)
    slopes = value(gr.gradients(y, X), x=[4, -1, 1, -1], z=[3, -1, 1, 1])
    np.testing.assert_array_equal(slopes, [1, 0, 0.5, np.nan])  # the last one is selected


def test_a_real_nan_is_not_hidden():
    assert np.isnan(value(gr.gradients(gr.sqrt(X) * 0, X), x=[-1.0]))


def test_equal_inner_tensors_have_their_own_gradients():
    a, b = X * X, X * X
    da, dx = gr.gradients(a + b * 3, [a, X])
    assert (value(da, x=[2.0]), value(dx, x=[2.0])) == (1, 16)


def test_the_cotangent_weights_the_sum():
    assert value(gr.gradients(X * X, X, Z), x=[1, 2], z=[10, -1]).tolist() == [20, -4]
    with pytest.raises(gr.ShapeError, match="the cotangent"):
        gr.gradients(X * X, X, np.ones((2, 2)))


def test_repeated_indices_add_up_on_several_threads():
    dx = gr.gradients(gr.take(X, gr.input("i", (20_000,), "int64")), X)
    session = gr.compile(gr.Graph({"dx": dx}), threads=2)
    for _ in range(5):
        assert session.run({"x": [0, 0], "i": np.ones(20_000)})["dx"].tolist() == [0, 20_000]


def test_only_what_is_asked_for_is_built():
    dx = gr.gradients(gr.sin(X) * Mystery()(gr.tanh(Z)), X)
    added = {node.op.kind for node in upstream([dx]) if node.origin.role is Role.GRADIENT}
    assert added == {"Constant", "Reshape", "Broadcast", "Mul", "Cos"}


def test_a_gradient_keeps_the_origin_of_its_forward_node():
    with gr.scope("layer"):
        y = gr.sin(X)
    assert gr.gradients(y, X).origin == y.origin.as_role(Role.GRADIENT)


def test_the_three_reasons_for_having_no_gradient_are_told_apart():
    with pytest.raises(gr.DisconnectedGradientError, match="does not depend on 'z'"):
        gr.gradients(-X, [X, Z])
    assert value(gr.gradients(-X, Z, unconnected="zero"), x=[1], z=[1]) == 0
    with pytest.raises(gr.IntegerGradientError, match="not floating-point"):
        gr.gradients(gr.argmax(X), X)
    with pytest.raises(gr.UnimplementedGradientError) as caught:
        gr.gradients(Mystery()(-Mystery()(X)), X)
    assert str(caught.value).count("Mystery, which gives") == 2


@pytest.mark.parametrize(
    ("rule", "message"),
    [(lambda op, g, y, x: g, "a tuple of 1"), (lambda op, g, y, x: (g.sum(),), r"gave f32\[\]")],
)
def test_a_faulty_rule_is_reported(rule, message):
    class Faulty(Mystery):
        pass

    gr.register_gradient(Faulty)(rule)
    with pytest.raises(gr.GradientError, match=message):
        gr.gradients(Faulty()(X), X)
