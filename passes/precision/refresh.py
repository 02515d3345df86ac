"""Lets a session skip adaptive scaling's statistics without an If in the graph.

An If costs a copy to the host, and rules out CUDA graphs.
"""

from __future__ import annotations

from collections.abc import Sequence

from gradir.ir import Graph, Node, Tensor, Variable, transform
from gradir.ops.bodies import inline
from gradir.ops.branching import Cond

REFRESH = "loss_scale.refresh"
"""The boolean state that says whether the next step takes statistics."""


def assume_refresh(graph: Graph, refresh: bool) -> Graph:
    """The step that `graph` takes when its state `REFRESH` has this value."""

    def decide(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        match node.op, operands:
            case Cond(if_true, if_false), [Tensor(Variable(name)), *captures] if name == REFRESH:
                return inline(if_true if refresh else if_false, captures)
        return None

    return transform(graph, decide)
