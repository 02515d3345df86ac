from dataclasses import dataclass

import numpy as np
import pytest

import gradir as gr
from gradir import nn
from gradir.ir.dims import data_dependent_dim

RNG = np.random.default_rng(0)
X = gr.input("x", ("n", 3))
FEEDS = {"x": RNG.normal(size=(5, 3))}


def scaled_gradient(x, factor):
    return gr.custom_gradient(lambda x: (x, lambda g: g * factor))(x)


def test_a_float32_network_is_checked_in_float64():
    w = gr.parameter("w", RNG.normal(size=(3, 3)))
    hidden = gr.scan(lambda h, x: (gr.tanh(h @ w + x), h), gr.zeros(3), X)[1].named("hidden")
    y = gr.mean(nn.relu(hidden @ w) * gr.stop_gradient(X), 0)
    check = gr.check_gradients(y, [X, w, hidden], FEEDS | {"unused": 1}, tolerance=1e-6)
    assert check and list(check.errors) == ["x", "w", "hidden"]


@pytest.mark.parametrize("factor", [0, 1.002, -1, np.nan])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_only_the_wrong_gradient_is_blamed(factor, scale):
    w = gr.parameter("w", RNG.normal(size=(3, 2)))
    y = gr.sin(X @ scaled_gradient(w, factor)) * scale
    assert gr.check_gradients(y, [X, w], FEEDS, raise_on_failure=False).failed == ["w"]
    with pytest.raises(gr.GradientError, match="by w: error"):
        gr.check_gradients(y, [X, w], FEEDS)


@pytest.mark.parametrize("function", [nn.relu, gr.abs, lambda x: gr.max(x, 1)])
def test_a_kink_neither_fails_a_right_gradient_nor_hides_a_wrong_one(function):
    feeds = {"x": np.zeros((5, 3))}
    assert gr.check_gradients(function(X), X, feeds)
    wrong = function(scaled_gradient(X, 1.01))
    assert not gr.check_gradients(wrong, X, feeds, raise_on_failure=False)


def test_a_gradient_that_is_zero_up_to_rounding_passes():
    shift = gr.parameter("shift", [1.0, 2, 3])
    assert gr.check_gradients(X + shift - gr.mean(X + shift, 0), shift, FEEDS)


@dataclass(frozen=True)
class RuntimeOnly(gr.Op):
    slope: float

    def infer(self, x):
        return x

    def to_onnx(self, emit, x):
        return emit.node("Atan", x)


@gr.register_gradient(RuntimeOnly)
def atan_gradient(op, g, y, x):
    return (g * op.slope / (1 + x * x),)


def test_an_op_without_numpy_evaluation_runs_in_onnxruntime():
    assert gr.check_gradients(RuntimeOnly(1)(X), X, FEEDS).tolerance == 1e-2
    assert not gr.check_gradients(RuntimeOnly(1.1)(X), X, FEEDS, raise_on_failure=False)
    w = gr.parameter("w", [1.0, 2, 3])
    assert gr.check_gradients(gr.sin(RuntimeOnly(1)(X) * w), w, FEEDS).tolerance == 1e-4


@dataclass(frozen=True)
class NonZero(gr.Op):
    binds_sizes = True
    count: object

    def infer(self, x):
        return gr.TensorType(np.dtype("int64"), (1, self.count))

    def to_onnx(self, emit, x):
        return emit.node("NonZero", x)


def test_sizes_may_depend_on_data():
    flat = X.reshape(-1)
    positives = gr.take(flat, NonZero(data_dependent_dim("positives"))(flat > 0)[0])
    assert gr.check_gradients(gr.sqrt(positives), X, FEEDS).tolerance == 1e-4
