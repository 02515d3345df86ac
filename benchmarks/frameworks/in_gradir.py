"""The workloads in gradir. The peers start from the weights that are made here."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnxruntime as ort

import gradir as gr
from benchmarks import networks, workloads
from benchmarks.contenders import Job, Step
from benchmarks.networks import EPSILON
from benchmarks.workloads import Workload
from gradir import Tensor, nn, optim
from gradir.ir import Target

OPTIMIZERS = {
    "sgd": optim.SGD,
    "momentum": partial(optim.SGD, momentum=workloads.MOMENTUM),
    "adam": optim.Adam,
    "adamw": partial(optim.AdamW, weight_decay=workloads.WEIGHT_DECAY),
}


class Layers:
    relu, relu6, gelu, tanh = map(staticmethod, [nn.relu, nn.relu6, nn.gelu, gr.tanh])
    resize = staticmethod(nn.resize)

    def conv(
        self,
        name: str,
        x: Tensor,
        width: int,
        size: int,
        stride: int = 1,
        rate: int = 1,
        groups: int = 1,
    ) -> Tensor:
        pad = [size // 2 * rate] * 2
        with gr.scope(name):
            kernel = _normal(f"{name}/kernel", (size, size, x.shape[-1] // groups, width), gain=2)
            return nn.conv2d(x, kernel, stride, [[0, 0], pad, pad, [0, 0]], dilations=rate)

    def bias(self, name: str, x: Tensor) -> Tensor:
        with gr.scope(name):
            return x + gr.parameter(f"{name}/bias", np.zeros(x.shape[-1]))

    def dense(self, name: str, x: Tensor, width: int, bias: bool = True) -> Tensor:
        with gr.scope(name):
            y = x @ _normal(f"{name}/kernel", (x.shape[-1], width), gain=1)
        return self.bias(name, y) if bias else y

    def table(self, name: str, count: int, width: int, deviation: float = 1) -> Tensor:
        return _normal(f"{name}/table", (count, width), gain=count * deviation**2)

    def embed(self, ids: Tensor, table: Tensor) -> Tensor:
        return table[ids]

    def batch_norm(self, name: str, images: Tensor) -> Tensor:
        momentum = networks.BATCH_NORM_MOMENTUM
        layer = nn.BatchNorm(name, images.shape[-1], momentum=momentum, epsilon=EPSILON)
        return layer(images, training=True)

    def layer_norm(self, name: str, x: Tensor) -> Tensor:
        return nn.LayerNorm(name, x.shape[-1], epsilon=EPSILON)(x)

    def local_response_norm(self, images: Tensor) -> Tensor:
        shape = networks.LRN_RADIUS, 1, networks.LRN_ALPHA, networks.LRN_BETA
        return nn.local_response_normalization(images, *shape)

    def pool(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return nn.max_pool_with_argmax(images, 2, 2, "VALID")

    def unpool(self, images: Tensor, places: Tensor) -> Tensor:
        count, height, width, channels = images.shape
        return nn.max_unpool(images, places, (count, 2 * height, 2 * width, channels))

    def overlapping_pool(self, images: Tensor) -> Tensor:
        return nn.max_pool(images, 3, 2, [[0, 0], [1, 1], [1, 1], [0, 0]])

    def global_mean(self, images: Tensor, keepdims: bool = False) -> Tensor:
        return images.mean((1, 2), keepdims=keepdims)

    def broadcast(self, pixels: Tensor, like: Tensor) -> Tensor:
        return gr.broadcast_to(pixels, like.shape)

    def concatenate(self, images: Sequence[Tensor]) -> Tensor:
        return gr.concatenate(images, -1)

    def split(self, x: Tensor, count: int) -> Sequence[Tensor]:
        return gr.split(x, count, -1)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, causal: bool = False) -> Tensor:
        by_head = (gr.swapaxes(x, 1, 2) for x in (queries, keys, values))
        return gr.swapaxes(nn.attention(*by_head, causal=causal), 1, 2)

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


def training_step(workload: Workload, precision: str = "float32") -> gr.Graph:
    optimizer = OPTIMIZERS[workload.optimizer](workload.learning_rate)
    scaling = {"loss_scale": "dynamic"} if precision == "float16" else {}  # as PyTorch's GradScaler
    return gr.training_step(loss_graph(workload), optimizer, precision=precision, **scaling)


def prepare(job: Job) -> Step:
    step = training_step(job.workload, job.precision)
    session = gr.compile(step, device=job.device, threads=job.threads, **job.options)
    batches, target = job.batches, Target.parse(job.device)
    if target.kind == "cuda" and job.feeds == "device":
        upload = partial(
            ort.OrtValue.ortvalue_from_numpy, device_type="cuda", device_id=target.index
        )
        batches = [{name: upload(x) for name, x in batch.items()} for batch in batches]
    return lambda index: float(session.run(batches[index])["loss"])


def _normal(name: str, shape: tuple[int, ...], gain: float) -> Tensor:
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    return gr.parameter(name, rng.normal(0, np.sqrt(gain / np.prod(shape[:-1])), shape))
