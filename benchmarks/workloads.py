"""The training steps that are timed. Each model is written once, for every framework."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

Value = Any
"""A tensor of the framework at work. Arithmetic, indexing and `.mean()` are its own."""

BATCH_NORM_MOMENTUM, EPSILON, MOMENTUM, WEIGHT_DECAY = 0.9, 1e-5, 0.9, 0.01
LRN_RADIUS, LRN_ALPHA, LRN_BETA = 2, 2e-5, 0.75


class Layers(Protocol):
    """A layer finds its weights by its name. Images are in the framework's own layout."""

    def conv(
        self, name: str, x: Value, width: int, size: int, stride: int = 1, rate: int = 1
    ) -> Value:
        """Without a bias, and padded by half the dilated kernel."""

    def bias(self, name: str, images: Value) -> Value: ...
    def dense(self, name: str, x: Value, width: int, bias: bool = True) -> Value: ...
    def embed(self, name: str, ids: Value, count: int, width: int) -> Value: ...
    def batch_norm(self, name: str, images: Value) -> Value:
        """In training mode: it also updates moving averages."""

    def layer_norm(self, name: str, x: Value) -> Value: ...
    def local_response_norm(self, images: Value) -> Value: ...
    def relu(self, x: Value) -> Value: ...
    def gelu(self, x: Value) -> Value: ...
    def tanh(self, x: Value) -> Value: ...
    def pool(self, images: Value) -> tuple[Value, Value]:
        """A 2x2 max-pool, and what `unpool` needs to put the maxima back."""

    def unpool(self, images: Value, places: Value) -> Value: ...
    def global_mean(self, images: Value) -> Value: ...
    def attend(self, queries: Value, keys: Value, values: Value) -> Value:
        """All of shape (batch, tokens, heads, features)."""

    def cross_entropy(self, logits: Value, labels: Value) -> Value:
        """The mean over all labels."""

    def laplacian(self, function: Callable[[Value], Value], points: Value) -> Value:
        """Of a function that gives one number for each row of `points`."""


@dataclass(frozen=True)
class Data:
    """Standard normal floats, or integers below `classes`. Images are (N, H, W, C)."""

    shape: tuple[int, ...]
    classes: int | None = None

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        if self.classes:
            return rng.integers(self.classes, size=self.shape, dtype=np.int64)
        return rng.standard_normal(self.shape, np.float32)


@dataclass(frozen=True)
class Workload:
    title: str
    loss: Callable[..., Value]
    """Takes the layers, and then the data by name."""
    data: Mapping[str, Data]
    optimizer: str
    """One of "sgd", "momentum", "adam" and "adamw"."""
    learning_rate: float = 1e-3

    def batches(self, count: int = 4) -> list[dict[str, np.ndarray]]:
        rng = np.random.default_rng(0)
        return [{name: data.sample(rng) for name, data in self.data.items()} for _ in range(count)]


def atrous_stack(net: Layers, x: Value, depth: int, width: int, rate: int) -> Value:
    for index in range(depth):
        x = net.relu(net.conv(f"atrous_{index}", x, width, 3, rate=rate))
    return x


def atrous_loss(net: Layers, x: Value, **shape: int) -> Value:
    return ((atrous_stack(net, x, **shape) - 1) ** 2).mean()


def resnet(net: Layers, x: Value, labels: Value, widths: list[int], blocks: int) -> Value:
    def unit(name: str, x: Value, width: int, size: int, stride: int = 1) -> Value:
        return net.batch_norm(f"{name}/norm", net.conv(f"{name}/conv", x, width, size, stride))

    x = net.relu(unit("stem", x, widths[0], 3))
    for stage, width in enumerate(widths):
        for block in range(blocks):
            name, stride = f"stage_{stage}/block_{block}", 2 if stage and not block else 1
            shortcut = x if stride == 1 else unit(f"{name}/shortcut", x, width, 1, stride)
            inner = net.relu(unit(f"{name}/first", x, width, 3, stride))
            x = net.relu(unit(f"{name}/second", inner, width, 3) + shortcut)
    return net.cross_entropy(net.dense("head", net.global_mean(x), 10), labels)


