"""Graphs for the viewer's tests."""

import numpy as np

import gradir as gr
from gradir import nn, optim

AWKWARD_NAMES = [
    "<img src=x onerror=alert(1)>",
    "</script><!--<script>",
    "say \"a\" or 'b'",
    "back\\N\\slash\\",
    "&lt;b&gt; $title",
    "重み שכבה 🙂",
]


def layered_step(layers=3):
    y = gr.input("x", ("batch", 4))
    for number in range(layers):
        with gr.scope(f"layer{number}"):
            y = nn.Dense("dense", 4, 4)(y)
            y = gr.tanh(nn.BatchNorm("norm", 4)(y, training=True))
    return gr.training_step(gr.Graph({"loss": gr.mean(y * y)}), optim.Adam())


def dilated_pair():
    y = gr.input("x", (1, 8, 8, 2))
    for name in ("first", "second"):
        y = nn.relu(nn.Conv2d(name, 2, 2, 3, rate=2)(y))
    return gr.training_step(gr.Graph({"loss": gr.mean(y)}), optim.SGD(0.1))


def awkward_graph():
    """Each name is that of an input, and without its slashes that of a scope."""
    outputs = {}
    for number, name in enumerate(AWKWARD_NAMES):
        x = gr.input(name, (2,))
        with gr.scope(name.replace("/", "")):
            outputs[f"y{number}"] = gr.sin(gr.cos(x))
    return gr.Graph(outputs)


def chain(ops, factor=2.0):
    y = gr.input("x", (3,)) * gr.parameter("w", np.full(3, factor))
    for op in ops:
        y = op(y)
    return gr.Graph({"y": y})
