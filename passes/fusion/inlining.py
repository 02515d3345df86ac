"""Fusion's first step: which tensors are computed once, and which again in each reader."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from itertools import accumulate, groupby
from operator import itemgetter
from typing import TypeAlias

from gradir.ir import FLOAT32, Constant, Dim, Graph, Node, Tensor, Trait, product
from gradir.ir.spans import common_divisor, estimate
from gradir.ops.elementwise import Cast
from gradir.ops.kernel import Materialize
from gradir.ops.shape import Broadcast
from gradir.passes.fusion.rules import Kind

Access: TypeAlias = Dim | None
"""How a source is read: element i reads element i // access. None stands for any other way."""

_MOST_INLINED, _MOST_RECOMPUTED = 96, 28
"""Of the ops behind one element, if it has one reader and if it has several."""
_DEEPEST = 64
"""The longest chain of inlined ops, free ones too. Code generation recurses along it."""
_SMALL = 4
"""A source with this many times fewer elements than its reader costs nothing to read again."""


@dataclass
class Recipe:
    """How a tensor follows from *sources*: tensors that are in memory or in a nest's registers."""

    sources: dict[Tensor, Access] = field(default_factory=dict)
    cost: int = 0
    """The arithmetic ops behind one element."""
    depth: int = 0
    """The longest chain of ops behind one element."""
    is_cheap: bool = True
    run: Dim = 0
    """The length of the aligned runs of elements along which every source has a constant stride."""
    not_before: int = -1
    """The position of the last fence behind it."""
    private: list[Tensor] = field(default_factory=list)
    """The sources that a nest computes for this tensor alone."""


class Inlining:
    """Chooses the members: the tensors that some nest computes exactly once.

    The rest are *inlined*. That is right for a value with one reader, and for a cheap one whose
    readers then move no more bytes, and keep no more alive, than if it were stored.
    """

    def __init__(self, graph: Graph, kinds: Mapping[Node, Kind]) -> None:
        self._kinds, self._results = kinds, set(graph.results)
        self._position = {node: position for position, node in enumerate(graph.nodes)}
        heavy = (kinds[n] not in (Kind.POINTWISE, Kind.REDUCTION) and bool(n.inputs) for n in kinds)
        self.heavy_before = list(accumulate(heavy, initial=0))
        """For each position, the number of anchors and external nodes before it."""
        self._readers: dict[Tensor, list[Node]] = {}
        self._ends: dict[Tensor, set[Hashable]] = {}
        for node in reversed(graph.nodes):
            for y in node.outputs:
                self._find_readers(y, graph.consumers[y])
        self._last_read = {
            y: max(map(self._position.__getitem__, readers), default=0)
            for y, readers in self._readers.items()
        }
        self.recipes: dict[Tensor, Recipe] = {}
        self.members: dict[Tensor, None] = {}
        for node in graph.nodes:
            if kinds[node] is not Kind.EXTERNAL:
                self._visit(node)

    def is_inlined(self, tensor: Tensor) -> bool:
        """A constant of one element becomes a literal."""
        if isinstance(tensor.op, Constant):
            return tensor.size == 1
        return tensor in self.recipes and tensor not in self.members

    def _is_view(self, node: Node) -> bool:
        return self._kinds[node] is Kind.POINTWISE and Trait.VIEW in node.op.traits

    def _find_readers(self, tensor: Tensor, consumers: Sequence[Node]) -> None:
        """Views are looked through. The ends estimate the kernels in which the value is needed."""
        readers: dict[Node, None] = {}
        for node in consumers:
            if self._is_view(node):
                readers |= dict.fromkeys(self._readers[node.outputs[0]])
                if node.outputs[0] in self._results:
                    self._results.add(tensor)
            else:
                readers[node] = None
        self._readers[tensor] = list(readers)
        self._ends[tensor] = {self._end(node) for node in readers}

    def _end(self, node: Node) -> Hashable:
        y = node.outputs[0]
        if self._kinds[node] is Kind.REDUCTION:
            return node.inputs[0].shape, y.shape
        if self._kinds[node] is Kind.POINTWISE and y not in self._results:
            return next(iter(self._ends[y])) if len(self._ends[y]) == 1 else node
        return node

    def _visit(self, node: Node) -> None:
        (y,) = node.outputs
        recipe = self.recipes[y] = self._recipe(node)
        if self._kinds[node] is not Kind.POINTWISE or self._is_stored(y, recipe):
            self.members[y] = None
        else:
            for source in recipe.sources:
                self._last_read[source] = max(self._last_read[source], self._last_read[y])

    def _recipe(self, node: Node) -> Recipe:
        op, y = node.op, node.outputs[0]
        is_reduction = self._kinds[node] is Kind.REDUCTION
        recipe = Recipe(
            is_cheap=Trait.CHEAP in op.traits,
            run=(node.inputs[0] if is_reduction else y).size,
            not_before=self._position[node] if Trait.ORDERS in op.traits else -1,
        )
        for x in dict.fromkeys(node.inputs):
            access, run = (1, recipe.run) if is_reduction else _access(node, x)
            inner = self._as_operand(x)
            for source, further in inner.sources.items():
                composed = access * further if access and further else None
                is_known = recipe.sources.get(source, composed) == composed
                recipe.sources[source] = composed if is_known else None
            recipe.cost += inner.cost * op.reads
            recipe.depth = max(recipe.depth, inner.depth + 1)
            recipe.is_cheap &= inner.is_cheap
            recipe.run = reduce(common_divisor, [recipe.run, run, inner.run if access == 1 else 0])
            recipe.not_before = max(recipe.not_before, inner.not_before)
            if access == 1 and len(self._readers[x]) == 1 and x not in self._results:
                recipe.private += inner.private
        is_free = op.traits & (Trait.MOVES_DATA | Trait.VIEW) and len(node.inputs) == 1
        is_free = is_free or _widens_half(y)
        # A long chain of index maps is not free to compile, nor to address.
        recipe.cost += op.reads if not is_free or _ends_long_chain(y) else 0
        return recipe

    def _as_operand(self, x: Tensor) -> Recipe:
        if self.is_inlined(x):
            return self.recipes.get(x, Recipe())
        is_open = x in self.members and self._kinds[x.node] is not Kind.CLOSED_ANCHOR
        return Recipe({x: 1}, private=[x] if is_open else [])

    def _is_stored(self, y: Tensor, recipe: Recipe) -> bool:
        if self._is_view(y.node):  # its operand has been judged by the same readers
            return False
        readers, size = self._readers[y], estimate(y.size)
        kinds = {self._kinds[node] for node in readers}
        if y in self._results or Kind.EXTERNAL in kinds or isinstance(y.op, Materialize):
            return True
        is_too_long = recipe.cost > _MOST_INLINED or recipe.depth >= _DEEPEST
        if is_too_long or self._keeps_more_alive(y, recipe):
            return True
        if not recipe.cost:
            return False
        if any(
            self._kinds[node] is Kind.POINTWISE
            and estimate(node.outputs[0].size) * node.op.reads >= 2 * size
            for node in readers
        ):
            return True
        ends = len(self._ends[y])
        if ends == 1 and Kind.ANCHOR not in kinds:
            return False
        if not recipe.is_cheap or recipe.cost > _MOST_RECOMPUTED:
            return True
        if any(x.dtype.itemsize >= y.dtype.itemsize for x in recipe.private):
            return True  # it takes the place of a tensor that would be stored otherwise
        read = sum(
            min(estimate(x.size), size) for x in recipe.sources if estimate(x.size) * _SMALL > size
        )
        return read > size * (2 if ends <= 2 else 1)

    def _keeps_more_alive(self, y: Tensor, recipe: Recipe) -> bool:
        """Whether, across other kernels, its sources would take more memory than it does."""
        end = self._last_read[y]
        if self.heavy_before[end] <= self.heavy_before[self._position[y.node]]:
            return False
        held = (x for x in recipe.sources if x.inputs and self._last_read[x] < end)
        return sum(map(byte_size, held)) > 1.5 * byte_size(y)


