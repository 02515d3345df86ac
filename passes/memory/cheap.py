"""Finds the saved tensors that follow from other saved ones without a product or a convolution.

A batch norm's activated result is one: a few passes bring it back from the norm's input, which the
gradient keeps anyway. Dropping these about halves the memory of a convolutional network.
"""

from __future__ import annotations

from gradir.ir import Node, Tensor
from gradir.ops.batch_norm import BatchNorm
from gradir.passes.flops import node_flops
from gradir.passes.memory.activations import Activations

_FLOPS_PER_ELEMENT = 2


class CheapTensors:
    """Chooses which of them to drop. A limit counts the bytes of those that stay."""

    def __init__(self, activations: Activations) -> None:
        self._activations = activations
        self._cheap: list[Tensor] = []
        unavailable: set[Tensor] = set()
        for node in activations.forward:
            results = [y for y in node.outputs if y in activations.droppable]
            if results and unavailable.isdisjoint(node.inputs) and _is_cheap(node):
                self._cheap += results
                # A chain of dropped tensors would all come back at once.
                unavailable.update(y for y in results if y in activations.saved)
            else:
                unavailable.update(y for y in results if y not in activations.saved)
        self.highest_limit = activations.saved_bytes(self._cheap)

    def lowest_limit(self) -> int:
        return 0

    def dropped(self, limit: int) -> set[Tensor]:
        """The earliest ones, since the latest are soon needed and freed."""
        dropped, staying = set(), self.highest_limit
        for tensor in self._cheap:
            if staying <= limit:
                break
            dropped.add(tensor)
            staying -= self._activations.saved_bytes([tensor])
        return dropped


def _is_cheap(node: Node) -> bool:
    if isinstance(node.op, BatchNorm):  # its statistics are kept, so the rest is elementwise
        return True
    flops, size = node_flops(node), node.outputs[0].size
    return isinstance(flops, int) and isinstance(size, int) and flops <= _FLOPS_PER_ELEMENT * size
