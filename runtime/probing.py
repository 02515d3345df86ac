"""Runs a graph so that every tensor in it can be looked at."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from gradir.ir import Array, Constant, Graph, Node, Target, Tensor, rebuild
from gradir.ir.effects import Effect, value_operands
from gradir.ir.leaves import placeholder
from gradir.ir.types import io_dtype
from gradir.passes.backends import backend_for
from gradir.passes.footprint import ByteSize, byte_sizes
from gradir.passes.plan import Plan
from gradir.runtime.executable import Executable

_STRETCH_BYTES = 128 * 2**20
_STRETCH_NODES = 1000


def probe(
    graph: Graph, feeds: Mapping[str, Array], target: Target
) -> Iterator[tuple[Tensor, Array]]:
    """Each tensor's value, in the graph's order. The inputs' sizes must be fixed.

    All values at once would not fit in memory, so the nodes run a stretch at a time. Values of
    bfloat16 come as float32.
    """
    last_readers = {operand: node for node in graph.nodes for operand in node.inputs}
    live = {graph.inputs[name]: array for name, array in feeds.items()}
    live |= {graph.variables[name]: array for name, array in graph.state.items()}
    live |= {n.outputs[0]: n.op.value for n in graph.nodes if isinstance(n.op, Constant)}
    live = {x: array.astype(io_dtype(x.dtype), copy=False) for x, array in live.items()}
    yield from live.items()
    for stretch in _stretches(
        [n for n in graph.nodes if n.outputs[0] not in live], byte_sizes(graph)
    ):
        values = _run(stretch, live, target)
        yield from values.items()
        finished = set(stretch)
        live = {
            tensor: array
            for tensor, array in (live | values).items()
            if tensor in last_readers and last_readers[tensor] not in finished
        }


def _stretches(nodes: Sequence[Node], byte_size: ByteSize) -> Iterator[Sequence[Node]]:
    """A size that depends on data is known only to the run that finds it: that run is the last."""
    start = size = 0
    for end, node in enumerate(nodes, 1):
        if not all(result.type.is_static for result in node.outputs):
            break
        size += sum(map(byte_size, node.outputs))
        if size > _STRETCH_BYTES or end - start >= _STRETCH_NODES:
            yield nodes[start:end]
            start, size = end, 0
    if nodes[start:]:
        yield nodes[start:]


def _run(
    nodes: Sequence[Node], live: Mapping[Tensor, Array], target: Target
) -> dict[Tensor, Array]:
    copies: dict[Tensor, Tensor] = {}
    feeds: dict[str, Array] = {}
    inputs: list[Tensor] = []
    for node in nodes:
        operands = value_operands(node)
        for operand in operands:
            if isinstance(operand.op, Constant):
                copies[operand] = operand
            elif operand not in copies:
                name = f"probed input {len(feeds)}"
                inputs.append(placeholder(operand.type.with_dtype(io_dtype(operand.dtype)), name))
                copies[operand], feeds[name] = inputs[-1].astype(operand.dtype), live[operand]
        given = [copies[operand] for operand in operands]
        results = given if isinstance(node.op, Effect) else rebuild(node, given)
        copies.update(zip(node.outputs, results, strict=True))
    wanted = {f"probed {i}": y for i, y in enumerate(y for node in nodes for y in node.outputs)}
    part = Graph(
        {name: copies[y].astype(io_dtype(y.dtype)) for name, y in wanted.items()}, inputs=inputs
    )
    executable = Executable(Plan(part, backend_for(target)))
    return {wanted[name]: array for name, array in executable.run(feeds).items()}
