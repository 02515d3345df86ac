"""A scene, grouped and laid out, as the data that the page's script draws."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradir.ir import Role
from gradir.tools.viewer.blocks import Block, Item
from gradir.tools.viewer.captions import Caption, caption_of, printable, short_type, text_width
from gradir.tools.viewer.grouping import build_blocks
from gradir.tools.viewer.layout import Box, Wire, lay_out
from gradir.tools.viewer.links import Arrow, Port, find_arrows
from gradir.tools.viewer.scene import Kind, Scene, Vertex, shorten

_TITLE_FONT, _DETAIL_FONT, _SMALL_FONT = 13, 12, 11  # as in picture.css
_LINE_HEIGHT = 14  # as in paint.js
_LONGEST_LABEL = 48


def draw(scene: Scene) -> dict[str, Any]:
    """Items are numbered: first the vertices, then the blocks, beginning with the root."""
    return _Drawing(scene).data()


class _Drawing:
    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self.root = build_blocks(scene)
        self.blocks = list(self.root.blocks())
        items: list[Item] = [*range(len(scene.vertices)), *self.blocks]
        self.numbers = {item: number for number, item in enumerate(items)}
        self.captions = {item: caption_of(scene, item) for item in items}
        self.arrows = find_arrows(scene, self.root)
        links = dict.fromkeys(arrow.link for found in self.arrows.values() for arrow in found)
        self.links = {link: number for number, link in enumerate(links)}
        self.layouts: dict[tuple[tuple[Box, ...], tuple[Wire, ...]], int] = {}

    def data(self) -> dict[str, Any]:
        vertices = enumerate(self.scene.vertices)
        items = [_vertex_data(vertex, self.captions[index]) for index, vertex in vertices]
        items += [self._block_data(block) for block in self.blocks]
        return {
            "items": items,
            "root": self.numbers[self.root],
            "layouts": [lay_out(boxes, wires) for boxes, wires in self.layouts],
            "assumed": self.scene.assumed,
            "schedule": self.scene.schedule,
            "isPlan": self.scene.is_plan,
        }

    def _block_data(self, block: Block) -> dict[str, Any]:
        arrows = self.arrows[block]
        ends = (end for arrow in arrows for end in (arrow.tail, arrow.head))
        ports = list(dict.fromkeys(end for end in ends if isinstance(end, Port)))
        ports.sort(key=lambda port: list(Role).index(port.link.role))
        things: list[Item | Port] = [*block.children, *ports]
        slots = {thing: slot for slot, thing in enumerate(things)}
        labels = self._labels(arrows)
        twins = _twins(arrows)
        wires = {a: _wire(a, slots, labels[a]) for a in arrows if a not in twins}
        routes = {arrow: number for number, arrow in enumerate(wires)}
        shape = (tuple(map(self._box, things)), tuple(wires.values()))
        return {
            "kind": block.grouping,
            "name": block.label,
            "key": block.key,
            **self.captions[block]._asdict(),
            "children": [self.numbers[child] for child in block.children],
            "ports": [
                {
                    "link": self.links[port.link],
                    "title": self._port_title(port),
                    "role": port.link.role,
                    "far": self.numbers[port.far_end],
                }
                for port in ports
            ],
            "arrows": [
                _without_blanks(
                    link=self.links[arrow.link],
                    role=arrow.link.role,
                    ends=wires[twins.get(arrow, arrow)][:2],
                    route=routes[twins.get(arrow, arrow)],
                    beside=arrow in twins,
                    upward=arrow.link.upward,
                    saved=arrow.is_saved,
                    removed=arrow.is_removed,
                    label=arrow not in twins and labels[arrow],
                    types=list(dict.fromkeys(arrow.tensors.values())),
                )
                for arrow in arrows
            ],
            "layout": self.layouts.setdefault(shape, len(self.layouts)),
        }

    def _labels(self, arrows: Sequence[Arrow]) -> dict[Arrow, str]:
        """A type is written once for each tensor, and not where a box or a twin arrow gives it."""
        labels: dict[Arrow, str] = dict.fromkeys(arrows, "")
        written: set[object] = set()
        for arrow in sorted(arrows, key=lambda arrow: (arrow.is_saved, arrow.link.upward)):
            ends = (arrow.tail, arrow.head)
            marks = {
                frozenset(arrow.tensors),
                (frozenset(ends), next(iter(arrow.tensors.values()))),
            }
            has_type_on_box = any(
                isinstance(end, int) and self.scene.vertices[end].kind is not Kind.OP
                for end in ends
            )
            is_new = not has_type_on_box and not arrow.is_removed and not marks & written
            if is_new or arrow.more_targets:
                labels[arrow] = printable(shorten(short_type(arrow.label), _LONGEST_LABEL))
                written |= marks
        return labels

    def _port_title(self, port: Port) -> str:
        return f"{'from' if port.is_entry else 'to'} {self.captions[port.far_end].title}"

    def _box(self, thing: Item | Port) -> Box:
        if isinstance(thing, Port):
            width = text_width(self._port_title(thing), _SMALL_FONT) + 14
            return Box(_round_up(width), 18, "min" if thing.is_on_top else "max")
        title, lines, badge = self.captions[thing]
        heading = text_width(title, _TITLE_FONT)
        width = max([0, *(text_width(line, _DETAIL_FONT) for line in lines)]) + 18
        height = 26 + _LINE_HEIGHT * len(lines)
        if isinstance(thing, Block):  # its title is bold, and stands between a button and a badge
            heading += heading // 12 + 20 + (text_width(badge, _SMALL_FONT) + 18 if badge else 0)
            return Box(_round_up(max(width, heading + 18, 128)), height + 4)
        return Box(_round_up(max(width, heading + 18, 64)), height)


def _twins(arrows: Sequence[Arrow]) -> dict[Arrow, Arrow]:
    """For a gradient that retraces a forward arrow, that arrow. It is drawn right beside it."""
    whole = [arrow for arrow in arrows if arrow.is_whole]
    forward = {
        (a.head, a.tail): a for a in whole if a.link.role is Role.FORWARD and not a.link.upward
    }
    upward = [arrow for arrow in whole if arrow.link.role is Role.GRADIENT and arrow.link.upward]
    return {a: forward[a.tail, a.head] for a in upward if (a.tail, a.head) in forward}


def _wire(arrow: Arrow, slots: dict[Item | Port, int], label: str) -> Wire:
    tail, head = slots[arrow.tail], slots[arrow.head]
    upper, lower = (head, tail) if arrow.link.upward else (tail, head)
    is_main = arrow.link.role is Role.FORWARD or arrow.link.upward
    weight = 4 if is_main and not arrow.is_saved and not arrow.is_removed else 1
    return Wire(upper, lower, _round_up(text_width(label, _SMALL_FONT) + 6) if label else 0, weight)


def _round_up(width: int) -> int:
    """Coarse widths let blocks that differ by a digit share a layout."""
    return -(-width // 16) * 16


def _vertex_data(vertex: Vertex, caption: Caption) -> dict[str, Any]:
    return _without_blanks(
        kind=vertex.kind,
        op=vertex.op,
        name=vertex.name,
        nodeName=vertex.node_name,
        call=vertex.call,
        layer=vertex.layer,
        **caption._asdict(),
        types=vertex.types,
        operands=vertex.operands,
        attributes=vertex.attributes,
        scope="/".join(vertex.scope),
        source=vertex.source,
        site=str(vertex.site),
        role=vertex.role,
        region=vertex.region,
        kernels=vertex.kernels,
        flops=vertex.flops,
        bytes=vertex.bytes,
        change=vertex.change,
        differences=vertex.differences,
        measured=vertex.measured,
    )


def _without_blanks(**fields: Any) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value or key in ("link", "route")}
