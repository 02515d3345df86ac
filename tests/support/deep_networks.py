"""Narrow networks of any depth, for the memory and scheduling passes. Each maps `x` to a tensor."""

import numpy as np

import gradir as gr
from gradir import nn, ops, optim
from gradir.ir.evaluate import evaluate_tensors
from gradir.ops.random import dropout

ROWS, WIDTH = 640, 3


def dense(name, x):
    return nn.Dense(name, x.shape[-1], x.shape[-1], dtype=x.dtype)(x)


def branch(name, x):
    """onnxruntime fuses a sine with nothing, so counting sines counts the runs of branches."""
    normal = nn.BatchNorm(f"{name}/norm", x.shape[-1], dtype=x.dtype)(x, training=True)
    hidden = dropout(gr.sin(dense(f"{name}/first", nn.relu(normal))), 0.25)
    return dense(f"{name}/second", hidden)


def coupled(x, depth):
    a, b = gr.split(dense("stem", x), 2, -1)
    for i in range(depth):
        a = a + branch(f"f{i}", b)
        b = branch(f"g{i}", a) + b
    return a * b


def coupled_by_differences(x, depth):
    """The halves are joined and split between units, as exported models often have it."""
    for i in range(depth):
        a, b = gr.split(x, 2, -1)
        a = a - branch(f"f{i}", b)
        x = gr.concatenate([a, branch(f"g{i}", a) - b], -1)
    return x


def coupled_with_a_break(x, depth):
    """The middle of the network cannot be inverted."""
    with gr.scope("lower"):
        x = gr.tanh(coupled(x, depth // 2))
    with gr.scope("upper"):
        return coupled(gr.concatenate([x, x * x], -1), depth // 2)


def coupled_by_one_function(x, depth):
    layer = nn.Dense("shared", WIDTH, WIDTH, dtype=x.dtype)
    a, b = gr.split(x, 2, -1)
    for _ in range(2 * depth):
        a, b = b, a + gr.tanh(layer(b))
    return a * b


def _couple(a, b, function, depth):
    for i in range(2 * depth):
        a, b = b, a + function(f"f{i}", b)
    return a * b


def coupled_after_relus(x, depth):
    """An inverse would not bring back the zeros, by which the ReLUs' gradients go."""
    return _couple(nn.relu(dense("a", x)), nn.relu(dense("b", x)), branch, depth)


def coupled_with_padding(x, depth):
    def filled(name, h):
        return dense(name, gr.sin(gr.where(gr.equal(h, 0), 1, h)))

    return _couple(*gr.split(nn.relu(x), 2, -1), filled, depth)


def coupled_with_extremes(x, depth):
    """The extremes are small enough to be kept, and are compared with recovered tensors."""

    def gated(name, h):
        y = dense(name, gr.tanh(h))
        return gr.where(y >= gr.max(y, 0), 1, y) * gr.tanh(gr.max(y, 0) + gr.min(h))

    return _couple(*gr.split(dense("stem", x), 2, -1), gated, depth)


def residual(x, depth):
    for i in range(depth):
        x = x + branch(f"f{i}", x)
    return x


def updated_in_parallel(x, depth):
    """This looks like a coupling, but both branches read the old halves."""
    a, b = gr.split(x, 2, -1)
    for i in range(depth):
        a, b = a + branch(f"f{i}", b), b + branch(f"g{i}", a)
    return a * b


def summed_skips(x, depth):
    total = x
    for i in range(depth):
        x = dense(f"trunk{i}", gr.tanh(x))
        total = total + branch(f"skip{i}", x)
    return total


def masked(x, depth):
    """Subtracting this mask again would not bring the scores back."""
    mask = gr.where(x > 1, -1e30, gr.zeros_like(x))
    for i in range(depth):
        x = x + nn.softmax(dense(f"scores{i}", x) + mask + 1)
    return x


def u_shaped(x, depth):
    skips = []
    for i in range(depth // 2):
        skips.append(x := branch(f"down{i}", x))
    for i in range(depth // 2):
        x = branch(f"up{i}", x) + skips.pop()
    return x


def sorted_and_looped(x, depth):
    """Nodes with several results, and nodes with bodies."""
    for i in range(depth):
        x, _ = ops.top_k(dense(f"layer{i}", x), x.shape[-1])
        x, _ = gr.scan(lambda carry, _: (gr.sin(carry) * 2, None), x, length=2)
    return x


def with_inner_gradient(x, depth):
    y = x
    for i in range(depth):
        y = y + gr.tanh(dense(f"layer{i}", y))
    return gr.gradients(y, [x])[0] - y


COUPLED = [coupled, coupled_by_differences, coupled_with_a_break, coupled_by_one_function]
SENSITIVE_TO_ROUNDING = [coupled_after_relus, coupled_with_padding, coupled_with_extremes]
UNCOUPLED = [
    residual,
    updated_in_parallel,
    summed_skips,
    masked,
    u_shaped,
    sorted_and_looped,
    with_inner_gradient,
]


def loss_of(network, depth, dtype="float32", rows=ROWS):
    x = gr.input("x", (rows, 2 * WIDTH), dtype)
    return gr.Graph({"loss": gr.mean(gr.tanh(network(x, depth)) ** 2)})


def step_of(network, depth, dtype="float32", rows=ROWS, optimizer=None, **options):
    """After this step, each parameter's velocity is its gradient."""
    optimizer = optimizer or optim.SGD(0.1, 0.9)
    return gr.training_step(loss_of(network, depth, dtype, rows), optimizer, **options)


def batch(dtype="float32", rows=ROWS):
    return {"x": np.random.default_rng(0).normal(size=(rows, 2 * WIDTH)).astype(dtype)}


def evaluate_step(step, feeds):
    """The outputs and the next state, computed by NumPy."""
    results = {**step.outputs, **step.updates}
    known = {step.inputs[name]: value for name, value in feeds.items()}
    return dict(zip(results, evaluate_tensors(list(results.values()), known), strict=True))
