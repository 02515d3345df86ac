"""The networks that are timed. Each is written once, over layers that every framework provides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

Value = Any
"""A tensor of the framework at work. Arithmetic, indexing and `.mean()` are its own."""

BATCH_NORM_MOMENTUM, EPSILON = 0.9, 1e-5
LRN_RADIUS, LRN_ALPHA, LRN_BETA = 2, 2e-5, 0.75


class Layers(Protocol):
    """A layer finds its weights by its name. Images are in the framework's own layout."""

    def conv(
        self,
        name: str,
        x: Value,
        width: int,
        size: int,
        stride: int = 1,
        rate: int = 1,
        groups: int = 1,
    ) -> Value:
        """Without a bias, and padded by half the dilated kernel."""

    def bias(self, name: str, images: Value) -> Value: ...
    def dense(self, name: str, x: Value, width: int, bias: bool = True) -> Value: ...
    def table(self, name: str, count: int, width: int, deviation: float = 1) -> Value:
        """A weight with a row for each of `count` ids."""

    def embed(self, ids: Value, table: Value) -> Value: ...
    def batch_norm(self, name: str, images: Value) -> Value:
        """In training mode: it also updates moving averages."""

    def layer_norm(self, name: str, x: Value) -> Value: ...
    def local_response_norm(self, images: Value) -> Value: ...
    def relu(self, x: Value) -> Value: ...
    def relu6(self, x: Value) -> Value: ...
    def gelu(self, x: Value, approximate: bool = False) -> Value: ...
    def tanh(self, x: Value) -> Value: ...
    def pool(self, images: Value) -> tuple[Value, Value]:
        """A 2x2 max-pool, and what `unpool` needs to put the maxima back."""

    def unpool(self, images: Value, places: Value) -> Value: ...
    def overlapping_pool(self, images: Value) -> Value:
        """A 3x3 max-pool with a stride of 2, padded by 1."""

    def global_mean(self, images: Value, keepdims: bool = False) -> Value: ...
    def broadcast(self, pixels: Value, like: Value) -> Value:
        """Images of one pixel, repeated to the shape of `like`."""

    def resize(self, images: Value, size: Sequence[int]) -> Value:
        """Bilinear, with half-pixel centres."""

    def concatenate(self, images: Sequence[Value]) -> Value:
        """Along the channels."""

    def split(self, x: Value, count: int) -> Sequence[Value]:
        """Into equal parts along the last axis."""

    def attend(self, queries: Value, keys: Value, values: Value, causal: bool = False) -> Value:
        """All of shape (batch, tokens, heads, features)."""

    def cross_entropy(self, logits: Value, labels: Value) -> Value:
        """The mean over all labels."""

    def laplacian(self, function: Callable[[Value], Value], points: Value) -> Value:
        """Of a function that gives one number for each row of `points`."""


def atrous_stack(net: Layers, x: Value, depth: int, width: int, rate: int) -> Value:
    for index in range(depth):
        x = net.relu(net.conv(f"atrous_{index}", x, width, 3, rate=rate))
    return x


def atrous_loss(net: Layers, x: Value, **shape: int) -> Value:
    return ((atrous_stack(net, x, **shape) - 1) ** 2).mean()


def conv_norm(net: Layers, name: str, x: Value, *shape: int, **options: int) -> Value:
    return net.batch_norm(f"{name}/norm", net.conv(f"{name}/conv", x, *shape, **options))


def resnet(net: Layers, x: Value, labels: Value, widths: list[int], blocks: int) -> Value:
    unit = partial(conv_norm, net)
    x = net.relu(unit("stem", x, widths[0], 3))
    for stage, width in enumerate(widths):
        for block in range(blocks):
            name, stride = f"stage_{stage}/block_{block}", 2 if stage and not block else 1
            shortcut = x if stride == 1 else unit(f"{name}/shortcut", x, width, 1, stride)
            inner = net.relu(unit(f"{name}/first", x, width, 3, stride))
            x = net.relu(unit(f"{name}/second", inner, width, 3) + shortcut)
    return net.cross_entropy(net.dense("head", net.global_mean(x), 10), labels)


