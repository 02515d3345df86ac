"""The workloads in gradir. The peers start from the weights that are made here."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from functools import partial

import numpy as np

import gradir as gr
from benchmarks import workloads
from benchmarks.contenders import Job, Step
from benchmarks.workloads import EPSILON, Workload
from gradir import Tensor, nn, optim

OPTIMIZERS = {
    "sgd": optim.SGD,
    "momentum": partial(optim.SGD, momentum=workloads.MOMENTUM),
    "adam": optim.Adam,
    "adamw": partial(optim.AdamW, weight_decay=workloads.WEIGHT_DECAY),
}


class Layers:
    relu, tanh = staticmethod(nn.relu), staticmethod(gr.tanh)

    def conv(
        self, name: str, x: Tensor, width: int, size: int, stride: int = 1, rate: int = 1
    ) -> Tensor:
        pad = [size // 2 * rate] * 2
        with gr.scope(name):
            kernel = _normal(f"{name}/kernel", (size, size, x.shape[-1], width), gain=2)
            return nn.conv2d(x, kernel, stride, [[0, 0], pad, pad, [0, 0]], dilations=rate)

    def bias(self, name: str, x: Tensor) -> Tensor:
        with gr.scope(name):
            return x + gr.parameter(f"{name}/bias", np.zeros(x.shape[-1]))

    def dense(self, name: str, x: Tensor, width: int, bias: bool = True) -> Tensor:
        with gr.scope(name):
            y = x @ _normal(f"{name}/kernel", (x.shape[-1], width), gain=1)
        return self.bias(name, y) if bias else y

    def embed(self, name: str, ids: Tensor, count: int, width: int) -> Tensor:
        with gr.scope(name):
            return _normal(f"{name}/table", (count, width), gain=count)[ids]

    def batch_norm(self, name: str, images: Tensor) -> Tensor:
        momentum = workloads.BATCH_NORM_MOMENTUM
        layer = nn.BatchNorm(name, images.shape[-1], momentum=momentum, epsilon=EPSILON)
        return layer(images, training=True)

    def layer_norm(self, name: str, x: Tensor) -> Tensor:
        return nn.LayerNorm(name, x.shape[-1], epsilon=EPSILON)(x)

    def local_response_norm(self, images: Tensor) -> Tensor:
        shape = workloads.LRN_RADIUS, 1, workloads.LRN_ALPHA, workloads.LRN_BETA
        return nn.local_response_normalization(images, *shape)

    def gelu(self, x: Tensor) -> Tensor:
        return nn.gelu(x)

    def pool(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return nn.max_pool_with_argmax(images, 2, 2, "VALID")

    def unpool(self, images: Tensor, places: Tensor) -> Tensor:
        count, height, width, channels = images.shape
        return nn.max_unpool(images, places, (count, 2 * height, 2 * width, channels))

    def global_mean(self, images: Tensor) -> Tensor:
        return images.mean((1, 2))

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        by_head = (gr.swapaxes(x, 1, 2) for x in (queries, keys, values))
        return gr.swapaxes(nn.attention(*by_head), 1, 2)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        return nn.sparse_softmax_cross_entropy_with_logits(labels, logits).mean()

    def laplacian(self, function: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
        u = function(points)
        return sum(gr.jvp(gr.jvp(u, points, e), points, e) for e in np.eye(points.shape[1]))


def loss_graph(workload: Workload) -> gr.Graph:
    inputs = {
        name: gr.input(name, data.shape, "int64" if data.classes else "float32")
        for name, data in workload.data.items()
    }
    return gr.Graph({"loss": workload.loss(Layers(), **inputs)})


def training_step(workload: Workload) -> gr.Graph:
    optimizer = OPTIMIZERS[workload.optimizer](workload.learning_rate)
    return gr.training_step(loss_graph(workload), optimizer)


def prepare(job: Job) -> Step:
    step = training_step(job.workload)
    session = gr.compile(step, device=job.device, threads=job.threads, **job.options)
    return lambda index: float(session.run(job.batches[index])["loss"])


def _normal(name: str, shape: tuple[int, ...], gain: float) -> Tensor:
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    return gr.parameter(name, rng.normal(0, np.sqrt(gain / np.prod(shape[:-1])), shape))
