"""Asks Graphviz where the boxes and arrows of one block go."""

from __future__ import annotations

import contextlib
import io
import json
from collections.abc import Iterator
from functools import lru_cache
from types import ModuleType
from typing import Any, NamedTuple

from gradir.extras import require_extra

_POINTS_PER_INCH = 72
_LABEL_HEIGHT = 12


class Box(NamedTuple):
    width: int
    height: int
    rank: str = ""
    """"min" or "max" pins the box to the top or the bottom, to the right of earlier ones.

    "source" and "sink" would move other boxes into the rows of labels, where they nearly touch.
    """


class Wire(NamedTuple):
    """It runs down the page, from one box to another, with room for a label if that has a width."""

    upper: int
    lower: int
    label_width: int
    weight: int


@lru_cache(maxsize=2048)
def lay_out(boxes: tuple[Box, ...], wires: tuple[Wire, ...]) -> dict[str, Any]:
    """Centres, Bézier routes and label positions, with y downwards.

    Graphviz sees only sizes. So the many like blocks of a deep network are laid out once.
    """
    drawn = json.loads(run_graphviz("\n".join(_dot_lines(boxes, wires)), "json0"))
    _, _, width, height = map(float, drawn["bb"].split(","))

    def point(text: str) -> list[int]:
        x, y = map(float, text.split(","))
        return [round(x), round(height - y)]

    placed = {
        item["name"]: point(item["pos"]) for item in drawn.get("objects", []) if "pos" in item
    }
    routed = {int(edge["id"]): edge for edge in drawn.get("edges", []) if edge.get("id")}
    edges = [routed[number] for number in range(len(wires))]
    return {
        "size": [round(width), round(height)],
        "boxes": [[*placed[f"n{i}"], box.width, box.height] for i, box in enumerate(boxes)],
        "routes": [[point(text) for text in edge.get("pos", "").split()] for edge in edges],
        "labels": [point(edge["lp"]) if "lp" in edge else None for edge in edges],
    }


def _dot_lines(boxes: tuple[Box, ...], wires: tuple[Wire, ...]) -> Iterator[str]:
    yield "digraph { nodesep=0.25; ranksep=0.22; nslimit=20"
    yield 'node [shape=box, fixedsize=true, label=""]; edge [dir=none]'
    for number, box in enumerate(boxes):
        width, height = box.width / _POINTS_PER_INCH, box.height / _POINTS_PER_INCH
        yield f"n{number} [width={width:.3f}, height={height:.3f}]"
    for rank in ("min", "max"):
        if pinned := [f"n{number}" for number, box in enumerate(boxes) if box.rank == rank]:
            yield f"{{ rank={rank}; edge [style=invis]; {' -> '.join(pinned)} }}"
    for number, wire in enumerate(wires):
        size = f'width="{wire.label_width}" height="{_LABEL_HEIGHT}"'
        room = f', label=<<table border="0" fixedsize="true" {size}><tr><td></td></tr></table>>'
        label = room if wire.label_width else ""
        yield f"n{wire.upper} -> n{wire.lower} [id={number}, weight={wire.weight}{label}]"
    yield "}"


def require_graphviz() -> ModuleType:
    return require_extra("pygraphviz", "viz", "drawing a graph")


def run_graphviz(source: str, output_format: str) -> bytes:
    pygraphviz = require_graphviz()
    with contextlib.redirect_stderr(io.StringIO()):  # it warns of any graph over 1,000 nodes
        result: bytes = pygraphviz.AGraph(string=source).draw(format=output_format, prog="dot")
    return result
