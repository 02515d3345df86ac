"""How much memory a run needs, if the nodes run in the graph's order."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import TypeAlias

from gradir.ir import Composite, Graph, Op, Tensor, TensorType, Trait
from gradir.ir.dims import substitute
from gradir.ir.graph import body_graph
from gradir.ir.leaves import placeholders
from gradir.ops.kernel import Kernel
from gradir.passes.typical import TypicalSizes

ByteSize: TypeAlias = Callable[[Tensor], int]


def byte_sizes(graph: Graph, sizes: Mapping[str, int] | None = None) -> ByteSize:
    """Measures the tensors of `graph`. A named size that `sizes` lacks is taken to be typical."""
    typical = TypicalSizes(graph)

    @cache
    def of_type(type: TensorType) -> int:
        return max(typical.of(substitute(type.size, sizes or {})), 0) * type.dtype.itemsize

    return lambda tensor: of_type(tensor.type)


def live_bytes(graph: Graph, sizes: Mapping[str, int] | None = None) -> list[int]:
    """For each of `graph.nodes`, the bytes of the computed tensors that exist while it runs.

    Inputs, constants, state and next state are not counted, nor is a kernel's scratch space.
    """
    return _live_bytes(graph, byte_sizes(graph, sizes))


def peak_memory(graph: Graph, sizes: Mapping[str, int] | None = None) -> int:
    """An estimate of the bytes that a run needs beyond the graph's inputs and state.

    It holds for the nodes as they stand, so optimise the graph first. `sizes` gives the named
    sizes; any other is taken to be typical.
    """
    return max(live_bytes(graph, sizes), default=0)


def _live_bytes(graph: Graph, size: ByteSize) -> list[int]:
    buffers: dict[Tensor, Tensor] = {}
    born: dict[Tensor, int] = {}
    last_read: dict[Tensor, int] = {}
    for position, node in enumerate(graph.nodes):
        last_read.update((buffers[operand], position) for operand in node.inputs)
        for result in node.outputs:
            buffers[result] = buffers[node.inputs[0]] if Trait.VIEW in node.op.traits else result
            if buffers[result] is result and (node.inputs or isinstance(node.op, Kernel)):
                born[result] = last_read[result] = position
    last_read.update((buffers[result], len(graph.nodes) - 1) for result in graph.results)
    for value in graph.updates.values():
        born.pop(buffers[value], None)

    inner_bytes = cache(partial(_inner_bytes, size=size))
    changes = [0] * (len(graph.nodes) + 1)
    for tensor, position in born.items():
        changes[position] += size(tensor)
        changes[last_read[tensor] + 1] -= size(tensor)
    return [
        level + inner_bytes(node.op, tuple(x.type for x in node.inputs))
        if _stores_inner_tensors(node.op)
        else level
        for node, level in zip(graph.nodes, accumulate(changes), strict=False)
    ]


def _stores_inner_tensors(op: Op) -> bool:
    """A kernel's inner values never reach memory."""
    return not isinstance(op, Kernel) and (bool(op.bodies) or isinstance(op, Composite))


def _inner_bytes(op: Op, operands: Sequence[TensorType], size: ByteSize) -> int:
    """What the nodes of a body or of an expansion need."""
    if op.bodies or not isinstance(op, Composite):
        return max(level for body in op.bodies for level in [0, *_live_bytes(body, size)])
    inputs = placeholders(operands)
    results = op.expansion(*inputs)
    return max(max(_live_bytes(body_graph(inputs, results), size)) - sum(map(size, results)), 0)
