"""Specialises a graph for the values of its switches: boolean state that selects a branch.

A session knows its state before a run, so it can pick the branch itself. An If would cost a copy
to the host, and rule out CUDA graphs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gradir.ir import Graph, Node, Tensor, Variable, transform
from gradir.ops.bodies import inline
from gradir.ops.branching import Cond

_MOST_SWITCHES = 2
"""Each one doubles the number of plans."""


def find_switches(graph: Graph) -> list[str]:
    """The names of the changing state tensors that are a branch's predicate."""
    predicates = (node.inputs[0].op for node in graph.nodes if isinstance(node.op, Cond))
    names = (op.name for op in predicates if isinstance(op, Variable) and op.name in graph.updates)
    return list(dict.fromkeys(names))[:_MOST_SWITCHES]


def specialize(graph: Graph, switches: Mapping[str, bool]) -> Graph:
    """The run that `graph` makes when its switches have these values."""

    def decide(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        match node.op, operands:
            case Cond(if_true, if_false), [Tensor(Variable(name)), *captures] if name in switches:
                return inline(if_true if switches[name] else if_false, captures)
        return None

    return transform(graph, decide) if switches else graph
