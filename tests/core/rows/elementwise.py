import math

import numpy as np

import gradir as gr
from gradir import ops
from gradir.ops.activation import LogSoftmax, Relu, Softmax, Step
from gradir.ops.elementwise import Identity
from tests.support.table import Operand, Row, booleans, integers, positive

MATRIX, COLUMN = ("n", 4), (2, 1, 1)
SPECIAL = Operand(("n", 4), lambda rng, shape: np.resize([np.nan, np.inf, -np.inf, 1.5], shape))
INTEGERS, DIVISORS = integers(-9, 10, "n", 4), Operand((4,), lambda *_: [-3, 2, 5, -1], "int64")


def like_numpy(name, *operands):
    return Row(name, getattr(ops, name), *operands, reference=getattr(np, name))


def same(name, function, *operands):
    """A row whose function works on tensors and on arrays."""
    return Row(name, function, *operands, reference=function)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def updating(x):
    total = gr.state("total", 0, x.dtype)
    return gr.assign(total, total + x.sum(), carrier=x)


ROWS = [
    *[like_numpy(name, MATRIX) for name in ["negative", "square", "abs", "sign", "floor", "ceil"]],
    *[like_numpy(name, MATRIX) for name in ["exp", "sin", "cos", "tanh", "round"]],
    *[like_numpy(name, positive(*MATRIX)) for name in ["log", "sqrt"]],
    *[like_numpy(name, MATRIX, COLUMN) for name in ["add", "subtract", "multiply"]],
    *[like_numpy(name, MATRIX, (4,)) for name in ["maximum", "minimum"]],
    *[like_numpy(name, MATRIX, positive(4)) for name in ["divide", "floor_divide", "mod"]],
    *[like_numpy(name, SPECIAL) for name in ["isnan", "isinf", "isfinite"]],
    *[like_numpy(name, INTEGERS, DIVISORS) for name in ["equal", "not_equal"]],
    *[like_numpy(name, INTEGERS, DIVISORS) for name in ["less", "less_equal"]],
    *[like_numpy(name, MATRIX, COLUMN) for name in ["greater", "greater_equal"]],
    *[like_numpy(f"logical_{name}", booleans(*MATRIX), booleans(4)) for name in ["and", "or"]],
    like_numpy("logical_xor", booleans(*MATRIX), booleans(4)),
    like_numpy("logical_not", booleans(*MATRIX)),
    like_numpy("power", positive(*MATRIX), (4,)),
    like_numpy("where", booleans("n", 1), MATRIX, COLUMN),
    Row("where on booleans", gr.where, *[booleans("n", 4)] * 3, reference=np.where),
    Row("where on integers", gr.where, booleans("n", 4), INTEGERS, DIVISORS, reference=np.where),
    Row("clip", lambda x: gr.clip(x, -0.5, 0.7), MATRIX, reference=lambda x: x.clip(-0.5, 0.7)),
    Row("erf", gr.erf, MATRIX, reference=np.vectorize(math.erf)),
    Row("sigmoid", ops.sigmoid, MATRIX, reference=lambda x: 1 / (1 + np.exp(-x))),
    Row("relu primitive", Relu(), MATRIX, reference=lambda x: x.clip(0)),
    Row("step", Step(), MATRIX, reference=lambda x: np.heaviside(x, 0)),
    Row("softmax inside", Softmax(1), ("n", 4, 2), reference=lambda x: softmax(x, 1)),
    Row(
        "log_softmax inside", LogSoftmax(1), ("n", 4, 2), reference=lambda x: np.log(softmax(x, 1))
    ),
    Row("identity", Identity(), MATRIX, reference=np.asarray),
    Row("assign", updating, MATRIX, reference=np.asarray),
    Row("check", lambda x: ops.check(gr.all(x < 99), "too big", carrier=x), MATRIX),
    # Differences would see through it, so it stops what is flat anyway.
    Row("stop_gradient", lambda x: x * gr.stop_gradient(gr.floor(x)), MATRIX),
    same("scalars", lambda a, b: (2 - a) * b / 3 + 1 / (2 + b * b), (), ()),
    same("one operand twice", lambda x: x * x - x / (x * x + 1), MATRIX),
    same("fixed powers", lambda x: x**3 + x**2 + x**1 + x**0 + 2**x, MATRIX),
    same("fractional powers", lambda x: x**0.5 + x**-1.5, positive(*MATRIX)),
    same("integer arithmetic", lambda a, b: a // b * 100 + a % b - abs(-a) * b, INTEGERS, DIVISORS),
    same("integer power", lambda a: a**3, INTEGERS),
    same("cast through integers", lambda x: x * (x * 3).astype("int32").astype(x.dtype), MATRIX),
    same("cast to booleans", lambda x: x.astype("bool"), INTEGERS),
    same("cast to float64", lambda x: x.astype("float64").astype(x.dtype), MATRIX),
    same("a size as a value", lambda x: x / x.shape[0] + (x.shape[1] + 1) // 2, ("n", "w")),
    Row(
        "nested selections",
        lambda x, b: gr.where(x > 0, gr.sqrt(x) * b, gr.where(x < -1, gr.log(-x), b)),
        MATRIX,
        (4,),
    ),
]
