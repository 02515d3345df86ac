"""The workloads in PyTorch, with its fused optimizers and the data already on the device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks import workloads
from benchmarks.contenders import Job, Step
from benchmarks.workloads import EPSILON

OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "momentum": partial(torch.optim.SGD, momentum=workloads.MOMENTUM),
    "adam": torch.optim.Adam,
    "adamw": partial(torch.optim.AdamW, weight_decay=workloads.WEIGHT_DECAY),
}


class Layers:
    relu, gelu, tanh = map(staticmethod, [functional.relu, functional.gelu, torch.tanh])

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.weights = weights

    def conv(
        self, name: str, x: Tensor, width: int, size: int, stride: int = 1, rate: int = 1
    ) -> Tensor:
        kernel = self.weights[f"{name}/kernel"]
        return functional.conv2d(x, kernel, None, stride, size // 2 * rate, rate)

    def bias(self, name: str, images: Tensor) -> Tensor:
        return images + self.weights[f"{name}/bias"][:, None, None]

    def dense(self, name: str, x: Tensor, width: int, bias: bool = True) -> Tensor:
        return functional.linear(
            x, self.weights[f"{name}/kernel"], self.weights.get(f"{name}/bias")
        )

    def embed(self, name: str, ids: Tensor, count: int, width: int) -> Tensor:
        return functional.embedding(ids, self.weights[f"{name}/table"])

    def batch_norm(self, name: str, images: Tensor) -> Tensor:
        tensors = self._of(name, "moving_mean", "moving_variance", "gamma", "beta")
        rate = 1 - workloads.BATCH_NORM_MOMENTUM
        return functional.batch_norm(images, *tensors, training=True, momentum=rate, eps=EPSILON)

    def layer_norm(self, name: str, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], *self._of(name, "gamma", "beta"), EPSILON)

    def local_response_norm(self, images: Tensor) -> Tensor:
        size = 2 * workloads.LRN_RADIUS + 1
        alpha = workloads.LRN_ALPHA * size
        return functional.local_response_norm(images, size, alpha, workloads.LRN_BETA)

    def pool(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return functional.max_pool2d(images, 2, return_indices=True)

    def unpool(self, images: Tensor, places: Tensor) -> Tensor:
        return functional.max_unpool2d(images, places, 2)

    def global_mean(self, images: Tensor) -> Tensor:
        return images.mean((2, 3))

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        by_head = (x.transpose(1, 2) for x in (queries, keys, values))
        return functional.scaled_dot_product_attention(*by_head).transpose(1, 2)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        if logits.ndim == 3:
            logits, labels = logits.flatten(0, 1), labels.flatten()
        return functional.cross_entropy(logits, labels)

    def laplacian(self, function: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
        axes = range(points.shape[1])
        if torch.compiler.is_compiling():  # which cannot differentiate autograd.grad again
            _, pull = torch.func.vjp(torch.func.grad(lambda x: function(x).sum()), points)
            units = torch.eye(len(axes), device=points.device)
            return sum(pull(units[i].expand_as(points))[0][:, i] for i in axes)
        points = points.detach().requires_grad_()
        by_points = partial(torch.autograd.grad, inputs=points, create_graph=True)
        (slopes,) = by_points(function(points).sum())
        return sum(by_points(slopes[:, i].sum())[0][:, i] for i in axes)

    def _of(self, layer: str, *roles: str) -> list[Tensor]:
        return [self.weights[f"{layer}/{role}"] for role in roles]


def prepare(job: Job) -> Step:
    torch.set_num_threads(job.threads)
    if job.device != "cpu":  # as gradir and JAX do by default
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.benchmark = True
    layout = torch.channels_last if job.options.get("channels_last") else torch.contiguous_format

    def load(array: np.ndarray, order: tuple[int, ...]) -> Tensor:
        tensor = torch.tensor(array, device=job.device)
        if array.ndim == 4:
            return tensor.permute(order).clone(memory_format=layout)
        return tensor

    weights = {
        name: load(w.T.copy() if w.ndim == 2 and name.endswith("kernel") else w, (3, 2, 0, 1))
        for name, w in {**job.parameters, **job.averages}.items()
    }
    batches = [{k: load(x, (0, 3, 1, 2)) for k, x in batch.items()} for batch in job.batches]
    parameters = [weights[name].requires_grad_() for name in job.parameters]
    workload, layers = job.workload, Layers(weights)
    optimizer = OPTIMIZERS[workload.optimizer](parameters, workload.learning_rate, fused=True)

    def forward(batch: Mapping[str, Tensor]) -> Tensor:
        return workload.loss(layers, **batch)

    compiled = torch.compile(forward) if job.options.get("compile") else forward

    def step(index: int) -> float:
        optimizer.zero_grad()
        loss = compiled(batches[index])
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
