"""The tree of blocks over a scene."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TypeAlias


class Grouping(StrEnum):
    SCOPE = "scope"
    CALL = "call"
    """The nodes of one function that the user called, or of one imported node."""
    LAYER = "layer"
    """A product with its weights, and the normalisation and activation that follow it."""
    PART = "part"
    UPDATE = "update"
    SITE = "site"
    """A node and all that derive from it. It keeps them together, and is never drawn."""


@dataclass(eq=False)
class Block:
    grouping: Grouping
    label: str
    children: list[Item] = field(default_factory=list)
    key: str = ""
    """Equal for the blocks that mean the same in different scenes."""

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


def is_block(item: Item, *groupings: Grouping) -> bool:
    return isinstance(item, Block) and item.grouping in groupings


def first_opened(root: Block, budget: int) -> list[Block]:
    """The blocks to open for `budget` boxes: whole levels, so that like blocks look alike.

    Layers that had to be gathered stay closed, and so do those beside them.
    """
    opened, level, shown = [root], [root], len(root.children)
    while True:
        children = [c for block in level for c in block.children if isinstance(c, Block)]
        level = [child for child in children if is_block(child, Grouping.SCOPE, Grouping.PART)]
        shown += sum(len(block.children) for block in level)
        if not level or shown > budget or any(is_block(c, Grouping.LAYER) for c in children):
            return opened
        opened += level
