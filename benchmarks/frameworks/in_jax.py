"""The workloads in JAX: one jitted step that donates its state, in float32."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks import networks, workloads
from benchmarks.contenders import Job, Step
from benchmarks.networks import EPSILON
from benchmarks.workloads import Workload

_SLOTS = {"sgd": 0, "momentum": 1, "adam": 2, "adamw": 2}


class Layers:
    relu, relu6, tanh = map(staticmethod, [jax.nn.relu, jax.nn.relu6, jnp.tanh])
    gelu = staticmethod(partial(jax.nn.gelu, approximate=False))

    def __init__(self, weights: Mapping[str, Array], averages: Mapping[str, Array]) -> None:
        self.weights, self.averages = weights, dict(averages)

    def conv(
        self,
        name: str,
        x: Array,
        width: int,
        size: int,
        stride: int = 1,
        rate: int = 1,
        groups: int = 1,
    ) -> Array:
        return lax.conv_general_dilated(
            x,
            self.weights[f"{name}/kernel"],
            (stride, stride),
            [(size // 2 * rate,) * 2] * 2,
            rhs_dilation=(rate, rate),
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=groups,
        )

    def bias(self, name: str, x: Array) -> Array:
        return x + self.weights[f"{name}/bias"]

    def dense(self, name: str, x: Array, width: int, bias: bool = True) -> Array:
        y = x @ self.weights[f"{name}/kernel"]
        return self.bias(name, y) if bias else y

    def table(self, name: str, count: int, width: int, deviation: float = 1) -> Array:
        return self.weights[f"{name}/table"]

    def embed(self, ids: Array, table: Array) -> Array:
        return table[ids]

    def batch_norm(self, name: str, images: Array) -> Array:
        mean, variance = images.mean((0, 1, 2)), images.var((0, 1, 2))
        for key, value in {
            f"{name}/moving_mean": mean,
            f"{name}/moving_variance": variance,
        }.items():
            self.averages[key] += (value - self.averages[key]) * (1 - networks.BATCH_NORM_MOMENTUM)
        return self._normalize(name, images, mean, variance)

    def layer_norm(self, name: str, x: Array) -> Array:
        return self._normalize(name, x, x.mean(-1, keepdims=True), x.var(-1, keepdims=True))

    def local_response_norm(self, images: Array) -> Array:
        window = (1, 1, 1, 2 * networks.LRN_RADIUS + 1)
        sums = lax.reduce_window(images**2, 0.0, lax.add, window, (1, 1, 1, 1), "SAME")
        return images * (1 + networks.LRN_ALPHA * sums) ** -networks.LRN_BETA

    def pool(self, images: Array) -> tuple[Array, Array]:
        count, height, width, channels = images.shape
        windows = images.reshape(count, height // 2, 2, width // 2, 2, channels).swapaxes(2, 3)
        cells = windows.reshape(count, height // 2, width // 2, 4, channels)
        places = jax.nn.one_hot(cells.argmax(3), 4, axis=3)
        return (cells * places).sum(3), places

    def unpool(self, images: Array, places: Array) -> Array:
        count, height, width, channels = images.shape
        windows = (images[:, :, :, None] * places).reshape(count, height, width, 2, 2, channels)
        return windows.swapaxes(2, 3).reshape(count, 2 * height, 2 * width, channels)

    def overlapping_pool(self, images: Array) -> Array:
        padding = [(0, 0), (1, 1), (1, 1), (0, 0)]
        return lax.reduce_window(images, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)

    def global_mean(self, images: Array, keepdims: bool = False) -> Array:
        return images.mean((1, 2), keepdims=keepdims)

    def broadcast(self, pixels: Array, like: Array) -> Array:
        return jnp.broadcast_to(pixels, like.shape)

    def resize(self, images: Array, size: Sequence[int]) -> Array:
        return jax.image.resize(images, (len(images), *size, images.shape[-1]), "bilinear")

    def concatenate(self, images: Sequence[Array]) -> Array:
        return jnp.concatenate(images, -1)

    def split(self, x: Array, count: int) -> Sequence[Array]:
        return jnp.split(x, count, -1)

    def attend(self, queries: Array, keys: Array, values: Array, causal: bool = False) -> Array:
        return jax.nn.dot_product_attention(queries, keys, values, is_causal=causal)

    def cross_entropy(self, logits: Array, labels: Array) -> Array:
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()

    def laplacian(self, function: Callable[[Array], Array], points: Array) -> Array:
        def slope(f: Callable[[Array], Array], axis: int) -> Callable[[Array], Array]:
            return lambda x: jax.jvp(f, [x], [jnp.zeros_like(x).at[:, axis].set(1)])[1]

        return sum(slope(slope(function, i), i)(points) for i in range(points.shape[1]))

    def _normalize(self, name: str, x: Array, mean: Array, variance: Array) -> Array:
        scale = self.weights[f"{name}/gamma"] * lax.rsqrt(variance + EPSILON)
        return (x - mean) * scale + self.weights[f"{name}/beta"]


def prepare(job: Job) -> Step:
    kind, _, number = job.device.partition(":")
    device, workload = jax.devices(kind)[int(number or 0)], job.workload
    slots = {k: [w * 0] * _SLOTS[workload.optimizer] for k, w in job.parameters.items()}
    initial = (dict(job.parameters), dict(job.averages), slots, jnp.zeros(()))
    state = jax.device_put(initial, device, may_alias=False)
    batches = jax.device_put(job.batches, device) if job.feeds == "device" else job.batches

    def forward(weights: Any, averages: Any, batch: Any) -> tuple[Array, Any]:
        layers = Layers(weights, averages)
        return workload.loss(layers, **batch), layers.averages

    @partial(jax.jit, donate_argnums=0)
    def advance(state: Any, batch: Any) -> tuple[Any, Array]:
        weights, averages, slots, count = state
        (loss, averages), found = jax.value_and_grad(forward, has_aux=True)(
            weights, averages, batch
        )
        for name, g in found.items():
            weights[name], slots[name] = _update(workload, weights[name], g, slots[name], count + 1)
        return (weights, averages, slots, count + 1), loss

    def step(index: int) -> float:
        nonlocal state
        state, loss = advance(state, batches[index])
        return float(loss)

    return step


def _update(
    workload: Workload, w: Array, g: Array, slots: list[Array], count: Array
) -> tuple[Array, list[Array]]:
    if workload.optimizer == "momentum":
        g = workloads.MOMENTUM * slots[0] + g
        slots = [g]
    elif slots:
        slots = [0.9 * slots[0] + 0.1 * g, 0.999 * slots[1] + 0.001 * g * g]
        g = slots[0] / (1 - 0.9**count) / (jnp.sqrt(slots[1] / (1 - 0.999**count)) + 1e-8)
    if workload.optimizer == "adamw":
        g = g + workloads.WEIGHT_DECAY * w
    return w - workload.learning_rate * g, slots
