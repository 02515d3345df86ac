"""Carries out a plan: the backward nodes read recovered tensors in place of the dropped ones.

Recovery happens in bursts, each when a backward node first misses a tensor. A burst starts behind
a gate, a fence that awaits all earlier work on large tensors. Without it a runtime may merge the
burst into the forward pass, run all bursts at once, or put off the weights' gradients and hold on
to everything that they read.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Set

from gradir import ops
from gradir.ir import Graph, Node, Role, Tensor, Variable, derived_from, rebuild, upstream
from gradir.ops.batch_norm import BatchNorm
from gradir.ops.fence import Fence
from gradir.passes.memory.activations import Activations
from gradir.passes.memory.couplings import Coupling
from gradir.passes.memory.pacing import pace
from gradir.passes.memory.selections import select_again


def recover(
    activations: Activations, dropped: Set[Tensor], couplings: Iterable[Coupling] = ()
) -> Graph:
    """The graph in which `dropped` tensors are recomputed, or inverted if one is a coupling's x."""
    graph = select_again(activations.graph, activations.backward, dropped)
    if graph is not activations.graph:
        activations = Activations(graph)
    return _Recovery(activations, dropped, couplings).run()


class _Recovery:
    def __init__(
        self, activations: Activations, dropped: Set[Tensor], couplings: Iterable[Coupling]
    ) -> None:
        self._activations = activations
        self._dropped, self._missing = dropped, set(dropped)
        self._inverses = {c.x.node: c for c in couplings if c.x in dropped}
        self._new = pace(activations, dropped)
        self._stand_ins: dict[Tensor, Tensor] = {}
        """What backward nodes read in place of a forward tensor."""
        self._unawaited = [self._new[node.outputs[0]].node for node in activations.forward]
        self._gate = ops.constant(0.0)
        self._fenced: dict[Tensor, Tensor] = {}
        """The kept tensors that have passed the present gate."""

    def run(self) -> Graph:
        for node in self._activations.backward:
            if wanted := [operand for operand in node.inputs if operand in self._missing]:
                with derived_from(node.origin.as_role(Role.RECOMPUTE)):
                    self._open_gate()
                for step in upstream(wanted, operands=self._missing_operands):
                    with derived_from(step.origin.as_role(Role.RECOMPUTE)):
                        self._recover(step)
            elif early := self._early_operands(node):
                with derived_from(node.origin.as_role(Role.RECOMPUTE)):
                    self._open_gate()
                    for operand in early:
                        self._fence(operand)
            results = rebuild(node, [self._current(x) for x in node.inputs])
            self._new.update(zip(node.outputs, results, strict=True))
            self._unawaited.append(results[0].node)
        return self._activations.graph.replace(mapping=lambda t: self._new.get(t, t), memory=None)

    def _current(self, tensor: Tensor) -> Tensor:
        return self._stand_ins.get(tensor, self._new.get(tensor, tensor))

    def _early_operands(self, node: Node) -> list[Tensor]:
        """What to fence, if `node` makes something large of kept tensors alone, as a mask is made.

        It could run during the forward pass, and then every stored layer would hold its result.
        """
        activations = self._activations
        computed = [x for x in node.inputs if x.inputs]
        is_held_back = any(
            x in self._stand_ins or x.node not in activations.position for x in computed
        )
        if is_held_back or not any(map(activations.is_large, node.outputs)):
            return []
        return [x for x in computed if x in activations.varying and activations.is_large(x)]

    def _open_gate(self) -> None:
        """Await the fewest tensors that imply every node so far which reads a large tensor."""
        awaited: list[Tensor] = []
        implied: set[Node] = set()
        for node in reversed(self._unawaited):
            if node not in implied:
                if not any(x.inputs and self._activations.is_large(x) for x in node.inputs):
                    continue
                awaited.append(node.outputs[0])
            implied.update(operand.node for operand in node.inputs)
        # Small nodes are awaited only if nothing else is there to set this gate apart.
        awaited = awaited or [self._unawaited[-1].outputs[0]]
        self._gate = Fence()(ops.constant(0.0), *reversed(awaited))
        self._unawaited, self._fenced = [], {}

    def _missing_operands(self, node: Node) -> list[Tensor]:
        coupling = self._inverses.get(node)
        operands = (coupling.y, coupling.z) if coupling else node.inputs
        return [operand for operand in operands if operand in self._missing]

    def _recover(self, node: Node) -> None:
        results: Sequence[Tensor]
        if coupling := self._inverses.get(node):
            x = coupling.invert(self._current(coupling.y), self._current(coupling.z))
            results = [Fence()(x, self._gate)]
        elif isinstance(node.op, BatchNorm) and self._dropped.isdisjoint(node.outputs[1:]):
            x, gamma, beta = self._gated_operands(node)
            mean, variance = map(self._current, node.outputs[1:])
            results = [node.op.normalize(x, mean, variance, gamma, beta), mean, variance]
        else:
            results = node.op.apply(*self._gated_operands(node))
        for old, result in zip(node.outputs, results, strict=True):
            if old in self._missing:
                self._missing.remove(old)
                self._stand_ins[old] = result

    def _gated_operands(self, node: Node) -> list[Tensor]:
        """Operands for running `node` again, of which at least one has come through a gate."""
        activations = self._activations
        kept = [x for x in node.inputs if x in activations.varying and x not in self._dropped]
        # Every large one is fenced, since part of an op's lowering may read that operand alone.
        chosen = [x for x in kept if activations.is_large(x) and not isinstance(x.op, Variable)]
        if not chosen and self._dropped.isdisjoint(node.inputs):
            chosen = [min(kept, key=activations.size)]
        return [self._fence(x) if x in chosen else self._current(x) for x in node.inputs]

    def _fence(self, tensor: Tensor) -> Tensor:
        if tensor not in self._fenced:
            self._fenced[tensor] = Fence()(self._current(tensor), self._gate)
            if tensor.inputs:  # later readers take the copy, so that the original is freed
                self._stand_ins[tensor] = self._fenced[tensor]
        return self._fenced[tensor]
