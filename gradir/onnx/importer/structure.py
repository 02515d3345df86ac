"""The shape of an ONNX graph as a whole: the order of its nodes, and its size once expanded."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto

from gradir.ir.errors import FileError
from gradir.onnx import limits
from gradir.onnx.opaque import subgraphs

FunctionKey: TypeAlias = tuple[str, str, str]


def describe(node: NodeProto) -> str:
    """How a message refers to a node, which need not have a name."""
    if node.name or not node.output:
        return f"node {node.name!r}"
    return f"the node that gives {node.output[0]!r}"


def function_key(node: NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, each after those of its subgraphs."""
    for node in nodes:
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)
        yield node


def model_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """The nodes of the main graph, of the functions, and of all their subgraphs."""
    yield from all_nodes(model.graph.node)
    for function in model.functions:
        yield from all_nodes(function.node)
        for default in function.attribute_proto:
            for graph in (default.g, *default.graphs):
                yield from all_nodes(graph.node)


def reads(node: NodeProto) -> list[str]:
    """The names that a node reads, those that its subgraphs take from around it included."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        names += _captured(graph)
    return list(dict.fromkeys(names))


def needed_in_order(nodes: Sequence[NodeProto], results: Iterable[str]) -> list[NodeProto]:
    """The nodes that `results` need, each after its operands; in the file's order if possible."""
    producers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, index) != index:
                raise FileError(f"two nodes give the value {name!r}")
    operands: dict[int, list[int]] = {}
    pending = [producers[name] for name in results if name in producers]
    while pending:
        if (index := pending.pop()) not in operands:
            operands[index] = [producers[name] for name in reads(nodes[index]) if name in producers]
            pending += operands[index]
    if all(earlier < index for index, listed in operands.items() for earlier in listed):
        return [nodes[index] for index in sorted(operands)]
    try:
        return [nodes[index] for index in graphlib.TopologicalSorter(operands).static_order()]
    except graphlib.CycleError as error:
        names = [repr(nodes[i].name or nodes[i].output[0]) for i in error.args[1]]
        path = " -> ".join(names if len(names) <= 8 else [*names[:6], "...", names[-1]])
        raise FileError(f"the graph has a cycle: {path}") from None


def check_limits(graph: GraphProto, functions: Mapping[FunctionKey, FunctionProto]) -> None:
    """Count without expanding, since a few functions that call each other can mean billions."""
    counts: dict[tuple[FunctionKey, int], int] = {}

    def count(nodes: Sequence[NodeProto], depth: int) -> int:
        if depth > limits.MAX_NESTING:
            raise FileError(
                f"subgraphs and functions nest more than {limits.MAX_NESTING} deep, "
                "or a function calls itself"
            )
        total = len(nodes)
        for node in nodes:
            total += sum(count(body.node, depth + 1) for body in subgraphs(node))
            if (key := function_key(node)) in functions:
                if (key, depth) not in counts:
                    counts[key, depth] = count(functions[key].node, depth + 1)
                total += counts[key, depth]
        return total

    if (total := count(graph.node, 0)) > limits.MAX_NODES:
        raise FileError(f"the model expands to {total:,} nodes; the limit is {limits.MAX_NODES:,}")


def _captured(graph: GraphProto) -> list[str]:
    own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    own.update(name for node in graph.node for name in node.output)
    read = [name for node in graph.node for name in reads(node)]
    return [name for name in [*read, *(value.name for value in graph.output)] if name not in own]
