"""Finds what a graph's means count, such as labels or tokens, to weight them over many batches."""

from __future__ import annotations

from typing import TypeAlias

from gradir.ir import FLOAT64, Assign, Check, Graph, Node, Tensor, Trait, derived_from, upstream
from gradir.ir.binding import batch_names
from gradir.ir.effects import value_operands
from gradir.ir.rewrite import bypass, rewrite
from gradir.ops.arithmetic import Div, Mul, Pow, Square
from gradir.ops.creation import DimValue
from gradir.ops.transcendental import Smooth
from gradir.passes.summaries import Kind, Summaries

Counts: TypeAlias = frozenset[Tensor | None]
"""What the means in a tensor divide by. None stands for the number of examples."""
_EXAMPLES: Counts = frozenset([None])


def count_graph(graph: Graph) -> Graph | None:
    """A graph that gives, under each scalar output's name, the count that it is a mean over.

    It leaves out means over the examples, and outputs that mix several counts. It updates nothing.
    """
    scalars = {name: y for name, y in graph.outputs.items() if y.size == 1}
    forward = _pure(graph.replace(outputs=scalars, updates={}, checks=[], variables=[]))
    summaries = Summaries(forward := rewrite(forward))  # equal counts become one tensor
    found: dict[Tensor, Counts] = {}
    for node in summaries.nodes:
        operands = [found[x] for x in value_operands(node)]
        found |= dict.fromkeys(node.outputs, _counts(node, operands, summaries, forward))
    outputs = {}
    for name, y in forward.outputs.items():
        if len(counts := found.get(y, _EXAMPLES)) == 1 and not summaries.degrees.get(y):
            for count in [count for count in counts if count is not None]:
                with derived_from(count.origin):
                    outputs[name] = count.reshape(()).astype(FLOAT64)
    return forward.replace(outputs=outputs, inputs=[], variables=[]) if outputs else None


def _pure(graph: Graph) -> Graph:
    graph = bypass(bypass(graph, Assign), Check)
    return graph.replace(updates={}, checks=[], variables=[], memory=None)


def _counts(node: Node, operands: list[Counts], summaries: Summaries, graph: Graph) -> Counts:
    y, merged = node.outputs[0], frozenset[Tensor | None]().union(*operands)
    if y in summaries.means:
        divisor = node.inputs[1]
        return merged or (frozenset([divisor]) if divisor.op.size_names else _EXAMPLES)
    if isinstance(node.op, Div) and summaries.is_summary(node.inputs[1]):
        totals = summaries.totals_in(node.inputs[1:])
        match [total for total in totals if total not in summaries.of_sizes], totals:
            case [[count], _] if _is_plain(count, summaries) and _is_proportional(
                node.inputs[1], count
            ):
                return frozenset([count])
            case [[], [size]] if isinstance(size.op, DimValue):
                is_batch = {name.text for name in size.op.size_names} <= batch_names(graph.inputs)
                return operands[0] or (_EXAMPLES if is_batch else frozenset([size]))
        return operands[0] | _EXAMPLES
    is_local = summaries.kinds[y] is Kind.LOCAL
    keeps_factors = isinstance(node.op, Mul | Div) or node.op.traits & (Trait.VIEW | Trait.REDUCES)
    # Unless a count divides every term of a sum, it only weights some of them.
    is_partial = is_local and merged and not (keeps_factors or all(operands))
    return merged | _EXAMPLES if is_partial else merged


def _is_proportional(divisor: Tensor, count: Tensor) -> bool:
    """Apart from a guard against zero. A norm, for one, counts nothing."""
    between = upstream([divisor], stop=[count])
    return not any(isinstance(node.op, Smooth | Pow | Square) for node in between)


def _is_plain(count: Tensor, summaries: Summaries) -> bool:
    """Whether it is one number without a gradient, whose terms read no other sum of the batch."""
    if count.size != 1 or count in summaries.differentiated:
        return False
    nodes = upstream([count], operands=value_operands)
    local = (node for node in nodes if summaries.kinds[node.outputs[0]] is Kind.LOCAL)
    read = (x for node in local for x in value_operands(node))
    return not any(summaries.is_summary(x) and x not in summaries.of_sizes for x in read)
