"""The training steps that are timed: a network, the shapes of its data, and an optimizer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks import networks

MOMENTUM, WEIGHT_DECAY = 0.9, 0.01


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
    loss: Callable[..., networks.Value]
    """Takes the layers, and then the data by name."""
    data: Mapping[str, Data]
    optimizer: str
    """One of "sgd", "momentum", "adam" and "adamw"."""
    learning_rate: float = 1e-3
    gpu_gib: float = 1
    """An estimate of the GPU memory that one process needs for the step in float32."""

    def batches(self, count: int = 4) -> list[dict[str, np.ndarray]]:
        rng = np.random.default_rng(0)
        return [{name: data.sample(rng) for name, data in self.data.items()} for _ in range(count)]


def _atrous(shape: tuple[int, ...], depth: int, rate: int, gpu_gib: float = 1) -> Workload:
    title = f"{depth} atrous layers, {'x'.join(map(str, shape))}, rate {rate}"
    loss = partial(networks.atrous_loss, depth=depth, width=shape[-1], rate=rate)
    return Workload(title, loss, {"x": Data(shape)}, "sgd", gpu_gib=gpu_gib)


def _deeplab(batch: int, size: int, gpu_gib: float = 1) -> Workload:
    title = f"DeepLabV3 on ResNet-50, {batch}x{size}x{size}, output stride 8, momentum"
    data = {"x": Data((batch, size, size, 3)), "labels": Data((batch, size, size), 21)}
    # At a higher rate, rounding alone moves the third loss by more than the benchmark allows.
    return Workload(title, networks.deeplab, data, "momentum", 1e-4, gpu_gib)


def _mobilenet(batch: int, size: int, gpu_gib: float = 1) -> Workload:
    title = f"MobileNetV2, {batch}x{size}x{size}, momentum"
    data = _labelled(batch, size, size, 3, classes=1000)
    return Workload(title, networks.mobilenet, data, "momentum", gpu_gib=gpu_gib)


def _labelled(*shape: int, classes: int = 10) -> dict[str, Data]:
    return {"x": Data(shape), "labels": Data(shape[:1], classes)}


CPU_WORKLOADS = {
    "atrous-2": _atrous((8, 32, 32, 128), depth=4, rate=2),
    "atrous-4": _atrous((8, 32, 32, 128), depth=4, rate=4),
    "atrous-wide": _atrous((1, 64, 64, 256), depth=6, rate=4),
    "resnet-18": Workload(
        "ResNet-18 on 32x32, batch 32, momentum",
        partial(networks.resnet, widths=[64, 128, 256, 512], blocks=2),
        _labelled(32, 32, 32, 3),
        "momentum",
    ),
    "resnet-20": Workload(
        "ResNet-20, batch 64, momentum",
        partial(networks.resnet, widths=[16, 32, 64], blocks=3),
        _labelled(64, 32, 32, 3),
        "momentum",
    ),
    "segnet": Workload(
        "SegNetBasic on 64x64, batch 8, momentum",
        networks.segnet,
        {"x": Data((8, 64, 64, 3)), "labels": Data((8, 64, 64), 11)},
        "momentum",
    ),
    "deeplab": _deeplab(2, 129),
    "mobilenet": _mobilenet(16, 128),
    "transformer": Workload(
        "Transformer encoder, 4 layers, width 256, 16x128 tokens, AdamW",
        networks.transformer,
        {"tokens": Data((16, 128), 256), "labels": Data((16, 128), 256)},
        "adamw",
    ),
    "mlp-small": Workload(
        "MLP 64-64-64-10, batch 32, Adam",
        partial(networks.mlp, widths=[64, 64]),
        _labelled(32, 64),
        "adam",
    ),
    "mlp-large": Workload(
        "MLP 784-512-512-10, batch 128, Adam",
        partial(networks.mlp, widths=[512, 512]),
        _labelled(128, 784),
        "adam",
    ),
    "poisson": Workload(
        "Physics-informed MLP, 4x64, Laplacian on 1,024 points, Adam",
        networks.poisson,
        {"points": Data((1024, 2))},
        "adam",
    ),
}

GPU_WORKLOADS = {
    "resnet-50": Workload(
        "ResNet-50, 64x224x224, momentum",
        networks.resnet50,
        _labelled(64, 224, 224, 3, classes=1000),
        "momentum",
        gpu_gib=7,
    ),
    "deeplab-513": _deeplab(8, 513, gpu_gib=13),
    "atrous-large": _atrous((16, 64, 64, 256), depth=6, rate=4, gpu_gib=2),
    "mobilenet-224": _mobilenet(64, 224, gpu_gib=6),
    "gpt-2": Workload(
        "GPT-2 small, 8x512 tokens, AdamW",
        networks.gpt2,
        {"tokens": Data((8, 512), 50257), "labels": Data((8, 512), 50257)},
        "adamw",
        learning_rate=1e-4,
        gpu_gib=9,
    ),
}

WORKLOADS = CPU_WORKLOADS | GPU_WORKLOADS
