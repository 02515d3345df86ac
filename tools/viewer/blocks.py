"""The tree of blocks over a scene. No block holds more than a screen can show."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from gradir.ir import Role
from gradir.tools.viewer.placement import FEW_TERMINALS, Grouping, Level, place_vertices
from gradir.tools.viewer.scene import Kind, Scene

_MOST_CHILDREN = 48
_MOST_PARTS = 10
_SMALLEST_PART = 20


@dataclass(eq=False)
class Block:
    grouping: Grouping
    label: str
    children: list[Item] = field(default_factory=list)

    def blocks(self) -> Iterator[Block]:
        """This block and all within it, each before its children."""
        pending = [self]
        while pending:
            block = pending.pop()
            yield block
            pending += [child for child in reversed(block.children) if isinstance(child, Block)]

    def vertices(self) -> list[int]:
        return [c for block in self.blocks() for c in block.children if isinstance(c, int)]


Item: TypeAlias = Block | int
"""A block, or the number of a vertex."""


def build_blocks(scene: Scene) -> Block:
    """Constants are left out: they are shown as part of the nodes that read them."""
    root = Block(Grouping.SCOPE, "")
    known: dict[tuple[Level, ...], Block] = {(): root}
    for index, path in enumerate(place_vertices(scene)):
        if scene.vertices[index].kind is Kind.CONSTANT:
            continue
        for depth in range(0 if path in known else len(path)):
            if path[: depth + 1] not in known:
                block = known[path[: depth + 1]] = Block(*path[depth])
                known[path[:depth]].children.append(block)
        known[path].children.append(index)
    for block in reversed(list(root.blocks())):
        block.children = [_unwrap(child) for child in block.children]
    positions = _positions(scene)
    for block in root.blocks():  # this visits the new parts too
        if len(block.children) > _MOST_CHILDREN:
            _split(block, scene, positions)
    return root


def _unwrap(item: Item) -> Item:
    """A block around a single thing would only cost a click."""
    if isinstance(item, int) or len(item.children) > 1 or item.grouping is Grouping.REGION:
        return item
    (only,) = item.children
    if isinstance(only, Block) and only.grouping is Grouping.UPDATE:
        only.label = item.label
    elif isinstance(only, Block):
        only.label = f"{item.label}{'/' if only.grouping is Grouping.SCOPE else ': '}{only.label}"
    return only


def _positions(scene: Scene) -> list[int]:
    """Where each vertex belongs along the forward pass."""
    by_site: dict[int, int] = {}
    for index, vertex in enumerate(scene.vertices):
        if vertex.kind is Kind.OP and vertex.role is Role.FORWARD:
            by_site.setdefault(vertex.site, index)
    for vertex, readers in zip(scene.vertices, scene.readers, strict=True):
        if not vertex.operands and readers:
            first = min(by_site.get(scene.vertices[index].site, index) for index in readers)
            by_site.setdefault(vertex.site, first)
    positions: list[int] = []
    for vertex in scene.vertices:
        positions.append(by_site.get(vertex.site, positions[-1] if positions else 0))
    return positions


def _split(block: Block, scene: Scene, positions: Sequence[int]) -> None:
    """Cut a long run of children into parts, at the places that the fewest tensors cross."""
    terminals = [
        child
        for child in block.children
        if isinstance(child, int) and scene.vertices[child].kind in (Kind.INPUT, Kind.OUTPUT)
    ]
    kept = terminals if len(terminals) <= FEW_TERMINALS and not block.label else []
    members = {c: [c] if isinstance(c, int) else c.vertices() for c in block.children}
    run = [child for child in block.children if child not in kept]
    run.sort(key=lambda child: min(positions[index] for index in members[child]))
    crossings = _crossings(scene, [members[child] for child in run])

    size = max(_SMALLEST_PART, -(-len(run) // _MOST_PARTS))
    cuts = [0]
    while len(run) - cuts[-1] > size * 3 // 2:
        ideal = cuts[-1] + size
        window = range(ideal - size // 2, min(ideal + size // 2, len(run) - size // 2) + 1)
        cuts.append(min(window, key=lambda cut: (crossings[cut], abs(cut - ideal))))
    pieces = [run[start:end] for start, end in itertools.pairwise([*cuts, len(run)])]
    prefix = f"{block.label}." if block.label.startswith("part ") else "part "
    parts = [
        Block(Grouping.PART, _span_label(piece) or f"{prefix}{number}", piece)
        for number, piece in enumerate(pieces, 1)
    ]
    block.children = [*kept, *parts]


def _crossings(scene: Scene, run: Sequence[Sequence[int]]) -> list[int]:
    """For each place in the run, how many tensors are made on one side and read on the other."""
    place = {index: number for number, members in enumerate(run) for index in members}
    steps: Counter[int] = Counter()
    for index, number in place.items():
        touched = [number, *(place[reader] for reader in scene.readers[index] if reader in place)]
        steps[min(touched) + 1] += 1
        steps[max(touched) + 1] -= 1
    return list(itertools.accumulate(steps[cut] for cut in range(len(run) + 1)))


def _span_label(piece: Sequence[Item]) -> str:
    labels = [c.label for c in piece if isinstance(c, Block) and c.grouping is Grouping.SCOPE]
    return f"{labels[0]} … {labels[-1]}" if len(labels) > max(1, len(piece) // 4) else ""


def first_opened(root: Block, budget: int) -> list[Block]:
    """The blocks to open for about `budget` boxes: whole levels, so that like looks alike."""
    opened, shown = [root], len(root.children)
    level = [root]
    while level := [c for block in level for c in block.children if isinstance(c, Block)]:
        is_lone = len(level) == 1 and shown <= FEW_TERMINALS
        level = [block for block in level if block.grouping in (Grouping.SCOPE, Grouping.PART)]
        shown += sum(len(block.children) for block in level)
        if shown > budget and not is_lone:
            break
        opened += level
    return opened
