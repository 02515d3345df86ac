"""RevNet-110 in PyTorch, with stored activations or with torch.utils.checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

PARAMETERS = 1_729_194


def activation(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels, eps=1e-3, momentum=0.01), nn.ReLU(inplace=True)]


def branch(old: int, new: int, stride: int = 1, preactivate: bool = True) -> nn.Module:
    return nn.Sequential(
        *(activation(old) if preactivate else []),
        nn.Conv2d(old, new, 3, stride, 1, bias=False),
        *activation(new),
        nn.Conv2d(new, new, 3, 1, 1, bias=False),
    )


class Unit(nn.Module):
    def __init__(self, old: int, new: int, preactivate: bool) -> None:
        super().__init__()
        self.zeros = (new - old) // 2
        self.f, self.g = branch(old, new, new // old, preactivate), branch(new, new)

    def forward(self, x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
        y1 = self.shortcut(x1) + self.f(x2)
        return y1, self.shortcut(x2) + self.g(y1)

    def shortcut(self, x: Tensor) -> Tensor:
        if not self.zeros:
            return x
        return functional.pad(functional.avg_pool2d(x, 2), (0, 0, 0, 0, self.zeros, self.zeros))


class RevNet110(nn.Module):
    """With `segments`, that many runs of units are checkpointed."""

    def __init__(self, segments: int) -> None:
        super().__init__()
        halves = [16] * 10 + [32] * 9 + [64] * 9
        self.segments = segments
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, 1, 1, bias=False), *activation(32))
        self.units = nn.ModuleList(Unit(halves[i], halves[i + 1], i > 0) for i in range(27))
        self.head = nn.Sequential(
            *activation(128), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)
        )

    def forward(self, images: Tensor) -> Tensor:
        halves = self.stem(images).chunk(2, 1)
        for indices in np.array_split(range(len(self.units)), self.segments or 1):
            if self.segments:
                halves = checkpoint(self.run_units, indices, *halves, use_reentrant=False)
            else:
                halves = self.run_units(indices, *halves)
        return self.head(torch.cat(halves, 1))

    def run_units(self, indices: Sequence[int], x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
        for index in indices:
            x1, x2 = self.units[index](x1, x2)
        return x1, x2


def prepare(batch: Mapping[str, np.ndarray], segments: int, threads: int) -> Callable[[], None]:
    torch.set_num_threads(threads)
    model = RevNet110(segments)
    assert sum(parameter.numel() for parameter in model.parameters()) == PARAMETERS
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
    images = torch.tensor(batch["images"]).permute(0, 3, 1, 2).contiguous()
    labels = torch.tensor(batch["labels"])

    def step() -> None:
        optimizer.zero_grad()
        functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step
