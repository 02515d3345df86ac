"""What is generated for one node: CUDA kernels, each with the grid that it is launched on."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files

HEADERS = ("prelude.cuh", "intrinsics.cuh", "scatter.cuh")


@dataclass(frozen=True)
class Grid:
    """One launch of a kernel whose parameters are all pointers."""

    definition: str
    """The kernel's parameter list and body."""
    blocks: int
    threads: int
    buffers: Sequence[tuple[int, int]]
    """For each parameter: its place among the operands, results and scratch, and an offset."""
    helpers: Sequence[str] = ()
    """The device functions that it calls."""

    @cached_property
    def name(self) -> str:
        return name_of("gradir", self.definition)

    @property
    def source(self) -> str:
        head = f'extern "C" __global__ void __launch_bounds__({self.threads}) {self.name}'
        return head + self.definition

    def arguments(self, addresses: Sequence[int]) -> list[int]:
        return [addresses[place] + offset for place, offset in self.buffers]


@dataclass(frozen=True)
class NodeCode:
    grids: Sequence[Grid]
    scratch_bytes: int = 0


def source_file(grids: Iterable[Grid]) -> str:
    texts = (text for grid in grids for text in (*grid.helpers, grid.source))
    return "\n".join(['#include "prelude.cuh"', '#include "scatter.cuh"', *dict.fromkeys(texts)])


@cache
def header(name: str) -> str:
    return files("gradir.runtime.cuda").joinpath(name).read_text()


def name_of(prefix: str, definition: str) -> str:
    """Equal functions have equal names, and so are compiled once."""
    return f"{prefix}_{hashlib.sha256(definition.encode()).hexdigest()[:16]}"
