"""Finds the tensors that summarise a batch: its sums, and what is computed from them alone.

Each has a degree d: a shard that holds the share s of the examples has, on average, s ** d times
the whole batch's value. So a sum has degree 1, and a mean has degree 0.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import Enum, auto

from gradir.autodiff.sweep import depending_on
from gradir.ir import Dim, Graph, Input, Node, Role, Tensor, Trait, product, upstream
from gradir.ir.dims import names_in
from gradir.ir.effects import Effect, value_operands
from gradir.ops.activation import Relu
from gradir.ops.arithmetic import Abs, Add, Div, Extremum, Mul, Neg, Pow, Square, Sub
from gradir.ops.creation import DimValue, scalar_value
from gradir.ops.elementwise import Cast, Identity, StopGradient, Where
from gradir.ops.products import MatMul
from gradir.ops.random import SEED
from gradir.ops.reduction import Extreme, Sum
from gradir.ops.transcendental import Log, Sqrt
from gradir.passes.batch_axes import BatchAxes
from gradir.passes.batch_growth import is_proportional


class Kind(Enum):
    SHARED = auto()
    """The same in every shard."""
    TOTAL = auto()
    """Linear in sums over the batch, so that the shards' values add up to the whole batch's."""
    DERIVED = auto()
    """Any other function of totals and shared tensors."""
    LOCAL = auto()
    """Anything else, such as a value for each example."""


class Summaries:
    """The kind and the degree of each tensor of a graph's forward pass."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.nodes = upstream(n.outputs[0] for n in graph.nodes if n.origin.role is Role.FORWARD)
        self.axes = BatchAxes(graph, self.nodes)
        trained = [w for name, w in graph.parameters.items() if name in graph.updates]
        self.differentiated = depending_on(trained or list(graph.parameters.values()), self.nodes)
        self._given = names_in(dim for x in graph.inputs.values() for dim in x.shape)
        # In a network that takes one example at a time, a sum of everything is that example's.
        self._within_example = self._network() if self.axes.fixed == 1 else set()
        self._kept_local: set[Tensor] = set()
        self._classify()
        while fed_back := self._fed_back():
            self._kept_local |= fed_back
            self._classify()

    def is_summary(self, x: Tensor) -> bool:
        return self.kinds[x] in (Kind.TOTAL, Kind.DERIVED)

    def totals_in(self, summaries: Iterable[Tensor]) -> list[Tensor]:
        """The totals that they are computed from."""

        def operands(node: Node) -> Sequence[Tensor]:
            return value_operands(node) if self.kinds[node.outputs[0]] is Kind.DERIVED else ()

        results = (node.outputs[0] for node in upstream(summaries, operands=operands))
        return [y for y in results if self.kinds[y] is Kind.TOTAL]

    def _network(self) -> set[Node]:
        """The nodes up to the last that combines the examples with parameters."""
        weights, examples = set(self._graph.parameters.values()), set[Tensor]()
        layers: list[Tensor] = []
        for node in self.nodes:
            reads_weights = not weights.isdisjoint(node.inputs)
            if (isinstance(node.op, Input) and node.outputs[0].ndim) or examples & {*node.inputs}:
                examples.update(node.outputs)
                is_layer = Trait.CONTRACTS in node.op.traits or self.axes.of(node.outputs[0])
                layers += node.outputs if reads_weights and is_layer else ()
            elif reads_weights:
                weights.update(node.outputs)
        return set(upstream(layers))

    def _fed_back(self) -> set[Tensor]:
        """The totals behind statistics that the examples read again, and that have a gradient.

        That gradient would be a further sum over all shards, so each shard keeps its own.
        """
        local = (node for node in self.nodes if self.kinds[node.outputs[0]] is Kind.LOCAL)
        read = {x for node in local for x in value_operands(node) if self.is_summary(x)}
        totals = self.totals_in(read & self.differentiated)
        return self.differentiated.intersection(totals)

    def _classify(self) -> None:
        self.kinds: dict[Tensor, Kind] = {}
        self.degrees: dict[Tensor, float] = {}
        self.of_sizes: set[Tensor] = set()
        """The summaries that follow from the inputs' sizes, whatever the values."""
        self.means: set[Tensor] = set()
        """The totals that are sums over a fixed batch, divided by their number of terms."""
        self.uneven: set[Tensor] = set()
        """The results that do not scale by a power of the share when their operands do."""
        self.inexact: set[Tensor] = set()
        """The results whose value or gradient no totals can make the whole batch's."""
        self._terms: dict[Tensor, Tensor] = {}
        """For a plain sum over the batch, what it adds up."""
        for node in self.nodes:
            y, operands = node.outputs[0], value_operands(node)
            is_sum = self._is_sum(node)
            is_mean = self._is_fixed_mean(node)
            kind = Kind.TOTAL if is_sum or is_mean else self._kind(node)
            self.kinds |= dict.fromkeys(node.outputs, kind)
            degree, is_even = self._degree(node)
            self.degrees |= dict.fromkeys(node.outputs, degree + is_sum - is_mean)
            if is_mean:
                self.means.add(y)
            if not is_even:
                self.uneven.update(node.outputs)
            if kind is Kind.TOTAL and not (is_sum or is_mean or self._is_linear_in_totals(node)):
                self.kinds[y] = Kind.DERIVED
            if y in self._kept_local:
                self.kinds[y] = Kind.LOCAL
            if self._is_inexact(node):
                self.inexact.update(node.outputs)
            if self.is_summary(y) and self._follows_from_sizes(node):
                self.of_sizes.update(node.outputs)
            if is_sum:
                self._terms[y] = operands[0]
            elif self._keeps_terms(node) and operands[0] in self._terms:
                self._terms[y] = self._terms[operands[0]]

    def _keeps_terms(self, node: Node) -> bool:
        # For one example, the mean of a sum over the batch would look like the batch's mean.
        return _only_adds_up(node) and not (self.axes.fixed == 1 and isinstance(node.op, Sum))

    def _is_sum(self, node: Node) -> bool:
        if node in self._within_example or not self.axes.is_summed_by(node):
            return False
        return any(self.kinds[x] is Kind.LOCAL for x in node.inputs)

    def _is_fixed_mean(self, node: Node) -> bool:
        """A fixed batch's size is a plain number, which is recognised by its value."""
        if not (self.axes.fixed and isinstance(node.op, Div | Mul)):
            return False
        total, count = node.inputs
        if isinstance(node.op, Mul) and self.kinds[total] is Kind.SHARED:
            total, count = count, total
        if (self.kinds[total], self.kinds[count]) != (Kind.TOTAL, Kind.SHARED):
            return False
        terms, number = self._terms.get(total), _number(count)
        if terms is None or not self.axes.names.isdisjoint(names_in(terms.shape)):
            return self.degrees[total] == 1 and self.axes.fixed > 1 and number == self.axes.fixed
        if isinstance(node.op, Mul):
            number = round(1 / number, 2) if isinstance(number, float) and number else None
        elif number is None:  # such as the sum of constant weights
            sums = (n for n in upstream([count]) if isinstance(n.op, Sum))
            return any(n.inputs[0].shape == terms.shape for n in sums)
        counts = [product(terms.shape)] + [self.axes.fixed * total.size] * (self.axes.fixed > 1)
        return number is not None and _times(number, total.size) in counts

    def _kind(self, node: Node) -> Kind:
        """TOTAL stands for any summary here."""
        op, y = node.op, node.outputs[0]
        if isinstance(op, Input):
            return Kind.LOCAL if y.ndim else Kind.SHARED
        if isinstance(op, DimValue) and is_proportional(op.dim, self.axes.names):
            return Kind.TOTAL
        sizes = op.size_names | names_in(dim for result in node.outputs for dim in result.shape)
        if y is self._graph.variables.get(SEED) or not self.axes.names.isdisjoint(sizes):
            return Kind.LOCAL
        kinds = {self.kinds[x] for x in value_operands(node)}
        if kinds <= {Kind.SHARED}:
            return Kind.SHARED
        if Kind.LOCAL in kinds:
            return Kind.LOCAL
        return Kind.TOTAL if len(node.outputs) == 1 else Kind.DERIVED

    def _is_linear_in_totals(self, node: Node) -> bool:
        kinds = [self.kinds[x] for x in value_operands(node)]
        places = {i for i, kind in enumerate(kinds) if kind is Kind.TOTAL}
        is_even = node.outputs[0] not in self.uneven
        return not kinds or (Kind.DERIVED not in kinds and is_even and is_linear(node, places))

    def _follows_from_sizes(self, node: Node) -> bool:
        if isinstance(node.op, DimValue):
            return node.op.size_names <= self._given
        return all(x in self.of_sizes or self.kinds[x] is Kind.SHARED for x in value_operands(node))

    def _degree(self, node: Node) -> tuple[float, bool]:
        """That of the result, or of each term of a sum, and whether the node scales evenly."""
        op, y, operands = node.op, node.outputs[0], value_operands(node)
        is_local = self.kinds[y] is Kind.LOCAL
        if isinstance(op, DimValue):
            return self.kinds[y] is Kind.TOTAL, True
        # Among the examples, an integer size only serves to compute indices.
        degrees = [
            0 if is_local and not x.type.is_float and self._is_size(x) else self.degrees[x]
            for x in operands
        ]
        if not any(degrees):
            return 0, True
        if is_local and not all(x.type.is_float for x in operands if self.degrees[x]):
            return 0, False
        match op:
            case Mul() | MatMul():
                return sum(degrees), True
            case Div() if y.type.is_float:
                return degrees[0] - degrees[1], True
            case Pow() if (exponent := scalar_value(operands[1])) is not None:
                return degrees[0] * exponent, True
            case Square() | Sqrt():
                return degrees[0] * (2 if isinstance(op, Square) else 0.5), True
        if not _is_piecewise_linear(node):
            return 0, False
        # Conditions and indices only choose among the values, and 0 has any degree.
        values = [x for x in operands if x.dtype == y.dtype or isinstance(op, Cast)]
        values = [x for x in values if scalar_value(x) != 0]
        varying = [x for x in values if self.kinds[x] is not Kind.SHARED]
        leading = [x for x in varying if x in self.differentiated] or varying
        degree = max((self.degrees[x] for x in leading), default=0)
        return degree, all(self.degrees[x] == degree for x in values)

    def _is_size(self, x: Tensor) -> bool:
        return x in self.of_sizes or isinstance(x.op, DimValue)

    def _is_inexact(self, node: Node) -> bool:
        y = node.outputs[0]
        if y in self._kept_local:
            return True
        if self.kinds[y] is Kind.LOCAL:
            is_mixed = node not in self._within_example and self.axes.is_mixed_by(node)
            return is_mixed or y in self.uneven
        if y not in self.uneven or y not in self.differentiated or isinstance(node.op, Log):
            return False
        # The backward pass reads scaled values, and takes the slope from them.
        moving = (x for x in value_operands(node) if x in self.differentiated)
        is_slope_right = all(self.degrees[x] == self.degrees[y] for x in moving)
        return not (is_slope_right and _is_piecewise_linear(node))


