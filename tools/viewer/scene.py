"""What the viewer knows of a graph, whether it came from the IR or straight from a file."""

from __future__ import annotations

import zlib
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gradir.ir import Array, Role

_SHOWN_ELEMENTS = 8
_SHOWN_CHARACTERS = 300


class Kind(StrEnum):
    OP = "op"
    INPUT = "input"
    OUTPUT = "output"
    PARAMETER = "parameter"
    STATE = "state"
    CONSTANT = "constant"


class Change(StrEnum):
    ADDED = "added"
    REMOVED = "removed"
    CHANGED = "changed"


class Operand(NamedTuple):
    vertex: int
    result: int = 0


@dataclass(slots=True, kw_only=True)
class Vertex:
    """A node, as text and numbers. It never holds a weight."""

    kind: Kind
    op: str
    name: str = ""
    types: tuple[str, ...] = ()
    operands: tuple[Operand, ...] = ()
    attributes: tuple[tuple[str, str], ...] = ()
    scope: tuple[str, ...] = ()
    source: str = ""
    site: int
    role: Role = Role.FORWARD
    region: str = ""
    is_fence: bool = False
    """Whether the operands after the first only say what must run earlier."""
    flops: int = 0
    bytes: int = 0
    checksum: int = 0
    """Of the arrays that the node holds, so that a comparison notices other weights."""
    change: Change | None = None
    differences: tuple[tuple[str, str, str], ...] = ()
    """For a changed node: what differs, as it was and as it is."""
    measured: dict[str, Any] | None = None


@dataclass
class Scene:
    """Vertices in the order in which they run."""

    vertices: list[Vertex] = field(default_factory=list)
    assumed: dict[str, int] = field(default_factory=dict)
    """The values of the named sizes with which FLOPs and bytes were counted."""

    def add(self, vertex: Vertex) -> int:
        self.vertices.append(vertex)
        return len(self.vertices) - 1

    def add_output(self, name: str, operand: Operand) -> int:
        producer = self.vertices[operand.vertex]
        output = Vertex(
            kind=Kind.OUTPUT,
            op="Output",
            name=name,
            types=(self.type_of(operand),),
            operands=(operand,),
            scope=producer.scope,
            site=producer.site,
            role=producer.role,
        )
        if producer.measured:
            output.measured = {"values": producer.measured["values"][operand.result :][:1]}
        return self.add(output)

    def attach_state(self) -> None:
        """Files record no origin for state, so read it off the update that each tensor takes."""
        for vertex, readers in zip(self.vertices, self.readers, strict=True):
            if vertex.kind in (Kind.PARAMETER, Kind.STATE):
                updates = [
                    self.vertices[i] for i in readers if self.vertices[i].role is Role.UPDATE
                ]
                if updates:
                    vertex.site = updates[-1].site
                    vertex.role = Role.UPDATE if len(updates) == len(readers) else vertex.role

    def type_of(self, operand: Operand) -> str:
        return self.vertices[operand.vertex].types[operand.result]

    @cached_property
    def readers(self) -> list[list[int]]:
        """For each vertex of the finished scene, those that read it."""
        readers: list[list[int]] = [[] for _ in self.vertices]
        for index, vertex in enumerate(self.vertices):
            for producer in {operand.vertex for operand in vertex.operands}:
                readers[producer].append(index)
        return readers


def split_scope(scope: str) -> tuple[str, ...]:
    return tuple(filter(None, scope.split("/")))


def describe_array(array: Array) -> str:
    """The values of a tiny array, such as a factor or a shape. A larger one may be a weight."""
    if array.size > _SHOWN_ELEMENTS:
        return f"{array.size:,} values"
    items = [f"{x:.6g}" if isinstance(x, float) else str(x) for x in array.ravel().tolist()]
    return f"[{', '.join(items)}]" if array.shape else items[0]


def shorten(text: str, length: int = _SHOWN_CHARACTERS) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def checksum(array: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
