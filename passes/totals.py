"""Finds the totals that a shard must take from the whole batch, such as its number of labels.

A loss that is linear in its sums over the batch is the weighted mean of the shards' losses. Any
other use of a sum, as a divisor for one, needs the whole batch's. So these sums are added up over
all shards first, and each shard then takes its share, to the power of the degree, of whatever is
computed from them. The weighted mean of the shards' gradients is then the batch's gradient.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gradir.ir import BOOL, Constant, Graph, Node, Role, Tensor, upstream
from gradir.ir.effects import value_operands
from gradir.ops.arithmetic import Div, Mul
from gradir.ops.elementwise import Where
from gradir.ops.products import MatMul
from gradir.passes.summaries import Kind, Summaries, is_linear


class Totals:
    """What the shards of a step add up before they compute their gradients."""

    def __init__(self, step: Graph) -> None:
        self._step = step
        self._summaries = summaries = Summaries(step)
        self.degrees = summaries.degrees
        self._inexact = set(summaries.inexact)
        self._exact_as_is: set[Tensor] = set()
        """The sizes, and their products: a shard's is just its share of the batch's."""
        self.whole: dict[Tensor, list[Tensor]] = {}
        """The tensors to compute from the whole batch's totals, each with those that it needs."""
        self._reported = self._needed_for(step.outputs.values())
        backward = (node for node in step.nodes if node.origin.role is Role.GRADIENT)
        read = [x for node in backward for x in node.inputs if x.type.is_float]
        live = self._needed_for([*step.outputs.values(), *step.updates.values(), *read])
        for node in summaries.nodes:
            if node in live:
                self._visit(node)
        self._add_backward_tests()
        self.rounds = self._rounds()
        """The totals to add up together. Later ones are sums of terms that read earlier ones."""

    def is_exact(self, y: Tensor) -> bool:
        """Whether the weighted mean of the shards' `y`, and of its gradient, is the batch's."""
        if y not in self.degrees:
            return True
        nodes = self._needed_for([y])
        return not self.degrees[y] and not any(n.outputs[0] in self._inexact for n in nodes)

    def _needed_for(self, results: Iterable[Tensor]) -> set[Node]:
        forward = [y for y in results if y in self.degrees]
        return set(upstream(forward, operands=value_operands))

    def _visit(self, node: Node) -> None:
        summaries, y, operands = self._summaries, node.outputs[0], value_operands(node)
        varying = {i: x for i, x in enumerate(operands) if self._varies(x)}
        if y in summaries.of_sizes and not varying and y not in summaries.uneven:
            self._exact_as_is.add(y)
        elif y in summaries.of_sizes and node not in self._reported:
            pass  # such as the correction of a moving variance, which is about the shard
        elif summaries.kinds[y] is Kind.DERIVED and y in summaries.uneven:
            self._make_whole(node.outputs)
        elif summaries.kinds[y] is not Kind.DERIVED and any(map(self._is_local, operands)):
            self._make_whole(varying.values())
        elif summaries.kinds[y] is Kind.LOCAL or not is_linear(node, set(varying)):
            factors = [varying[i] for i in self._factors(node) if i in varying]
            # The gradient by a factor reads the other operands.
            has_gradient = not summaries.differentiated.isdisjoint(factors)
            self._make_whole(varying.values() if has_gradient else factors)

    def _varies(self, x: Tensor) -> bool:
        return self._summaries.is_summary(x) and x not in self._exact_as_is

    def _is_local(self, x: Tensor) -> bool:
        return self._summaries.kinds[x] is Kind.LOCAL

    def _factors(self, node: Node) -> Sequence[int]:
        """The places of operands that, once they are known, leave it linear in the others."""
        is_summary = self._summaries.is_summary(node.outputs[0])
        match node.op, node.inputs:
            case Div(), _ if is_summary and node.outputs[0].type.is_float:
                return [1]
            case Where(), _ if is_summary:
                return [0]
            case Mul() | MatMul(), [_, b] if is_summary:
                return [0] if b in self._summaries.differentiated else [1]
        return range(len(node.inputs))

    def _make_whole(self, tensors: Iterable[Tensor]) -> None:
        """Take them, and the summaries that the backward pass reads on their way, from totals."""
        summaries = self._summaries

        def operands(node: Node) -> Sequence[Tensor]:
            is_derived = summaries.kinds[node.outputs[0]] is Kind.DERIVED
            return [x for x in value_operands(node) if is_derived and self._varies(x)]

        for node in upstream(tensors, stop=self.whole, operands=operands):
            totals = summaries.totals_in(node.outputs)
            if all(total.type.is_static for total in totals):
                self.whole |= dict.fromkeys(node.outputs, totals)
            else:  # it has no fixed place in a vector
                self._inexact.update(node.outputs)

    def _add_backward_tests(self) -> None:
        """The gradient of a maximum compares its operands again."""
        kinds = self._summaries.kinds
        for node in self._step.nodes:
            y, wholes = node.outputs[0], [x for x in node.inputs if x in self.whole]
            others = [x for x in node.inputs if x not in self.whole]
            are_shared = all(
                kinds.get(x) is Kind.SHARED or isinstance(x.op, Constant) for x in others
            )
            if y not in kinds and y.dtype == BOOL and wholes and are_shared:
                self.whole[y] = [total for x in wholes for total in self.whole[x]]

    def _rounds(self) -> list[list[Tensor]]:
        wanted = dict.fromkeys(total for totals in self.whole.values() for total in totals)
        ready: dict[Tensor, int] = {}
        """The number of rounds after which a shard can compute each tensor."""
        rounds: dict[int, list[Tensor]] = {}
        for node in self._summaries.nodes:
            first = max((ready[x] for x in value_operands(node)), default=0)
            if is_wanted := node.outputs[0] in wanted:
                rounds.setdefault(first, []).append(node.outputs[0])
            is_replaced = is_wanted and node.outputs[0] in self.whole
            ready |= dict.fromkeys(node.outputs, first + is_replaced)
        return [rounds[number] for number in sorted(rounds)]
