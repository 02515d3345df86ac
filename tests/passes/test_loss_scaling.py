"""Gradients in float16, against the same network in float64."""

from functools import cache

import numpy as np
import pytest

import gradir as gr
from gradir import ops
from gradir.ir import evaluate
from gradir.passes import differentiate

DEPTH, WIDTH = 24, 64


def sigmoid_network(dtype, skips):
    """Gradients shrink fourfold in each layer. A skip brings a large one to join a tiny one."""
    rng = np.random.default_rng(0)
    h = gr.input("x", (32, WIDTH), dtype)
    layers = []
    for index in range(DEPTH):
        w = np.float32(rng.normal(size=(WIDTH, WIDTH)) / np.sqrt(WIDTH))
        with gr.scope(f"layer_{index}"):
            h = ops.sigmoid(h @ gr.parameter(f"w{index}", w, dtype))
            h = h + layers[skips[index]] if index in skips else h
        layers.append(h)
    return gr.Graph({"loss": gr.mean(gr.square(h - gr.input("target", h.shape, dtype)))})


FEEDS = dict(
    zip(["x", "target"], np.random.default_rng(1).normal(size=(2, 32, WIDTH)), strict=True)
)
FEEDS = {name: array.astype(np.float32) for name, array in FEEDS.items()}
SKIPS = {22: 1, 12: 10}


@cache
def exact_gradients(has_skips):
    graph = sigmoid_network("float64", SKIPS if has_skips else {})
    return evaluate(differentiate(graph, "loss", "w*"), FEEDS)


def run(graph, feeds):
    return gr.compile(graph, device="cpu", threads=1).run(feeds)


def errors(found, exact):
    names = [f"w{index}_grad" for index in range(DEPTH)]
    assert all(found[name].dtype == np.float32 for name in names)
    norm = np.linalg.norm
    return np.array([norm(found[name] - exact[name]) / norm(exact[name]) for name in names])


def float16_gradients(loss_scale, has_skips=False):
    graph = sigmoid_network("float32", SKIPS if has_skips else {})
    graph = differentiate(graph, "loss", "w*", precision="float16", loss_scale=loss_scale)
    return run(graph, FEEDS)


@pytest.mark.parametrize("has_skips", [False, True])
def test_adaptive_scaling_gets_every_layer_right(has_skips):
    found = float16_gradients("adaptive", has_skips)
    assert errors(found, exact_gradients(has_skips)).max() < 0.02
