"""What the viewer knows of a graph, whether it came from the IR or straight from a file."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from gradir.ir import Array, Dim, Op, Role, Variable
from gradir.ir.arrays import blocks
from gradir.ir.dims import substitute
from gradir.onnx.conventions import next_name

_SHOWN_ELEMENTS = 8
_SHOWN_CHARACTERS = 300
_weight_checksums: WeakKeyDictionary[Op, int] = WeakKeyDictionary()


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
    """Of its results."""
    node_name: str = ""
    """Of the ONNX node that it is, or was imported from."""
    call: str = ""
    """The function or the ONNX op that it was made for."""
    summary: str = ""
    """What kind of layer the node is, as in `Conv 3x3, 8 to 16`."""
    layer: str = ""
    """The summary of the node that the user wrote, which passes may since have replaced."""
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
    kernels: tuple[int, ...] = ()
    """The numbers of the generated kernels that compute it."""
    flops: int = 0
    size: int = 0
    bytes: int = 0
    checksum: int = 0
    """Of the arrays that the node holds, so that a comparison notices other weights."""
    change: Change | None = None
    differences: tuple[tuple[str, str, str], ...] = ()
    """For a changed node: what differs, as it was and as it is."""
    measured: dict[str, Any] | None = None

    @property
    def is_imported(self) -> bool:
        """Whether it was made for an ONNX op, and not by a function of gradir's."""
        return self.call[:1].isupper()

    @property
    def is_forward_op(self) -> bool:
        return self.kind is Kind.OP and self.role is Role.FORWARD


class Moment(NamedTuple):
    """A place in a plan's schedule, with the vertex that runs there if the scene has one."""

    vertex: int | None
    role: Role
    live_bytes: int


@dataclass
class Scene:
    """Vertices in the order in which they run."""

    vertices: list[Vertex] = field(default_factory=list)
    assumed: dict[str, int] = field(default_factory=dict)
    """The values of the named sizes with which FLOPs and bytes were counted."""
    schedule: list[Moment] = field(default_factory=list)
    """Of a run that was measured."""
    is_plan: bool = False
    verdict: str = ""
    """Of a comparison."""

    def add(self, vertex: Vertex) -> int:
        self.vertices.append(vertex)
        return len(self.vertices) - 1

    def _add_output(self, name: str, operand: Operand, position: int | None) -> None:
        producer = self.vertices[operand.vertex]
        output = Vertex(
            kind=Kind.OUTPUT,
            op="Output",
            name=name,
            types=(self.type_of(operand),),
            operands=(operand,),
            attributes=() if position is None else (("position", str(position)),),
            scope=producer.scope,
            site=producer.site,
            role=producer.role,
        )
        if producer.measured:
            output.measured = {"values": producer.measured["values"][operand.result :][:1]}
        self.add(output)

    def add_outputs(self, outputs: Sequence[tuple[str, Operand]]) -> None:
        """Callers take several results by their places, but the next state by its name."""
        given = [name for name, _ in outputs if not name.endswith(next_name(""))]
        positions = {name: place for place, name in enumerate(given, 1) if len(given) > 1}
        for name, operand in outputs:
            self._add_output(name, operand, positions.get(name))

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
        """In a comparison, a removed node may read a result that its producer no longer has."""
        types = self.vertices[operand.vertex].types
        return types[operand.result] if operand.result < len(types) else ""

    @cached_property
    def readers(self) -> list[list[int]]:
        """For each vertex of the finished scene, those that read it."""
        readers: list[list[int]] = [[] for _ in self.vertices]
        for index, vertex in enumerate(self.vertices):
            for producer in {operand.vertex for operand in vertex.operands}:
                readers[producer].append(index)
        return readers


def count(amount: Dim, sizes: Mapping[str, int] | None) -> int:
    """Zero where the amount depends on data, and where no sizes are known that fit the graph."""
    value = 0 if sizes is None else substitute(amount, sizes)
    return max(value, 0) if isinstance(value, int) else 0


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
    total = 0
    for block in blocks(array):
        total = zlib.crc32(block.view(np.uint8).data, total)
    return total


def checksum_of_op(op: Op) -> int:
    """Of the attributes that their text leaves out. A weight is read once, for all tabs."""
    if isinstance(op, Variable):
        return _weight_checksums.get(op) or _weight_checksums.setdefault(op, checksum(op.value))
    total = 0
    for value in op.attributes().values():
        if isinstance(value, np.ndarray | bytes):
            total ^= zlib.crc32(value) if isinstance(value, bytes) else checksum(value)
    return total