def byte_size(tensor: Tensor) -> int:
    return estimate(tensor.size) * tensor.dtype.itemsize


def _widens_half(y: Tensor) -> bool:
    """A register holds a half as float32 anyway."""
    return isinstance(y.op, Cast) and y.dtype == FLOAT32 and y.inputs[0].type.is_half


def _ends_long_chain(y: Tensor) -> bool:
    """Whether `y` is the fourth in a row of index maps."""
    for _ in range(3):
        if not y.inputs or not y.op.traits & (Trait.MOVES_DATA | Trait.VIEW):
            return False
        y = y.inputs[0]
    return Trait.MOVES_DATA in y.op.traits


def _access(node: Node, x: Tensor) -> tuple[Access, Dim]:
    """How `node` reads `x`, and the run of its result along which that has a constant stride."""
    y = node.outputs[0]
    size = y.size
    if Trait.VIEW in node.op.traits:
        return 1, size
    shape = (1,) * (y.ndim - x.ndim) + x.shape
    is_certain = isinstance(node.op, Broadcast) and all(
        own in (1, n) for n, own in zip(y.shape, shape, strict=True)
    )
    if Trait.ELEMENTWISE not in node.op.traits and not is_certain:
        return None, next((n for n in reversed(y.shape) if n != 1), 1)
    axes = [(own == n, n) for n, own in zip(y.shape, shape, strict=True) if n != 1]
    blocks = [(read, product(n for _, n in run)) for read, run in groupby(axes, itemgetter(0))]
    match blocks:
        case [] | [(True, _)]:
            return 1, size
        case [(False, repeats)] | [(True, _), (False, repeats)]:
            return repeats, repeats
    return None, blocks[-1][1]
