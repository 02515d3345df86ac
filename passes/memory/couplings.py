"""Finds additive couplings, `y1 = x1 + F(x2)` and `y2 = x2 + G(y1)`, from the dataflow alone."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass

from gradir.ir import Node, Op, Tensor, Trait, upstream
from gradir.ops.arithmetic import Add, Sub
from gradir.ops.elementwise import Cast
from gradir.ops.slicing import Pad
from gradir.passes.memory.activations import Activations


@dataclass(frozen=True, eq=False)
class Coupling:
    """`y` is `x` plus or minus `z`, and `z` can be computed again once `x` is gone."""

    x: Tensor
    y: Tensor
    z: Tensor
    sources: frozenset[Tensor]
    """What `z` is computed from. They outlive `y`'s node, or are never dropped."""
    branch: frozenset[Tensor]
    """The tensors from the sources, exclusive, to `z`."""

    def invert(self, y: Tensor, z: Tensor) -> Tensor:
        """`x`, from tensors that have the values of `y` and `z`."""
        if isinstance(self.y.op, Add):
            return y - z
        return y + z if self.y.inputs[0] is self.x else z - y


def find_couplings(activations: Activations) -> list[Coupling]:
    """Only sums that update each other's sources count.

    Others could be inverted too, but that would gain nothing, and a term that swamps the other,
    such as an attention mask, would make the result wrong.
    """
    # A branch ends at whatever is kept anyway. That hides it if it passes through such a tensor.
    computed = {y for node in activations.forward for y in node.outputs} & activations.varying
    return _pairs(activations, activations.droppable) or _pairs(activations, computed)


def _pairs(activations: Activations, traced: Set[Tensor]) -> list[Coupling]:
    """The couplings whose branches consist of `traced` tensors."""
    found = (c for node in activations.forward for c in _invertible_sums(node, activations, traced))
    sums = {c.x: c for c in found}
    paired: dict[Tensor, Coupling] = {}
    for first in sums.values():
        for second in (sums[source] for source in first.sources if source in sums):
            if first.y in second.sources:
                paired |= {first.y: first, second.y: second}
    # A coupling inside another's branch is recomputed with that branch.
    inner = {tensor for coupling in paired.values() for tensor in coupling.branch}
    return [c for c in paired.values() if c.x not in inner and c.y not in inner]


def continuing(couplings: Sequence[Coupling]) -> list[Coupling]:
    """Those whose `x` is made of other couplings' results, so that rounding it does no harm.

    What enters a run may hold values that matter exactly, such as a ReLU's zeros, or padding.
    """

    def moved(node: Node) -> Sequence[Tensor]:
        return [x for x in node.inputs if x.type.is_float] if _only_moves(node.op) else ()

    sums = {c.y.node for c in couplings}
    return [
        c for c in couplings if all(n in sums or moved(n) for n in upstream([c.x], operands=moved))
    ]


def _only_moves(op: Op) -> bool:
    """Padding is left out, as its zeros may matter exactly."""
    moves = op.traits & (Trait.MOVES_DATA | Trait.VIEW) and not isinstance(op, Pad)
    return bool(moves) or isinstance(op, Cast)


def _invertible_sums(
    node: Node, activations: Activations, traced: Set[Tensor]
) -> Iterator[Coupling]:
    y = node.outputs[0]
    if isinstance(node.op, Add | Sub) and y.type.is_float:
        for x, z in (node.inputs, node.inputs[::-1]):
            dies_here = activations.last_use[x] == activations.position[node]
            if (
                x.type == y.type
                and dies_here
                and (coupling := _trace(x, y, z, activations, traced))
            ):
                yield coupling


def _trace(
    x: Tensor, y: Tensor, z: Tensor, activations: Activations, traced: Set[Tensor]
) -> Coupling | None:
    """Walk back from `z` until the sources, unless that meets something which `x` is made of.

    Both histories are walked together, latest node first, so the work ends with the branch.
    """
    position, now = activations.position, activations.position[y.node]
    sources: set[Tensor] = set()
    branch: set[Tensor] = set()
    unvisited: set[Node] = set()
    behind_x: set[Node] = set()
    queue: list[int] = []

    def reach(tensor: Tensor, *, from_x: bool) -> None:
        is_traced = tensor in traced
        if not from_x and (not is_traced or activations.last_use[tensor] > now):
            sources.add(tensor)
        elif is_traced:
            nodes = behind_x if from_x else unvisited
            if tensor.node not in behind_x and tensor.node not in unvisited:
                heapq.heappush(queue, -position[tensor.node])
            nodes.add(tensor.node)
            branch.update([] if from_x else [tensor])

    reach(x, from_x=True)
    reach(z, from_x=False)
    while unvisited:
        node = activations.forward[-heapq.heappop(queue)]
        if node in behind_x and node in unvisited:
            return None
        unvisited.discard(node)
        for operand in node.inputs:
            reach(operand, from_x=node in behind_x)
    return None if x in sources else Coupling(x, y, z, frozenset(sources), frozenset(branch))
