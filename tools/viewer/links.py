"""The arrows of each block: between its children, and to the ports on its border."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import networkx as nx

from gradir.ir import Role
from gradir.tools.viewer.blocks import Block, Item
from gradir.tools.viewer.scene import Change, Kind, Operand, Scene

_LARGEST_FAN = 3
_MOST_READING_BLOCKS = 64
_MOST_UPDATED_BLOCKS = 2


@dataclass(eq=False)
class Link:
    """All tensors of one role that pass from an item to its sibling."""

    source: Item
    target: Item
    role: Role
    upward: bool = False
    """Gradients flow up the page, beside the forward nodes that they belong to."""


class Port(NamedTuple):
    """Where a link enters or leaves a block within its target or source."""

    link: Link
    is_entry: bool

    @property
    def is_on_top(self) -> bool:
        return self.is_entry != self.link.upward

    @property
    def far_end(self) -> Item:
        return self.link.source if self.is_entry else self.link.target


@dataclass(eq=False)
class Arrow:
    """The piece of a link that is drawn in one block."""

    link: Link
    tail: Item | Port
    head: Item | Port
    tensors: dict[Operand, str] = field(default_factory=dict)
    reader_roles: set[Role] = field(default_factory=set)
    is_removed: bool = True
    more_targets: int = 0
    """How many later blocks read the same, with no arrows of their own."""

    @property
    def is_whole(self) -> bool:
        return not isinstance(self.tail, Port) and not isinstance(self.head, Port)

    @property
    def is_saved(self) -> bool:
        """Whether it only carries forward values to the backward pass."""
        return self.link.role is Role.FORWARD and Role.FORWARD not in self.reader_roles

    @property
    def label(self) -> str:
        """Of several types, the one with the most axes."""
        if self.more_targets:
            return f"also to {self.more_targets} later blocks"
        first, *others = sorted(self.tensors.values(), key=lambda type: -type.count(","))
        return f"{first} +{len(others)}" if others else first


def find_arrows(scene: Scene, root: Block) -> dict[Block, list[Arrow]]:
    lineages = _lineages(root)
    links: dict[tuple[Item, Item, Role], Link] = {}
    arrows: dict[Block, dict[tuple[Link, object, object], Arrow]] = {b: {} for b in root.blocks()}
    for operand, reader in _drawn_edges(scene, lineages):
        start, end = lineages[operand.vertex], lineages[reader]
        producer, consumer = scene.vertices[operand.vertex], scene.vertices[reader]
        depth = next(d for d, (a, b) in enumerate(zip(start, end, strict=False)) if a != b)
        key = (start[depth], end[depth], producer.role)
        link = links.get(key) or links.setdefault(key, Link(*key))
        if producer.role is Role.GRADIENT and consumer.role in (Role.GRADIENT, Role.RECOMPUTE):
            link.upward = True
        pieces: list[tuple[Item, Item | Port, Item | Port]]
        pieces = [(start[depth - 1], link.source, link.target)]
        pieces += [
            (start[d - 1], start[d], Port(link, False)) for d in range(depth + 1, len(start))
        ]
        pieces += [(end[d - 1], Port(link, True), end[d]) for d in range(depth + 1, len(end))]
        for block, tail, head in pieces:
            assert isinstance(block, Block)
            known, ends = arrows[block], (link, tail, head)
            arrow = known.get(ends) or known.setdefault(ends, Arrow(*ends))
            arrow.tensors[operand] = scene.type_of(operand)
            arrow.reader_roles.add(consumer.role)
            arrow.is_removed &= Change.REMOVED in (producer.change, consumer.change)
    for (source, target, role), link in links.items():
        link.upward |= role is not Role.FORWARD and (target, source, Role.FORWARD) in links
    for block, found in arrows.items():
        if any(isinstance(child, Block) for child in block.children):
            _break_cycles([a.link for a in found.values() if a.is_whole])
    return {block: _without_fans(list(found.values())) for block, found in arrows.items()}


def _without_fans(arrows: list[Arrow]) -> list[Arrow]:
    """Of a value that many layers read in turn, such as a mask, only the first arrow is drawn."""
    forward = [a for a in arrows if a.is_whole and a.link.role is Role.FORWARD and not a.is_saved]
    fans: dict[frozenset[Operand], list[Arrow]] = defaultdict(list)
    for arrow in forward:
        if isinstance(arrow.head, Block):
            fans[frozenset(arrow.tensors)].append(arrow)
    dropped: list[Arrow] = []
    for first, *others in (fan for fan in fans.values() if len(fan) > _LARGEST_FAN):
        later = nx.descendants(nx.DiGraph([(a.tail, a.head) for a in forward]), first.head)
        if all(arrow.head in later for arrow in others):
            first.more_targets = len(others)
            dropped += others
    return [arrow for arrow in arrows if arrow not in dropped]


def _break_cycles(links: list[Link]) -> None:
    """Blocks may feed each other. Graphviz would turn a link round itself, but not its ports."""
    downward: nx.DiGraph[Item] = nx.DiGraph()
    for link in sorted(links, key=lambda link: link.role is not Role.FORWARD):
        upper, lower = (link.target, link.source) if link.upward else (link.source, link.target)
        if upper in downward and lower in downward and nx.has_path(downward, lower, upper):
            link.upward, upper, lower = not link.upward, lower, upper
        downward.add_edge(upper, lower)


def _lineages(root: Block) -> dict[Item, tuple[Item, ...]]:
    """For each item: the root, the blocks down to it, and itself."""
    lineages: dict[Item, tuple[Item, ...]] = {root: (root,)}
    for block in root.blocks():
        lineages |= {child: (*lineages[block], child) for child in block.children}
    return lineages


def _drawn_edges(
    scene: Scene, lineages: dict[Item, tuple[Item, ...]]
) -> Iterator[tuple[Operand, int]]:
    """A value that every layer reads, such as the step count, would bury the picture in arrows.

    So would all that a fence waits for. The page draws those when one of their ends is selected.
    """
    reading: dict[int, set[Item]] = defaultdict(set)
    edges = [
        (operand, reader)
        for reader, vertex in enumerate(scene.vertices)
        for operand in vertex.operands[: 1 if vertex.is_fence else None]
        if scene.vertices[operand.vertex].kind is not Kind.CONSTANT and operand.vertex != reader
    ]
    for operand, reader in edges:
        reading[operand.vertex].add(lineages[reader][-2])
    for operand, reader in edges:
        is_update = scene.vertices[operand.vertex].role is Role.UPDATE
        limit = _MOST_UPDATED_BLOCKS if is_update else _MOST_READING_BLOCKS
        is_local = lineages[operand.vertex][-2] is lineages[reader][-2]
        if is_local or len(reading[operand.vertex]) <= limit:
            yield operand, reader