def resnet50_features(net: Layers, x: Value, strides: Sequence[int], rates: Sequence[int]) -> Value:
    """As in torchvision, the first block of a stage still has the rate of the stage before."""
    unit = partial(conv_norm, net)
    x, rate = net.overlapping_pool(net.relu(unit("stem", x, 64, 7, 2))), 1
    for stage, blocks in enumerate([3, 4, 6, 3]):
        for block in range(blocks):
            name, width = f"stage_{stage}/block_{block}", 64 << stage
            stride = 1 if block else strides[stage]
            shortcut = x if block else unit(f"{name}/shortcut", x, 4 * width, 1, stride)
            x = net.relu(unit(f"{name}/first", x, width, 1))
            x = net.relu(unit(f"{name}/second", x, width, 3, stride, rate))
            x, rate = net.relu(unit(f"{name}/third", x, 4 * width, 1) + shortcut), rates[stage]
    return x


def resnet50(net: Layers, x: Value, labels: Value) -> Value:
    x = resnet50_features(net, x, strides=[1, 2, 2, 2], rates=[1, 1, 1, 1])
    return net.cross_entropy(net.dense("head", net.global_mean(x), 1000), labels)


def deeplab(net: Layers, x: Value, labels: Value) -> Value:
    def unit(name: str, x: Value, size: int, rate: int = 1) -> Value:
        return net.relu(conv_norm(net, name, x, 256, size, rate=rate))

    x = resnet50_features(net, x, strides=[1, 2, 1, 1], rates=[1, 1, 2, 4])
    branches = [unit("aspp/point", x, 1)]
    branches += [unit(f"aspp/rate_{rate}", x, 3, rate) for rate in (12, 24, 36)]
    pooled = unit("aspp/image", net.global_mean(x, keepdims=True), 1)
    x = unit("aspp/project", net.concatenate([*branches, net.broadcast(pooled, branches[0])]), 1)
    logits = net.bias("head", net.conv("head", unit("refine", x, 3), 21, 1))
    return net.cross_entropy(net.resize(logits, labels.shape[1:]), labels)


def mobilenet(net: Layers, x: Value, labels: Value) -> Value:
    unit = partial(conv_norm, net)
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    x, channels = net.relu6(unit("stem", x, 32, 3, 2)), 32
    for stage, (width, blocks, stride) in enumerate(stages):
        for block in range(blocks):
            name, hidden = f"stage_{stage}/block_{block}", 6 * channels if stage else channels
            y = net.relu6(unit(f"{name}/expand", x, hidden, 1)) if stage else x
            y = unit(f"{name}/depthwise", y, hidden, 3, 1 if block else stride, groups=hidden)
            y = unit(f"{name}/project", net.relu6(y), width, 1)
            x, channels = x + y if block else y, width
    x = net.relu6(unit("last", x, 1280, 1))
    return net.cross_entropy(net.dense("head", net.global_mean(x), 1000), labels)


def segnet(net: Layers, x: Value, labels: Value) -> Value:
    x, places = net.local_response_norm(x), {}
    for stage in range(4):
        x, places[stage] = net.pool(net.relu(conv_norm(net, f"encoder_{stage}", x, 64, 7)))
    for stage in (3, 2, 1, 0):
        x = conv_norm(net, f"decoder_{stage}", net.unpool(x, places[stage]), 64, 7)
    return net.cross_entropy(net.bias("head", net.conv("head", x, 11, 1)), labels)


def transformer(
    net: Layers, tokens: Value, labels: Value, width: int = 256, heads: int = 4
) -> Value:
    x = net.embed(tokens, net.table("embedding", 256, width))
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


def gpt2(net: Layers, tokens: Value, labels: Value, depth: int = 12) -> Value:
    width, heads = 768, 12
    words = net.table("words", 50257, width, deviation=0.02)
    positions = net.table("positions", 1024, width, deviation=0.01)
    x = net.embed(tokens, words) + positions[: tokens.shape[1]]
    for index in range(depth):
        name = f"layer_{index}"
        joint = net.dense(f"{name}/qkv", net.layer_norm(f"{name}/attention_norm", x), 3 * width)
        projected = [part.reshape(*x.shape[:2], heads, -1) for part in net.split(joint, 3)]
        attended = net.attend(*projected, causal=True).reshape(*x.shape)
        x = x + net.dense(f"{name}/mix", attended, width)
        hidden = net.dense(f"{name}/widen", net.layer_norm(f"{name}/dense_norm", x), 4 * width)
        x = x + net.dense(f"{name}/narrow", net.gelu(hidden, approximate=True), width)
    return net.cross_entropy(net.layer_norm("norm", x) @ words.T, labels)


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
