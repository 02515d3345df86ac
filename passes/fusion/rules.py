"""What fusion must know of a backend."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from gradir.ir import Node


class Kind(Enum):
    """How a node takes part in fusion."""

    EXTERNAL = auto()
    """A leaf, or a node that onnxruntime or a library runs."""
    POINTWISE = auto()
    """Any one element can be computed on its own."""
    REDUCTION = auto()
    ANCHOR = auto()
    """It has a schedule of its own, which computes its operands and passes on each result."""
    CLOSED_ANCHOR = auto()
    """An anchor whose results are final only at its end, so that nothing can follow it."""


@dataclass(frozen=True, kw_only=True)
class FusionRules:
    anchor: Callable[[Node], Kind | None]
    """The kind of anchor that a node of fixed sizes is, if the backend has a schedule for it."""
    packed_bytes: int
    """Nests that read and write no more than this share a kernel with others."""
    mixes_reductions: bool = True
    """Whether one nest may reduce both along its rows and down its columns."""
