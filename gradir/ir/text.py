"""The text form of a graph, which reads like code."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from gradir.ir.leaves import Constant, Input, Variable
from gradir.ir.op import Body
from gradir.ir.origin import Role
from gradir.ir.tensor import Node, Tensor

if TYPE_CHECKING:
    from gradir.ir.graph import Graph

_SHOWN_ELEMENTS = 6


def format_graph(graph: Graph) -> str:
    labels = _label_tensors(graph)
    inputs = ", ".join(f"{labels[tensor]}: {tensor.type}" for tensor in graph.inputs.values())
    lines = [line for node in graph.nodes for line in _node_lines(node, labels)]
    lines += [f"next {name} = {labels[value]}" for name, value in graph.updates.items()]
    lines += [f"check {labels[condition]}, {c.message!r}" for c, condition in graph.checks]
    lines += ["return " + ", ".join(f"{k}={labels[v]}" for k, v in graph.outputs.items())]
    return f"graph({inputs}):\n" + textwrap.indent("\n".join(lines), "  ")


def _label_tensors(graph: Graph) -> dict[Tensor, str]:
    """A scalar constant is shown as its value; other tensors by name, or else by number."""
    labels: dict[Tensor, str] = {}
    numbered = 0
    for tensor in (tensor for node in graph.nodes for tensor in node.outputs):
        if isinstance(tensor.op, Constant) and not tensor.shape:
            labels[tensor] = str(tensor.op.value[()])
        elif tensor.name and graph.named_tensors[tensor.name] is tensor:
            labels[tensor] = tensor.name
        else:
            labels[tensor], numbered = f"%{numbered}", numbered + 1
    return labels


def _node_lines(node: Node, labels: dict[Tensor, str]) -> Iterator[str]:
    op = node.op
    if isinstance(op, Input) or (isinstance(op, Constant) and not op.value.shape):
        return
    results = ", ".join(f"{labels[tensor]}: {tensor.type}" for tensor in node.outputs)
    if isinstance(op, Variable):
        yield f"{results} = {'parameter' if op.trainable else 'state'}"
        return
    arguments = [labels[operand] for operand in node.inputs]
    arguments += [f"{name}={format_attribute(value)}" for name, value in op.attributes().items()]
    origin = node.origin
    notes = [origin.scope, "" if origin.role is Role.FORWARD else origin.role, origin.region]
    comment = f"  # {', '.join(filter(None, notes))}" if any(notes) else ""
    yield f"{results} = {op.kind}({', '.join(arguments)}){comment}"
    for body in op.bodies:
        yield textwrap.indent(format_graph(body), "  ")


def format_attribute(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return str(value.tolist()) if value.size <= _SHOWN_ELEMENTS else "[...]"
    if isinstance(value, Body | bytes):
        return "..."
    if dataclasses.is_dataclass(value) or isinstance(value, str):
        return repr(value)
    return str(value)
