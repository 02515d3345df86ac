"""A small training step with a bit of everything: dilation, moving averages and a label check."""

import numpy as np

import gradir as gr
from gradir import nn, optim


def image_step(**options):
    images, labels = gr.input("images", ("batch", 5, 6, 2)), gr.input("labels", ("batch",), "int64")
    with gr.scope("features"):
        x = nn.Conv2d("conv", 2, 4, 3, rate=2, use_bias=False)(images)
        x = nn.relu(nn.BatchNorm("norm", 4)(x, training=True))
    logits = nn.Dense("head", 4, 3)(x.mean((1, 2)))
    loss = gr.mean(nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
    return gr.training_step(gr.Graph({"loss": loss}), optim.Adam(0.01), **options)


def image_batch(size, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "images": rng.normal(size=(size, 5, 6, 2)).astype("f"),
        "labels": rng.integers(3, size=size),
    }
