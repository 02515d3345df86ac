"""The words on a box, and the room that they need."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from gradir.ir import Role
from gradir.passes.memory.modes import format_size
from gradir.tools.viewer.blocks import Block, Item
from gradir.tools.viewer.layers import has_weights, layer_kind
from gradir.tools.viewer.naming import is_telling, local_name
from gradir.tools.viewer.scene import Change, Kind, Scene, Vertex, shorten

_LONGEST = 48
_LONGEST_LIST = 30
_ADAPTER = "add_lora"
"""Its nodes share the site of the layer that they adapt."""
_BIASES = ("add", "bias_add")
_ARITHMETIC = (*_BIASES, "sub", "subtract", "mul", "multiply", "div", "divide", "pow", "sqrt")
_REGION_DETAILS = re.compile(r" (F\(|#|\d).*")
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_INNERMOST_BRACKETS = re.compile(r"\w*\([^()]*\)")
_PARTLY_ELIDED = re.compile(r"(?:(?<=\[)|(?<=, ))[^,]*…[^,\]]*")
_NARROW, _WIDE = " !'(),./:;I[]fijlrt|", "%@MWmw…"


class Caption(NamedTuple):
    title: str
    lines: tuple[str, ...] = ()
    badge: str = ""
    """The rewritten forms or the kernels that it is a part of."""


def caption_of(scene: Scene, item: Item) -> Caption:
    if isinstance(item, Block):
        members = [scene.vertices[index] for index in sorted(item.vertices())]
        present = [vertex for vertex in members if vertex.change is not Change.REMOVED] or members
        title, lines, badge = item.label, _contents(present, item.label), _badge(scene, present)
    else:
        vertex = scene.vertices[item]
        title = vertex.op if vertex.kind is Kind.OP else local_name(vertex)
        lines = _details(scene, vertex) if vertex.kind is Kind.OP else [short_type(vertex.types[0])]
        badge = " ".join(f"K{number}" for number in vertex.kernels[:2]) if scene.is_plan else ""
        badge += " …" * (scene.is_plan and len(vertex.kernels) > 2)
    fitted = title if len(title) <= _LONGEST else "…" + title[1 - _LONGEST :]
    shown = [printable(shorten(line, _LONGEST)) for line in lines if line]
    return Caption(printable(fitted), tuple(shown), printable(shorten(badge, _LONGEST)))


def _details(scene: Scene, vertex: Vertex) -> list[str]:
    """Its shape as a layer or else its constants, and what the model calls it."""
    producers = [scene.vertices[operand.vertex] for operand in vertex.operands]
    values = [dict(p.attributes).get("value", "") for p in producers if p.kind is Kind.CONSTANT]
    detail = vertex.summary.partition(" ")[2] or shorten(", ".join(values), _LONGEST // 2)
    name = local_name(vertex)
    if not vertex.node_name:
        return [detail, name if is_telling(name) else ""]
    imported_op = vertex.call if vertex.is_imported and vertex.call != vertex.op else ""
    return [detail, f"{imported_op} {name if name != vertex.op else ''}".strip()]


def _contents(members: Sequence[Vertex], label: str) -> list[str]:
    """What a block computes, and then how large it is."""
    ops = [vertex for vertex in members if vertex.is_forward_op]
    layers = {vertex.site: vertex.layer for vertex in ops if vertex.layer}
    work: Counter[str] = Counter()
    for vertex in [vertex for vertex in ops if vertex.flops] or ops:
        if vertex.site not in layers or vertex.call == _ADAPTER:
            work[_function_of(vertex, label)] += vertex.flops
    work.pop(label, None)
    size = _size(members)
    if len(layers) == 1:
        others = [name for name in work if name.lower() not in _BIASES]
        return [*layers.values(), f"with {_listed(others)}" if others else size]
    kinds = Counter(map(layer_kind, sorted(layers.values(), key=has_weights, reverse=True)))
    counted = [f"{number} {kind}" if number > 1 else kind for kind, number in kinds.items()]
    others = sorted(work, key=lambda name: (name.lower() in _ARITHMETIC, -work[name]))
    return [_listed([*counted, *others]), size]


def _function_of(vertex: Vertex, label: str) -> str:
    """Older exporters write a LayerNorm out in pieces, within a scope of that name."""
    scope = vertex.scope[-1] if vertex.scope and vertex.node_name else ""
    is_function = scope.isalpha() and scope[0].isupper() and not label.endswith(scope)
    return scope if is_function else vertex.call or vertex.op


def _listed(names: Sequence[str]) -> str:
    text, *rest = names or [""]
    for name in rest:
        if len(text) + len(name) > _LONGEST_LIST:
            return f"{text}, …"
        text += f", {name}"
    return text


def _size(members: Sequence[Vertex]) -> str:
    """Frozen and quantised weights are state, and may far outweigh the parameters."""
    parameters = [vertex for vertex in members if vertex.kind is Kind.PARAMETER]
    state = sum(v.bytes for v in members if v.kind is Kind.STATE and v.role is Role.FORWARD)
    parts = [_counted(count, "parameter")] if (count := sum(v.size for v in parameters)) else []
    if state > sum(vertex.bytes for vertex in parameters):
        parts.append(f"{format_size(state)} of state")
    return ", ".join(parts) or _counted(len(members), "node")


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _badge(scene: Scene, members: Sequence[Vertex]) -> str:
    if scene.is_plan and (kernels := {number for v in members for number in v.kernels}):
        return _counted(len(kernels), "kernel")
    regions = dict.fromkeys(region for vertex in members for region in vertex.region.split("/"))
    return _listed([*dict.fromkeys(_REGION_DETAILS.sub("", each) for each in regions if each)])


def short_type(text: str) -> str:
    """In a long type, the sizes that are long formulas give way."""
    if len(text) <= _LONGEST:
        return text
    while _INNERMOST_BRACKETS.search(text):
        text = _INNERMOST_BRACKETS.sub("…", text)
    return _PARTLY_ELIDED.sub("…", text)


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
