"""How much memory a run needs, if the nodes run in the graph's order."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate

from gradir.ir import Graph, Tensor
from gradir.ir.dims import names_in
from gradir.ir.effects import Effect
from gradir.ops.elementwise import Identity, StopGradient
from gradir.ops.shape import Reshape

TYPICAL_SIZE = 32
_VIEWS = (Effect, Identity, Reshape, StopGradient)


def byte_size(tensor: Tensor, sizes: Mapping[str, int] | None = None) -> int:
    """A named size that `sizes` lacks is taken to be typical."""
    type = tensor.type
    if not type.is_static:
        typical = {name.text: TYPICAL_SIZE for name in names_in(type.shape)}
        type = type.with_sizes({**typical, **(sizes or {})})
    return max(int(type.size), 0) * type.dtype.itemsize


def live_bytes(graph: Graph, sizes: Mapping[str, int] | None = None) -> list[int]:
    """For each of `graph.nodes`, the bytes of the computed tensors that exist while it runs.

    Inputs, constants, state and next state are not counted, nor is a kernel's scratch space.
    """
    buffers: dict[Tensor, Tensor] = {}
    born: dict[Tensor, int] = {}
    last_read: dict[Tensor, int] = {}
    for position, node in enumerate(graph.nodes):
        last_read.update((buffers[operand], position) for operand in node.inputs)
        for result in node.outputs:
            buffers[result] = buffers[node.inputs[0]] if isinstance(node.op, _VIEWS) else result
            if buffers[result] is result and node.inputs:
                born[result] = last_read[result] = position
    last_read.update((buffers[result], len(graph.nodes) - 1) for result in graph.results)
    for value in graph.updates.values():
        born.pop(buffers[value], None)

    changes = [0] * (len(graph.nodes) + 1)
    for tensor, position in born.items():
        size = byte_size(tensor, sizes)
        changes[position] += size
        changes[last_read[tensor] + 1] -= size
    return [
        level + max((peak_memory(body, sizes) for body in node.op.bodies), default=0)
        for node, level in zip(graph.nodes, accumulate(changes), strict=False)
    ]


def peak_memory(graph: Graph, sizes: Mapping[str, int] | None = None) -> int:
    """An estimate of the bytes that a run needs beyond the graph's inputs and state.

    It holds for the nodes as they stand, so optimise the graph first. `sizes` gives the named
    sizes; any other is taken to be typical.
    """
    return max(live_bytes(graph, sizes), default=0)
