"""A scene in Graphviz's language, for `.dot` and `.svg` files."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Collection, Iterator

from gradir.ir import Role
from gradir.tools.viewer.blocks import Block, Item, first_opened, vertices_of
from gradir.tools.viewer.captions import caption_of, printable, short_type
from gradir.tools.viewer.grouping import build_blocks
from gradir.tools.viewer.layout import run_graphviz
from gradir.tools.viewer.scene import Change, Kind, Scene, shorten

_PICTURE_BOXES = 40
_COLOURS: dict[Role | Change, tuple[str, str]] = {
    Role.FORWARD: ("#2f6fdb", "#e6eefb"),
    Role.GRADIENT: ("#d9690a", "#fbeee2"),
    Role.RECOMPUTE: ("#8b4fd6", "#f1eafa"),
    Role.UPDATE: ("#0d8f83", "#e2f2f0"),
    Change.ADDED: ("#1a8a3a", "#d5f2dc"),
    Change.REMOVED: ("#d1242f", "#fbe0e1"),
    Change.CHANGED: ("#a87900", "#fcf0c4"),
}
_NEUTRAL = ("#7b8594", "#f3f5f8")


def render_dot(title: str, scene: Scene) -> str:
    """Every node, with blocks as clusters."""
    root = build_blocks(scene)
    return _DotWriter(scene, root, set(root.blocks())).source(title)


def render_svg(title: str, scene: Scene) -> str:
    """As many levels of blocks are open as one picture can hold."""
    root = build_blocks(scene)
    source = _DotWriter(scene, root, set(first_opened(root, _PICTURE_BOXES))).source(title)
    return run_graphviz(source, "svg").decode()


class _DotWriter:
    def __init__(self, scene: Scene, root: Block, opened: Collection[Block]) -> None:
        self.scene, self.root, self.opened = scene, root, opened
        self.names = {block: f"block{number}" for number, block in enumerate(root.blocks())}
        self.shown_as: dict[int, str] = {}
        self.is_comparison = any(vertex.change for vertex in scene.vertices)

    def source(self, title: str) -> str:
        heading = _quote(title, *textwrap.wrap(self.scene.verdict))
        lines = [
            "digraph model {",
            f"  graph [label=<{self._legend()}>, labelloc=b, fontname=Helvetica, fontsize=12,"
            " nodesep=0.3, ranksep=0.35, pad=0.2, newrank=true]",
            "  node [shape=box, fontname=Helvetica, fontsize=11, height=0.35]",
            "  edge [fontname=Helvetica, fontsize=9, arrowsize=0.6]",
            "  subgraph cluster_model {",
            f"    label={heading}; labelloc=t; color=transparent",
            *self._contents(self.root, "    "),
            "  }",
            *self._edges(),
            "}\n",
        ]
        return "\n".join(lines)

    def _contents(self, block: Block, indent: str) -> Iterator[str]:
        for child in block.children:
            if isinstance(child, Block) and child in self.opened:
                title, lines, badge = caption_of(self.scene, child)
                label = _quote(
                    "   ".join(filter(None, [title, *lines[:1], badge and f"[{badge}]"]))
                )
                yield f"{indent}subgraph cluster_{self.names[child]} {{"
                yield f'{indent}  label={label}; labeljust=l; style="rounded"'
                yield f'{indent}  color="{_NEUTRAL[0]}"'
                yield from self._contents(child, indent + "  ")
                yield f"{indent}}}"
            else:
                yield indent + self._box(child)

    def _box(self, item: Item) -> str:
        members = vertices_of(item)
        vertices = [self.scene.vertices[index] for index in members]
        name = self.names[item] if isinstance(item, Block) else f"node{item}"
        self.shown_as |= dict.fromkeys(members, name)
        title, details, badge = caption_of(self.scene, item)
        lines = [title, *details, badge and f"[{badge}]"]
        if isinstance(item, Block):
            changes = Counter(vertex.change for vertex in vertices if vertex.change)
            lines.append(", ".join(f"{count} {change}" for change, count in changes.items()))
            tooltip, style = item.label, "rounded,filled,bold"
        else:
            tooltip = "  ".join(filter(None, [vertices[0].name, vertices[0].source])) or lines[0]
            style = "rounded,filled" if vertices[0].kind is Kind.OP else "filled"
            style += ",dashed" * bool(vertices[0].region)
        marks = {vertex.change if self.is_comparison else vertex.role for vertex in vertices}
        mark = marks.pop() if len(marks) == 1 else Change.CHANGED if self.is_comparison else None
        outline, fill = _COLOURS[mark] if mark else _NEUTRAL
        return (
            f"{name} [label={_quote(*filter(None, lines))}, tooltip={_quote_tooltip(tooltip)},"
            f' style="{style}", color="{outline}", fillcolor="{fill}"]'
        )

    def _legend(self) -> str:
        vertices = self.scene.vertices
        used = {vertex.change if self.is_comparison else vertex.role for vertex in vertices}
        keys = [(str(mark), *colours) for mark, colours in _COLOURS.items() if mark in used]
        if len(used) > 1:
            keys.append(("unchanged" if self.is_comparison else "several roles", *_NEUTRAL))
        rows = [(f'color="{line}" bgcolor="{fill}"', "", text) for text, line, fill in keys]
        outlines = {"bold": "a block of nodes", "square": "an input, an output or a weight"}
        if any(vertex.region for vertex in vertices):
            outlines["dashed, [ ]"] = "in a rewritten form"
        rows += [('border="0"', *entry) for entry in outlines.items()]
        cells = "".join(
            f'<tr><td {style}>{sign}</td><td border="0" align="left">{text}</td></tr>'
            for style, sign, text in rows
        )
        return f'<table border="0" cellborder="1" cellspacing="3">{cells}</table>'

    def _edges(self) -> Iterator[str]:
        found: dict[tuple[str, str, Role, bool], dict[str, None]] = {}
        for reader, vertex in enumerate(self.scene.vertices):
            for operand in vertex.operands:
                tail, head = self.shown_as.get(operand.vertex), self.shown_as[reader]
                producer = self.scene.vertices[operand.vertex]
                if tail is not None and tail != head:
                    is_upward = producer.role is vertex.role is Role.GRADIENT
                    types = found.setdefault((tail, head, producer.role, is_upward), {})
                    if producer.kind is Kind.OP and vertex.kind is Kind.OP:
                        types[short_type(self.scene.type_of(operand))] = None
        for (tail, head, role, is_upward), types in found.items():
            colour = (_NEUTRAL if self.is_comparison else _COLOURS[role])[0]
            ends = f"{head} -> {tail} [dir=back, " if is_upward else f"{tail} -> {head} ["
            label = _quote(*[f" {text}" for text in types][:3])
            yield f'  {ends}label={label}, color="{colour}", fontcolor="#586270"]'


def _quote(*lines: str) -> str:
    """Graphviz reads backslash escapes and HTML entities even in a plain label."""
    special = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    escaped = (printable(shorten(line)).translate(special) for line in lines)  # it limits strings
    return '"' + "\\n".join(escaped) + '"'


def _quote_tooltip(text: str) -> str:
    """In a tooltip, Graphviz reads the escapes twice."""
    return _quote(printable(text).replace("\\", "\\\\"))
