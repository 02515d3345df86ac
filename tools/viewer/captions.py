"""The words on a box, and the room that they need."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from gradir.ir import Role
from gradir.tools.viewer.blocks import Block, Item
from gradir.tools.viewer.placement import Grouping
from gradir.tools.viewer.scene import Change, Kind, Scene, Vertex, shorten

_LONGEST = 40
_GENERATED_NAME = re.compile(r"^_?\d+$|_output_\d+|::|^val_\d+$")
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_INNERMOST_BRACKETS = re.compile(r"\w*\([^()]*\)")
_NARROW, _WIDE = " !'(),./:;I[]fijlrt|", "%@MWmw…"


class Caption(NamedTuple):
    title: str
    detail: str = ""


def caption_of(scene: Scene, item: Item) -> Caption:
    if isinstance(item, Block):
        title, detail = item.label, _summary(scene, item)
    else:
        title, detail = _describe(scene, scene.vertices[item])
    return Caption(printable(shorten(title, _LONGEST)), printable(shorten(detail, _LONGEST)))


def _describe(scene: Scene, vertex: Vertex) -> Caption:
    if vertex.kind is not Kind.OP:
        name = _local_name(vertex)
        fitted = name if len(name) <= _LONGEST else "…" + name[1 - _LONGEST :]
        return Caption(fitted, short_type(vertex.types[0]))
    if vertex.name and not _GENERATED_NAME.search(vertex.name):
        return Caption(vertex.op, _local_name(vertex))
    producers = [scene.vertices[operand.vertex] for operand in vertex.operands]
    values = [dict(p.attributes).get("value", "") for p in producers if p.kind is Kind.CONSTANT]
    return Caption(vertex.op, shorten(", ".join(values), _LONGEST // 2))


def _local_name(vertex: Vertex) -> str:
    return vertex.name.removeprefix("/".join(vertex.scope) + "/") if vertex.scope else vertex.name


def _summary(scene: Scene, block: Block) -> str:
    members = [scene.vertices[index] for index in block.vertices()]
    present = [vertex for vertex in members if vertex.change is not Change.REMOVED] or members
    size = f"{len(present):,} node{'s' * (len(present) != 1)}"
    if block.grouping is not Grouping.PART:
        return size
    counts: Counter[str] = Counter()
    work: Counter[str] = Counter()
    for vertex in present:
        if vertex.kind is Kind.OP and vertex.role is Role.FORWARD:
            counts[vertex.op] += 1
            work[vertex.op] += vertex.flops + 1
    main = [op for op, _ in work.most_common(2) if counts[op] > 1 or op not in block.label]
    listed = ", ".join(f"{counts[op]} {op}".removeprefix("1 ") for op in main)
    return f"{size}: {listed}" if listed else size


def short_type(text: str) -> str:
    """In a long type, the insides of size expressions give way before whole axes do."""
    while len(text) > _LONGEST and _INNERMOST_BRACKETS.search(text):
        text = _INNERMOST_BRACKETS.sub("…", text)
    return text


def printable(text: str) -> str:
    """Control characters as escapes: they would be invisible, and XML forbids them."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


@lru_cache(maxsize=4096)
def text_width(text: str, font_size: int) -> int:
    """An estimate for the usual sans-serif fonts, since the reader's own is not known here."""
    return math.ceil(font_size * sum(map(_character_width, text)))


def _character_width(character: str) -> float:
    if unicodedata.east_asian_width(character) in "WF":
        return 1.05
    if character in _NARROW:
        return 0.33
    return 0.9 if character in _WIDE else 0.7 if character.isupper() else 0.58
