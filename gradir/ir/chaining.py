"""Chains the updates that several calls of a graph make to one state tensor."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter

from gradir.ir.effects import Assign, value_operands
from gradir.ir.rewrite import rebuild
from gradir.ir.tensor import Node, Tensor
from gradir.ir.traversal import upstream


def chain_updates(nodes: Sequence[Node]) -> dict[Tensor, Tensor]:
    """Every tensor's replacement in a graph where each state has one update; empty if it has.

    Each update starts from the result of the one that was built before it, as a batch norm's
    moving averages do when PyTorch calls it twice.
    """
    repeated = _repeated_updates(nodes)
    new: dict[Tensor, Tensor] = {}
    latest: dict[Tensor, Tensor] = {}
    for node in sorted(nodes, key=attrgetter("serial")) if repeated else ():
        operands = [new[x] for x in node.inputs]
        if isinstance(node.op, Assign) and (state := node.inputs[1]) in repeated:
            if node in repeated[state]:
                operands[2] = latest[state] = _continued(operands[2], state, latest.get(state))
            if node is not repeated[state][-1]:
                new[node.outputs[0]] = operands[0]
                continue
        new.update(zip(node.outputs, rebuild(node, operands), strict=True))
    return new


def _repeated_updates(nodes: Sequence[Node]) -> dict[Tensor, list[Node]]:
    """For each state with different updates that may be chained, those in the order built."""
    by_state: dict[Tensor, dict[Tensor, Node]] = {}
    for node in sorted((n for n in nodes if isinstance(n.op, Assign)), key=attrgetter("serial")):
        by_state.setdefault(node.inputs[1], {}).setdefault(node.inputs[2], node)
    return {
        state: list(updates.values())
        for state, updates in by_state.items()
        if len(updates) > 1 and sum(node.op == Assign() for node in updates.values()) <= 1
    }


def _continued(value: Tensor, state: Tensor, previous: Tensor | None) -> Tensor:
    """`value`, with `previous` wherever it is made from `state`."""
    if previous is None:
        return value
    new = {state: previous}
    for node in upstream([value], stop=new, operands=value_operands):
        if not new.keys().isdisjoint(read := value_operands(node)):
            operands = [*(new.get(x, x) for x in read), *node.inputs[len(read) :]]
            new.update(zip(node.outputs, rebuild(node, operands), strict=True))
    return new.get(value, value)
