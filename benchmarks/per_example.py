"""Per-example gradients by gr.vmap, beside torch.func.vmap(grad), on the CPU."""

from __future__ import annotations

import math
from argparse import ArgumentParser
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

import gradir as gr
from benchmarks import harness
from gradir import nn
from gradir.onnx import export

CLASSES, HEADS = 10, 4


class InGradir:
    relu, gelu = staticmethod(nn.relu), staticmethod(nn.gelu)
    attention = staticmethod(nn.attention)

    @staticmethod
    def conv(x, w, b, stride, pad):
        pads = [(0, 0), (0, 0), (pad, pad), (pad, pad)]
        return nn.conv2d(x, w, stride, pads, "NCHW") + b[:, None, None]

    @staticmethod
    def pool(x, size, stride):
        return nn.max_pool(x, size, stride, "VALID", "NCHW")

    @staticmethod
    def dense(x, w, b):
        return x @ w + b

    @staticmethod
    def norm(x, gamma, beta):
        return nn.layer_norm(x, gamma, beta)

    @staticmethod
    def split_heads(x):
        return gr.swapaxes(x.reshape(*x.shape[:2], HEADS, -1), 1, 2)

    @staticmethod
    def join_heads(x):
        return gr.swapaxes(x, 1, 2).reshape(x.shape[0], x.shape[2], -1)


class InTorch:
    def __init__(self):
        from torch.nn import functional

        self.relu, self.gelu, self.dense = functional.relu, functional.gelu, functional.linear
        self.conv, self.pool = functional.conv2d, functional.max_pool2d
        self.norm = lambda x, gamma, beta: functional.layer_norm(x, gamma.shape, gamma, beta)

    @staticmethod
    def attention(q, k, v):
        # PyTorch's fused attention has no batching rule on the CPU, so vmap would loop over it.
        return (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v

    @staticmethod
    def split_heads(x):
        return x.reshape(*x.shape[:2], HEADS, -1).swapaxes(1, 2)

    @staticmethod
    def join_heads(x):
        return x.swapaxes(1, 2).reshape(x.shape[0], x.shape[2], -1)


def digits_cnn(m, p, x):
    x = m.pool(m.relu(m.conv(x, *p["conv_1"], 2, 3)), 2, 1)
    x = m.pool(m.relu(m.conv(x, *p["conv_2"], 2, 0)), 2, 1)
    return m.dense(m.relu(m.dense(x.reshape(1, -1), *p["hidden"])), *p["head"])


def colour_cnn(m, p, x):
    for name in ("conv_1", "conv_2", "conv_3"):
        x = m.pool(m.relu(m.conv(x, *p[name], 1, 1)), 2, 2)
    return m.dense(x.reshape(1, -1), *p["head"])


def transformer_layer(m, p, x):
    y = m.norm(x, *p["norm_1"])
    heads = [m.split_heads(m.dense(y, *p[name])) for name in ("query", "key", "value")]
    x = x + m.dense(m.join_heads(m.attention(*heads)), *p["output"])
    x = x + m.dense(m.gelu(m.dense(m.norm(x, *p["norm_2"]), *p["expand"])), *p["contract"])
    return m.dense(x.mean(1), *p["head"])


@dataclass(frozen=True)
class Model:
    logits: Callable
    example: tuple[int, ...]
    layers: dict[str, tuple[int, ...]]
    """The shape of each layer's weight, as PyTorch has it. Each layer has a bias too."""

    def weights(self, rng):
        def draw(shape):
            return rng.normal(size=shape).astype(np.float32) / math.prod(shape[1:]) ** 0.5

        return {name: (draw(shape), draw(shape[:1]) / 10) for name, shape in self.layers.items()}


MODELS = {
    "digits-cnn": Model(
        digits_cnn,
        (1, 28, 28),
        {
            "conv_1": (16, 1, 8, 8),
            "conv_2": (32, 16, 4, 4),
            "hidden": (32, 512),
            "head": (CLASSES, 32),
        },
    ),
    "colour-cnn": Model(
        colour_cnn,
        (3, 32, 32),
        {
            "conv_1": (32, 3, 3, 3),
            "conv_2": (64, 32, 3, 3),
            "conv_3": (64, 64, 3, 3),
            "head": (CLASSES, 1024),
        },
    ),
    "transformer": Model(
        transformer_layer,
        (64, 128),
        {
            **dict.fromkeys(["norm_1", "norm_2"], (128,)),
            **dict.fromkeys(["query", "key", "value", "output"], (128, 128)),
            "expand": (512, 128),
            "contract": (128, 512),
            "head": (CLASSES, 128),
        },
    ),
}


def in_our_order(w):
    """PyTorch's (out, in, *kernel) as gradir's (*kernel, in, out)."""
    return w.transpose(*range(2, w.ndim), 1, 0) if w.ndim > 1 else w


def gradients_graph(model, weights):
    """The gradient of each example's loss by every weight, for batches of any size."""
    parameters = {
        name: [gr.parameter(f"{name}/{index}", in_our_order(w)) for index, w in enumerate(pair)]
        for name, pair in weights.items()
    }
    listed = [w for pair in parameters.values() for w in pair]

    def gradients(x, label):
        logits = model.logits(InGradir, parameters, x[None])
        return gr.gradients(nn.cross_entropy(label[None], logits), listed)

    x, labels = gr.input("x", ("batch", *model.example)), gr.input("labels", ("batch",), "int64")
    found = gr.vmap(gradients)(x, labels)
    return gr.Graph({f"{w.name}_grad": dw for w, dw in zip(listed, found, strict=True)})


def in_torch(model, weights, feeds, threads):
    import torch

    torch.set_num_threads(threads)
    functions = InTorch()
    parameters = {name: tuple(map(torch.from_numpy, pair)) for name, pair in weights.items()}
    x, labels = map(torch.from_numpy, feeds.values())

    def loss(parameters, x, label):
        logits = model.logits(functions, parameters, x[None])
        return torch.nn.functional.cross_entropy(logits, label[None])

    each = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0, 0))
    return lambda: [dw for pair in each(parameters, x, labels).values() for dw in pair]