def segnet(net: Layers, x: Value, labels: Value) -> Value:
    def unit(name: str, x: Value) -> Value:
        return net.batch_norm(f"{name}/norm", net.conv(f"{name}/conv", x, 64, 7))

    x, places = net.local_response_norm(x), {}
    for stage in range(4):
        x, places[stage] = net.pool(net.relu(unit(f"encoder_{stage}", x)))
    for stage in (3, 2, 1, 0):
        x = unit(f"decoder_{stage}", net.unpool(x, places[stage]))
    return net.cross_entropy(net.bias("head", net.conv("head", x, 11, 1)), labels)


def transformer(
    net: Layers, tokens: Value, labels: Value, width: int = 256, heads: int = 4
) -> Value:
    x = net.embed("embedding", tokens, 256, width)
    for index in range(4):
        name = f"layer_{index}"
        normal = net.layer_norm(f"{name}/attention_norm", x)
        projected = [
            net.dense(f"{name}/{part}", normal, width).reshape(*x.shape[:2], heads, -1)
            for part in ("queries", "keys", "values")
        ]
        x = x + net.dense(f"{name}/mix", net.attend(*projected).reshape(*x.shape), width)
        hidden = net.dense(f"{name}/widen", net.layer_norm(f"{name}/dense_norm", x), 4 * width)
        x = x + net.dense(f"{name}/narrow", net.gelu(hidden), width)
    return net.cross_entropy(net.dense("head", net.layer_norm("norm", x), 256), labels)


def mlp(net: Layers, x: Value, labels: Value, widths: list[int]) -> Value:
    for index, width in enumerate(widths):
        x = net.relu(net.dense(f"hidden_{index}", x, width))
    return net.cross_entropy(net.dense("head", x, 10), labels)


def poisson(net: Layers, points: Value) -> Value:
    def solution(x: Value) -> Value:
        for index in range(4):
            x = net.tanh(net.dense(f"hidden_{index}", x, 64))
        return net.dense("head", x, 1, bias=False)[:, 0]

    return ((net.laplacian(solution, points) - points[:, 0] * points[:, 1]) ** 2).mean()


def _atrous(shape: tuple[int, ...], depth: int, rate: int) -> Workload:
    title = f"{depth} atrous layers, {'x'.join(map(str, shape))}, rate {rate}"
    loss = partial(atrous_loss, depth=depth, width=shape[-1], rate=rate)
    return Workload(title, loss, {"x": Data(shape)}, "sgd")


def _labelled(*shape: int) -> dict[str, Data]:
    return {"x": Data(shape), "labels": Data(shape[:1], 10)}


WORKLOADS = {
    "atrous-2": _atrous((8, 32, 32, 128), depth=4, rate=2),
    "atrous-4": _atrous((8, 32, 32, 128), depth=4, rate=4),
    "atrous-wide": _atrous((1, 64, 64, 256), depth=6, rate=4),
    "resnet-18": Workload(
        "ResNet-18 on 32x32, batch 32, momentum",
        partial(resnet, widths=[64, 128, 256, 512], blocks=2),
        _labelled(32, 32, 32, 3),
        "momentum",
    ),
    "resnet-20": Workload(
        "ResNet-20, batch 64, momentum",
        partial(resnet, widths=[16, 32, 64], blocks=3),
        _labelled(64, 32, 32, 3),
        "momentum",
    ),
    "segnet": Workload(
        "SegNetBasic on 64x64, batch 8, momentum",
        segnet,
        {"x": Data((8, 64, 64, 3)), "labels": Data((8, 64, 64), 11)},
        "momentum",
    ),
    "transformer": Workload(
        "Transformer encoder, 4 layers, width 256, 16x128 tokens, AdamW",
        transformer,
        {"tokens": Data((16, 128), 256), "labels": Data((16, 128), 256)},
        "adamw",
    ),
    "mlp-small": Workload(
        "MLP 64-64-64-10, batch 32, Adam", partial(mlp, widths=[64, 64]), _labelled(32, 64), "adam"
    ),
    "mlp-large": Workload(
        "MLP 784-512-512-10, batch 128, Adam",
        partial(mlp, widths=[512, 512]),
        _labelled(128, 784),
        "adam",
    ),
    "poisson": Workload(
        "Physics-informed MLP, 4x64, Laplacian on 1,024 points, Adam",
        poisson,
        {"points": Data((1024, 2))},
        "adam",
    ),
}
