"""Fusion's second step: gathers members into groups, each of which becomes one loop nest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from gradir.ir import Dim, Graph, Node, Tensor, Trait, product
from gradir.ir.spans import common_divisor, estimate
from gradir.passes.fusion.inlining import Inlining, Recipe, byte_size
from gradir.passes.fusion.nests import Domain, Level
from gradir.passes.fusion.rules import FusionRules, Kind

Time: TypeAlias = tuple[int, ...]
"""A position in the schedule. A longer tuple comes just after the one that it extends."""

_MOST_COST = 600
_MOST_SOURCES, _MOST_MEMBERS = 64, 48
_LONGEST_LONE_ROW = 4096
"""A longer one is reduced by several tasks."""
_MOST_OVERTAKEN = 3
"""How many products a large tensor may be computed ahead of its place in the schedule."""
_NEIGHBOURS = 3


@dataclass(eq=False)
class Group:
    """A nest in the making. Its columns and groups stay open until a member needs a value."""

    size: Dim
    time: Time
    anchor: Kind | None = None
    columns: Dim | None = None
    groups: Dim | None = None
    run: Dim = 0
    cost: int = 0
    members: dict[Tensor, Level] = field(default_factory=dict)
    sources: dict[Tensor, None] = field(default_factory=dict)
    """What it reads from memory."""
    is_read: bool = False
    """Whether anything outside reads it so far. Until then it may be put off."""

    @property
    def levels(self) -> set[Level]:
        return set(self.members.values())

    def has_room_for(self, other: Group) -> bool:
        members = len(self.members) + len(other.members)
        return members <= _MOST_MEMBERS and self.cost + other.cost <= _MOST_COST

    @property
    def domain(self) -> Domain[Dim]:
        columns, groups = self.columns or self.run, self.groups or 1
        return Domain(groups, self.size // columns // groups, columns)


class Grouping:
    """Each member joins a group that it reads, or that reads the same data, if it fits there.

    The schedule is kept, except that the member may run earlier, or the group later.
    """

    def __init__(
        self, graph: Graph, kinds: Mapping[Node, Kind], inlining: Inlining, rules: FusionRules
    ) -> None:
        self._kinds, self._inlining, self._rules = kinds, inlining, rules
        self._results = set(graph.results)
        self.group_of: dict[Tensor, Group] = {}
        self._external_times: dict[Node, Time] = {}
        self._reading: dict[Tensor, list[Group]] = defaultdict(list)
        self._last_fence = -1
        for position, node in enumerate(graph.nodes):
            if Trait.ORDERS in node.op.traits:
                self._last_fence = position
            if kinds[node] is Kind.EXTERNAL:
                is_leaf = not node.inputs and not node.op.size_names and not node.op.bodies
                self._external_times[node] = (-1,) if is_leaf else (position,)
                self._mark_read(self.sources_of(node))
            elif node.outputs[0] in inlining.members:
                self._place(node.outputs[0], position)

    def units(self) -> list[Group | Node]:
        """The groups and the external nodes, in the order in which they run."""
        times: dict[Group | Node, Time] = {group: group.time for group in self.group_of.values()}
        times.update(self._external_times.items())
        return sorted(times, key=times.__getitem__)

    def sources_of(self, external: Node) -> list[Tensor]:
        """What an external node reads, directly or through views."""
        recipes, is_inlined = self._inlining.recipes, self._inlining.is_inlined
        return [
            source
            for x in external.inputs
            for source in (recipes[x].sources if x in recipes and is_inlined(x) else [x])
        ]

    def _place(self, y: Tensor, position: int) -> None:
        recipe, kind = self._inlining.recipes[y], self._kinds[y.node]
        if kind in (Kind.POINTWISE, Kind.REDUCTION):
            self._merge_producers(recipe)
            for group in self._candidates(y, recipe):
                level = self._level_in(group, y, recipe)
                if level and (time := self._time_together(group, y, recipe, position)):
                    group.time = time
                    return self._add(group, y, level)
        group = Group(_domain_size(y), self._start(y, recipe, position))
        if kind in (Kind.ANCHOR, Kind.CLOSED_ANCHOR):
            group.anchor, group.columns, group.groups = kind, y.shape[-1], 1
        return self._add(group, y, _own_level(y, group) or Level.TOTAL)

    def _producers(self, recipe: Recipe) -> list[Group]:
        return _latest_first(self.group_of[x] for x in recipe.sources if x in self.group_of)

    def _merge_producers(self, recipe: Recipe) -> None:
        """Two reductions of the same rows begin apart, and meet only in their common reader."""
        groups = [group for group in self._producers(recipe) if Level.ROW in group.levels]
        for other in groups[1:]:
            last = groups[0]
            is_alike = other.size == last.size and other.columns == last.columns
            is_plain = other.levels <= {Level.ELEMENT, Level.ROW}
            if (
                is_alike
                and is_plain
                and self._may_wait(other, last.time[0])
                and last.has_room_for(other)
            ):
                for y, level in other.members.items():
                    self._add(last, y, level)
                other.size, other.members = 0, {}  # so that nothing joins what is left of it

    def _may_wait(self, group: Group, position: int) -> bool:
        is_free = not group.is_read and self._last_fence < group.time[0]
        return is_free and self._is_near(group, position)

    def _is_near(self, group: Group, position: int) -> bool:
        heavy = self._inlining.heavy_before
        return heavy[position] - heavy[max(group.time[0], 0) + 1] <= _MOST_OVERTAKEN

    def _candidates(self, y: Tensor, recipe: Recipe) -> list[Group]:
        large = (x for x in recipe.sources if x.size == _domain_size(y))
        neighbours = [group for x in large for group in self._reading[x][-_NEIGHBOURS:]]
        return list(dict.fromkeys(self._producers(recipe) + _latest_first(neighbours)))

    def _level_in(self, group: Group, y: Tensor, recipe: Recipe) -> Level | None:
        """The level at which `y` could be a member, given how it reads the other members."""
        is_full = len(group.sources) >= _MOST_SOURCES or len(group.members) >= _MOST_MEMBERS
        if group.anchor is Kind.CLOSED_ANCHOR or is_full or group.cost + recipe.cost > _MOST_COST:
            return None
        reads = {(group.members[x], a) for x, a in recipe.sources.items() if x in group.members}
        elementwise = {(Level.ELEMENT, 1), (Level.ROW, group.columns)}
        if _domain_size(y) == group.size and reads <= elementwise:
            level = _own_level(y, group)
            is_mixed = {Level.ROW, Level.COLUMN} <= {level, *group.levels}
            return None if is_mixed and not self._rules.mixes_reductions else level
        if self._kinds[y.node] is Kind.POINTWISE and len(reads) == 1:
            ((level, access),) = reads
            return level if access == 1 and level is not Level.ELEMENT else None
        return None

    def _time_together(self, group: Group, y: Tensor, recipe: Recipe, position: int) -> Time | None:
        """When the group would run with `y` in it, if it can."""
        ready = self._ready((x for x in recipe.sources if x not in group.members), recipe)
        is_small = byte_size(y) <= self._rules.packed_bytes or y in self._results
        if ready < group.time and (is_small or self._is_near(group, position)):
            return group.time
        return (position,) if self._may_wait(group, position) else None

    def _start(self, y: Tensor, recipe: Recipe, position: int) -> Time:
        """Scalars, and small functions of the weights, come first, so nothing has to await them."""
        from_leaves = not any(x.inputs for x in recipe.sources)
        is_small = byte_size(y) <= self._rules.packed_bytes and y not in self._results
        is_pointwise = self._kinds[y.node] is Kind.POINTWISE
        if is_pointwise and (y.size == 1 or (from_leaves and is_small)):
            return (*self._ready(recipe.sources, recipe), position)
        return (position,)

    def _ready(self, sources: Iterable[Tensor], recipe: Recipe) -> Time:
        times = (
            self.group_of[x].time if x in self.group_of else self._external_times[x.node]
            for x in sources
        )
        return max([(recipe.not_before,), *times])

    def _add(self, group: Group, y: Tensor, level: Level) -> None:
        recipe = self._inlining.recipes[y]
        if self._kinds[y.node] is Kind.REDUCTION and level is not Level.TOTAL:
            outer, reduced, inner = _reduction_sizes(y)
            group.columns = reduced if level is Level.ROW else inner
            group.groups = group.groups if level is Level.ROW else outer
        if _domain_size(y) == group.size:
            group.run = common_divisor(group.run, recipe.run)
        outside = [x for x in recipe.sources if x not in group.members]
        self._mark_read(outside)
        for source in outside:
            if source not in group.sources:
                group.sources[source] = None
                self._reading[source].append(group)
        group.members[y], self.group_of[y] = level, group
        group.cost += recipe.cost

    def _mark_read(self, tensors: Iterable[Tensor]) -> None:
        for x in tensors:
            if x in self.group_of:
                self.group_of[x].is_read = True


def _latest_first(groups: Iterable[Group]) -> list[Group]:
    return sorted(dict.fromkeys(groups), key=lambda group: group.time, reverse=True)


def _domain_size(y: Tensor) -> Dim:
    return (y.inputs[0] if Trait.REDUCES in y.op.traits else y).size


def _own_level(y: Tensor, group: Group) -> Level | None:
    """The level of a tensor that visits each element of the group's domain, if its rows fit."""
    if Trait.REDUCES not in y.op.traits:
        return Level.ELEMENT
    outer, reduced, inner = _reduction_sizes(y)
    if inner != 1:
        fits = group.columns in (None, inner) and group.groups in (None, outer)
        return Level.COLUMN if fits else None
    if group.columns in (None, reduced) and not group.anchor:
        return Level.ROW if outer != 1 or estimate(reduced) <= _LONGEST_LONE_ROW else Level.TOTAL
    return Level.TOTAL if outer == 1 else None


def _reduction_sizes(y: Tensor) -> tuple[Dim, Dim, Dim]:
    """The number of elements before, along and after the reduced axes, which are adjacent."""
    sizes = list(zip(y.inputs[0].shape, y.shape, strict=True))
    first = next((axis for axis, (old, new) in enumerate(sizes) if old != new), len(sizes))
    outer, inner = (product(new for _, new in part) for part in (sizes[:first], sizes[first:]))
    return outer, product(old for old, new in sizes if old != new), inner