def is_linear(node: Node, places: set[int]) -> bool:
    """Whether it is linear in its operands at these places, taken together, up to a constant."""
    match node.op:
        case Mul() | MatMul():
            return len(places) <= 1
        case Div():
            return places <= {0} and node.outputs[0].type.is_float
        case Where():
            return 0 not in places
        case Add() | Sub() | Neg():
            return True
    moves = Trait.MOVES_DATA in node.op.traits
    is_moved = moves and all(node.inputs[i].dtype == node.outputs[0].dtype for i in places)
    return is_moved or _only_adds_up(node)


def _only_adds_up(node: Node) -> bool:
    """Whether the sum of its result's elements is that of its first operand's."""
    if isinstance(node.op, Cast):
        return node.outputs[0].type.is_float
    return (
        isinstance(node.op, Sum | Identity | StopGradient | Effect) or Trait.VIEW in node.op.traits
    )


def _is_piecewise_linear(node: Node) -> bool:
    kinds = Add | Sub | Neg | Where | Abs | Relu | Extremum | Extreme
    return isinstance(node.op, kinds) or Trait.MOVES_DATA in node.op.traits or _only_adds_up(node)


def _number(x: Tensor) -> Dim | float | None:
    """The value of a scalar that is a constant or a size."""
    while isinstance(x.op, Cast) or Trait.VIEW in x.op.traits:
        x = x.inputs[0]
    return x.op.dim if isinstance(x.op, DimValue) else scalar_value(x)


def _times(number: Dim | float, size: Dim) -> Dim | None:
    if isinstance(number, float):
        return int(number) * size if number.is_integer() else None
    return number * size
