"""Finds the divisors that a shard must take from the whole batch, such as its number of labels.

A mean over some labels is a sum divided by a count, and shards differ in their counts. So the
totals that such a divisor is made of are added up over all shards first, and each shard then
divides by its share of the whole batch's divisor. The shards' weighted mean is the batch's mean.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from enum import Enum, auto

from gradir.autodiff.sweep import depending_on
from gradir.ir import BOOL, Graph, Input, Node, Role, Tensor, Trait, upstream
from gradir.ir.dims import names_in
from gradir.ir.effects import Effect, value_operands
from gradir.ops.arithmetic import Add, Div, Mul, Neg, Pow, Sub
from gradir.ops.creation import DimValue, scalar_value
from gradir.ops.elementwise import Cast, Identity, StopGradient, Where
from gradir.ops.products import MatMul
from gradir.ops.random import SEED
from gradir.ops.reduction import Sum
from gradir.passes.batch_growth import (
    batch_sizes,
    degrees_of,
    is_extreme_over,
    is_proportional,
    selections,
    sums_over,
)

_ADDITIVE = (Add, Sub, Neg, Sum, Cast, Identity, StopGradient, Effect)


class _Kind(Enum):
    SHARED = auto()
    """The same in every shard."""
    TOTAL = auto()
    """The whole batch's value is the sum of the shards'."""
    DERIVED = auto()
    """Computed from totals and shared tensors alone."""
    LOCAL = auto()
    """Anything else, such as a value for each example."""


class Divisors:
    """The tensors of a step that every shard should compute from the whole batch's totals."""

    def __init__(self, step: Graph) -> None:
        self._step, self._batch = step, batch_sizes(step)
        self._given = names_in(dim for x in step.inputs.values() for dim in x.shape)
        first_axes = [x.shape[0] for x in step.inputs.values() if x.ndim]
        self._fixed = next((size for size in first_axes if isinstance(size, int)), 0)
        if self._fixed:
            self._batch.update(name for node in selections(step) for name in node.bound_sizes())
        nodes = upstream(n.outputs[0] for n in step.nodes if n.origin.role is Role.FORWARD)
        self._kinds: dict[Tensor, _Kind] = {}
        self._sums: set[Tensor] = set()
        """The sums over the batch, be they totals or not."""
        self._after_sum: set[Tensor] = set()
        self._growth = degrees_of(nodes, self._batch)
        for node in nodes:
            self._classify(node)
        trained = [w for name, w in step.parameters.items() if name in step.updates]
        self._differentiated = depending_on(trained, nodes)

        self._degrees = degrees_of(nodes, self._batch, self._sums)
        """As `_growth`, but with the sums over a batch of fixed size too."""
        divisors = [d for node in nodes if (d := self._whole_batch_divisor(node)) is not None]
        tests = [y for y, kind in self._kinds.items() if kind is _Kind.DERIVED and y.dtype == BOOL]
        guards = [y for y in tests if self._differentiated.isdisjoint(self._totals_in([y]))]
        guards = guards if divisors else []  # such as `count > 0`
        self.totals = self._totals_in([*divisors, *guards])
        """What to add up over the shards."""
        self.degrees = {y: self._degrees[y] for y in divisors} | dict.fromkeys(guards, 0)
        """The divisors and the tests of totals, each with the power of the share to take."""

    def is_exact(self, y: Tensor) -> bool:
        """False if the output `y` is known not to be linear in its sums over the batch."""
        if self._fixed or y not in self._kinds:
            return True
        if any(is_extreme_over(n, self._batch) for n in upstream([y], operands=value_operands)):
            return False
        ends = self._sums | self.degrees.keys()
        varying = self._sums - self.degrees.keys()
        for node in upstream([y], stop=ends, operands=value_operands):
            if places := {i for i, x in enumerate(value_operands(node)) if x in varying}:
                if not _is_linear(node, places):
                    return False
                varying.update(node.outputs)
        return self._degrees[y] >= 0 and not self._weighs_by_own_totals(y)

    def _weighs_by_own_totals(self, y: Tensor) -> bool:
        """Whether its terms read a count of the shard's own, as weights that balance classes do."""

        def sums_in(tensors: Sequence[Tensor]) -> list[Tensor]:
            nodes = upstream(tensors, stop=self.degrees.keys(), operands=value_operands)
            results = (node.outputs[0] for node in nodes)
            return [x for x in results if x in self._sums and x not in self.degrees]

        inner = sums_in([x for total in sums_in([y]) for x in total.inputs])
        return any(self._kinds[x] is _Kind.TOTAL and x not in self._differentiated for x in inner)

    def _whole_batch_divisor(self, node: Node) -> Tensor | None:
        match node.op, node.inputs:
            case Div(), [_, divisor]:
                pass
            case Pow(), [divisor, exponent] if (scalar_value(exponent) or 0) < 0:
                pass
            case _:
                return None
        if self._fixed == 1 and node.outputs[0].size != 1:  # it may be the example's own
            return None
        is_known = self._is_summary(divisor) and divisor not in self._differentiated
        if not (is_known and divisor.type.is_float):
            return None
        # Dividing by the number of examples is what the shards' weights make up for already.
        return divisor if any(map(self._depends_on_values, self._totals_in([divisor]))) else None

    def _depends_on_values(self, total: Tensor) -> bool:
        return not isinstance(total.op, DimValue) or not total.op.size_names <= self._given

    def _totals_in(self, summaries: Sequence[Tensor]) -> list[Tensor]:
        def operands(node: Node) -> Sequence[Tensor]:
            return node.inputs if self._kinds[node.outputs[0]] is _Kind.DERIVED else ()

        results = (node.outputs[0] for node in upstream(summaries, operands=operands))
        return [y for y in results if self._kinds[y] is _Kind.TOTAL]

    def _is_summary(self, x: Tensor) -> bool:
        kind = self._kinds[x]
        return kind is _Kind.DERIVED or (kind is _Kind.TOTAL and x.type.is_static)

    def _classify(self, node: Node) -> None:
        kind = self._kind(node)
        self._kinds |= dict.fromkeys(node.outputs, kind)
        if node.outputs[0] in self._sums or not self._after_sum.isdisjoint(value_operands(node)):
            self._after_sum.update(node.outputs)

    def _kind(self, node: Node) -> _Kind:
        op, y = node.op, node.outputs[0]
        kinds = {self._kinds[x] for x in node.inputs}
        if isinstance(op, Input):
            return _Kind.LOCAL if y.ndim else _Kind.SHARED
        if isinstance(op, DimValue) and is_proportional(op.dim, self._batch):
            return _Kind.TOTAL
        if self._sums_examples(node):
            self._sums.add(y)
            # A term that a shard computes from sums of its own is not the whole batch's term.
            is_plain = all(x not in self._after_sum and not self._growth[x] for x in node.inputs)
            return _Kind.TOTAL if is_plain else _Kind.LOCAL
        sizes = op.size_names | names_in(dim for result in node.outputs for dim in result.shape)
        if y is self._step.variables.get(SEED) or not self._batch.isdisjoint(sizes):
            return _Kind.LOCAL
        if kinds <= {_Kind.SHARED}:
            return _Kind.SHARED
        if all(self._kinds[x] is _Kind.SHARED or self._is_summary(x) for x in node.inputs):
            return _Kind.DERIVED
        is_additive = isinstance(op, Sum) or Trait.VIEW in op.traits
        return _Kind.TOTAL if kinds == {_Kind.TOTAL} and is_additive else _Kind.LOCAL

    def _sums_examples(self, node: Node) -> bool:
        y = node.outputs[0]
        if sums_over(node, self._batch):
            return self._batch.isdisjoint(names_in(y.shape))
        # A fixed batch axis has no name, but a sum of everything includes it.
        if not (self._fixed and isinstance(node.op, Sum) and y.size == 1):
            return False
        (x,) = node.inputs
        has_batch = 0 in node.op.axes if self._fixed == 1 else x.size != 1
        return has_batch and self._kinds[x] is _Kind.LOCAL


def _is_linear(node: Node, places: Set[int]) -> bool:
    """Whether it is linear in its operands at these places, taken together."""
    match node.op:
        case Mul() | MatMul():
            return len(places) == 1
        case Div():
            return places == {0}
        case Where():
            return 0 not in places
    return isinstance(node.op, _ADDITIVE) or bool(node.op.traits & (Trait.MOVES_DATA | Trait.VIEW))