def contenders(name, batch, threads, kernels=("generated", "portable")):
    """A function for each contender. Their gradients agree, and gradir's file has no loop."""
    model, rng = MODELS[name], np.random.default_rng(0)
    weights = model.weights(rng)
    feeds = {
        "x": rng.normal(size=(batch, *model.example)).astype(np.float32),
        "labels": rng.integers(CLASSES, size=batch),
    }
    graph = gradients_graph(model, weights)
    assert not {"Scan", "Loop"} & {node.op_type for node in export(graph).model.graph.node}
    peer = in_torch(model, weights, feeds, threads)
    expected = [np.stack([in_our_order(each) for each in dw.numpy()]) for dw in peer()]
    largest = max(np.abs(dw).max() for dw in expected)
    calls = {}
    for choice in kernels:
        session = gr.compile(graph, device="cpu", threads=threads, kernels=choice)
        calls[choice] = partial(session.run, feeds)
        for ours, theirs in zip(calls[choice]().values(), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4 * largest)
    return calls | {"torch": peer}


def measure(name, flags):
    calls = contenders(name, flags.batch, flags.threads)
    timers = {k: partial(harness.seconds_per_call, f, flags.seconds) for k, f in calls.items()}
    timings = harness.alternate(timers, flags.rounds)
    speed_up = timings["torch"].median / timings["generated"].median
    return [name, *timings.values(), f"{speed_up:.2f}x"]


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--batch", type=int, default=32)
    harness.add_timing_flags(parser)
    flags = parser.parse_args()
    if flags.device not in ("auto", "cpu"):
        parser.error("this benchmark runs on the CPU only")
    print(harness.describe_machine("cpu", flags.threads))
    header = ["Model", "gradir", "Portable", "torch.func.vmap(grad)", "Speed-up"]
    harness.print_markdown(header, [measure(name, flags) for name in flags.models])


if __name__ == "__main__":
    main()
