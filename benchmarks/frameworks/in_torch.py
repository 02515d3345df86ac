"""The workloads in PyTorch, with its fused optimizers, and autocast for the half types."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.types import Device

from benchmarks import networks, workloads
from benchmarks.contenders import Job, Step
from benchmarks.networks import EPSILON
from benchmarks.workloads import Workload
from gradir.passes import DynamicScale

OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "momentum": partial(torch.optim.SGD, momentum=workloads.MOMENTUM),
    "adam": torch.optim.Adam,
    "adamw": partial(torch.optim.AdamW, weight_decay=workloads.WEIGHT_DECAY),
}


class Layers:
    relu, relu6, tanh = map(staticmethod, [functional.relu, functional.relu6, torch.tanh])
    embed = staticmethod(functional.embedding)

    def __init__(self, weights: Mapping[str, Tensor], layout: torch.memory_format) -> None:
        self.weights, self.layout = weights, layout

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
        kernel = self.weights[f"{name}/kernel"]
        return functional.conv2d(x, kernel, None, stride, size // 2 * rate, rate, groups)

    def bias(self, name: str, images: Tensor) -> Tensor:
        return images + self.weights[f"{name}/bias"][:, None, None]

    def dense(self, name: str, x: Tensor, width: int, bias: bool = True) -> Tensor:
        return functional.linear(
            x, self.weights[f"{name}/kernel"], self.weights.get(f"{name}/bias")
        )

    def table(self, name: str, count: int, width: int, deviation: float = 1) -> Tensor:
        return self.weights[f"{name}/table"]

    def batch_norm(self, name: str, images: Tensor) -> Tensor:
        tensors = self._of(name, "moving_mean", "moving_variance", "gamma", "beta")
        rate = 1 - networks.BATCH_NORM_MOMENTUM
        return functional.batch_norm(images, *tensors, training=True, momentum=rate, eps=EPSILON)

    def layer_norm(self, name: str, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], *self._of(name, "gamma", "beta"), EPSILON)

    def local_response_norm(self, images: Tensor) -> Tensor:
        size = 2 * networks.LRN_RADIUS + 1
        alpha = networks.LRN_ALPHA * size
        return functional.local_response_norm(images, size, alpha, networks.LRN_BETA)

    def gelu(self, x: Tensor, approximate: bool = False) -> Tensor:
        return functional.gelu(x, approximate="tanh" if approximate else "none")

    def pool(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return functional.max_pool2d(images, 2, return_indices=True)

    def unpool(self, images: Tensor, places: Tensor) -> Tensor:
        return functional.max_unpool2d(images, places, 2)

    def overlapping_pool(self, images: Tensor) -> Tensor:
        return functional.max_pool2d(images, 3, 2, 1)

    def global_mean(self, images: Tensor, keepdims: bool = False) -> Tensor:
        pixels = functional.adaptive_avg_pool2d(images, 1)
        return pixels if keepdims else pixels.flatten(1)

    def broadcast(self, pixels: Tensor, like: Tensor) -> Tensor:
        # One operand in another layout would take a whole concatenation out of channels-last.
        return pixels.expand_as(like).contiguous(memory_format=self.layout)

    def resize(self, images: Tensor, size: Sequence[int]) -> Tensor:
        return functional.interpolate(images, size, mode="bilinear")

    def concatenate(self, images: Sequence[Tensor]) -> Tensor:
        return torch.cat(images, 1)

    def split(self, x: Tensor, count: int) -> Sequence[Tensor]:
        return x.chunk(count, -1)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, causal: bool = False) -> Tensor:
        by_head = (x.transpose(1, 2) for x in (queries, keys, values))
        return functional.scaled_dot_product_attention(*by_head, is_causal=causal).transpose(1, 2)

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
    device, workload = torch.device(job.device), job.workload
    torch.set_num_threads(job.threads)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        torch.set_float32_matmul_precision("high")  # TF32, as gradir and JAX use by default
        torch.backends.cudnn.benchmark = True
    layout = torch.channels_last if job.options.get("channels_last") else torch.contiguous_format
    weights = _weights(job, layout)
    place = device if job.feeds == "device" else "cpu"
    batches = [
        {name: _load(x, place, (0, 3, 1, 2), layout) for name, x in batch.items()}
        for batch in job.batches
    ]
    optimizer = _optimizer(workload, [weights[name] for name in job.parameters])
    scaler = torch.amp.GradScaler(
        device.type, DynamicScale.scale, enabled=job.precision == "float16"
    )
    half = None if job.precision == "float32" else getattr(torch, job.precision)
    autocast = partial(torch.autocast, device.type, half) if half else nullcontext
    forward = partial(workload.loss, Layers(weights, layout))
    graphs = device.type == "cuda" and job.options.get("compile")
    if graphs:
        for weight in weights.values():  # or each step would copy them into the CUDA graph
            torch._dynamo.mark_static_address(weight)
    if job.options.get("compile"):
        forward = torch.compile(forward, mode="reduce-overhead" if graphs else None)

    def step(index: int) -> float:
        if graphs:
            torch.compiler.cudagraph_mark_step_begin()
        optimizer.zero_grad()
        with autocast():
            loss = forward(**{name: x.to(device) for name, x in batches[index].items()})
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return step


def _weights(job: Job, layout: torch.memory_format) -> dict[str, Tensor]:
    weights = {}
    for name, array in {**job.parameters, **job.averages}.items():
        is_dense = array.ndim == 2 and name.endswith("kernel")
        weight = _load(array.T.copy() if is_dense else array, job.device, (3, 2, 0, 1), layout)
        weights[name] = torch.nn.Parameter(weight) if name in job.parameters else weight
    return weights


def _load(
    array: np.ndarray, device: Device, order: tuple[int, ...], layout: torch.memory_format
) -> Tensor:
    """A copy on `device`. If it has four axes, they are put in `order` and `layout`."""
    tensor = torch.tensor(array, device=device)
    return tensor.permute(order).clone(memory_format=layout) if array.ndim == 4 else tensor


def _optimizer(workload: Workload, parameters: list[Tensor]) -> torch.optim.Optimizer:
    optimizer = OPTIMIZERS[workload.optimizer](parameters, workload.learning_rate, fused=True)
    if workload.optimizer == "momentum":  # a skipped first step would leave these uninitialised
        for parameter in parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer
