"""A network whose gradients span more than float16's range, and its gradients in float64."""

from functools import cache

import numpy as np

import gradir as gr
from gradir import ops
from gradir.ir import evaluate
from gradir.passes import differentiate

DEPTH, WIDTH = 24, 64
SKIPS = {22: 1, 12: 10}
NORMAL = np.random.default_rng(1).normal(size=(2, 32, WIDTH)).astype(np.float32)
FEEDS = {"x": NORMAL[0], "target": NORMAL[1]}


def sigmoid_network(dtype, has_skips):
    """Gradients shrink fourfold in each layer. A skip brings a large one to join a tiny one."""
    rng = np.random.default_rng(0)
    h = gr.input("x", (32, WIDTH), dtype)
    layers = []
    for index in range(DEPTH):
        w = np.float32(rng.normal(size=(WIDTH, WIDTH)) / np.sqrt(WIDTH))
        with gr.scope(f"layer_{index}"):
            h = ops.sigmoid(h @ gr.parameter(f"w{index}", w, dtype))
            h = h + layers[SKIPS[index]] if has_skips and index in SKIPS else h
        layers.append(h)
    return gr.Graph({"loss": gr.mean(gr.square(h - gr.input("target", h.shape, dtype)))})


@cache
def exact_gradients(has_skips):
    return evaluate(differentiate(sigmoid_network("float64", has_skips), "loss", "w*"), FEEDS)


def float16_graph(loss_scale, has_skips=False):
    graph = sigmoid_network("float32", has_skips)
    return differentiate(graph, "loss", "w*", precision="float16", loss_scale=loss_scale)


def errors(found, has_skips):
    """Each layer's, relative to its own gradient."""
    exact, norm = exact_gradients(has_skips), np.linalg.norm
    names = [f"w{index}_grad" for index in range(DEPTH)]
    assert all(found[name].dtype == np.float32 for name in names)
    return np.array([norm(found[name] - exact[name]) / norm(exact[name]) for name in names])
