"""The tree of blocks over a scene."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from gradir.tools.viewer.placement import Grouping

_OPEN_UNASKED = (Grouping.SCOPE, Grouping.PART)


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


def vertices_of(item: Item) -> list[int]:
    return item.vertices() if isinstance(item, Block) else [item]


def first_opened(root: Block, budget: int) -> list[Block]:
    """The blocks to open for about `budget` boxes.

    A block that is most of the graph says nothing while it is closed, so those open first. Then
    come whole levels, so that like blocks look alike.
    """
    half = len(root.vertices()) / 2
    opened, shown = [root], len(root.children)
    while True:
        children = (c for block in opened for c in block.children if isinstance(c, Block))
        closed = [c for c in children if c not in opened and c.grouping in _OPEN_UNASKED]
        main = [block for block in closed if len(block.vertices()) > half]
        is_bare = bool(main) and shown < budget / 2
        shown += sum(len(block.children) for block in main or closed)
        if not closed or (shown > budget and not is_bare):
            return opened
        opened += main or closed
