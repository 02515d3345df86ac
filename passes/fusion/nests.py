"""The result of fusion: an op that holds loop nests, each with the graph that it computes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

from gradir.ir import Composite, Dim, Graph, Input, Tensor, TensorType, Trait, upstream
from gradir.ops.bodies import inline
from gradir.ops.kernel import Kernel

Size = TypeVar("Size", int, Dim)


class Domain(NamedTuple, Generic[Size]):
    """The elements that a nest visits, in row-major order. Vectors run along the columns."""

    groups: Size
    rows: Size
    """In each group."""
    columns: Size

    @property
    def size(self) -> Size:
        return self.groups * self.rows * self.columns


class Level(Enum):
    """How many values a member of a nest has. A reduction leads from ELEMENT to another level."""

    ELEMENT = auto()
    ROW = auto()
    """One for each row. The row's elements may read it."""
    COLUMN = auto()
    """One for each column of each group. It is known only once all rows are done."""
    TOTAL = auto()
    """A single one. It is known only once all rows are done."""


@dataclass(frozen=True, eq=False)
class Nest:
    """One pass over a domain.

    The body's outputs are the *members*, each computed once for each of its positions, in order.
    Every other node is recomputed wherever it is read. A member reads another only at the same
    position, or at that of its row.
    """

    body: Graph
    operands: tuple[int, ...]
    """For each input of the body, its place among the operands of the `Fused` op."""
    domain: Domain[Dim]
    levels: tuple[Level, ...]
    """Of each member."""
    stored: tuple[int, ...]
    """The members that are results of the `Fused` op."""
    has_anchor: bool
    """Whether the first member, such as a product, has a schedule of its own, which the others
    follow. The domain's columns are then its last axis."""
    overwrites: bool = False
    """Whether each member takes the place of the body's input with the same number."""

    @cached_property
    def members(self) -> dict[Tensor, Level]:
        return dict(zip(self.body.outputs.values(), self.levels, strict=True))

    @property
    def results(self) -> list[Tensor]:
        members = list(self.members)
        return [members[index] for index in self.stored]

    def at_level(self, *levels: Level) -> list[Tensor]:
        return [member for member, level in self.members.items() if level in levels]

    def reductions(self, *levels: Level) -> list[Tensor]:
        return [member for member in self.at_level(*levels) if is_reduction(member)]

    @cached_property
    def reads(self) -> dict[Tensor, list[Tensor]]:
        """For each member, the other members that it is computed from."""
        found = {}
        for member in self.members:
            nodes = [*upstream(member.inputs, stop=self.members), member.node]
            found[member] = list(dict.fromkeys(x for n in nodes for x in n.inputs if x in found))
        return found

    @cached_property
    def sweeps(self) -> dict[Tensor, int]:
        """For each member, how many reductions of its row must have ended before it can begin."""
        found: dict[Tensor, int] = {}
        row_reductions = set(self.reductions(Level.ROW))
        for member, reads in self.reads.items():
            found[member] = max((found[x] + (x in row_reductions) for x in reads), default=0)
        return found

    @cached_property
    def signature(self) -> Hashable:
        """Equal for nests that compute the same from operands of the same types."""
        numbers = {node: number for number, node in enumerate(self.body.nodes)}
        nodes = tuple(
            (n.op.type if isinstance(n.op, Input) else n.op, *(numbers[x.node] for x in n.inputs))
            for n in self.body.nodes
        )
        members = tuple(numbers[member.node] for member in self.members)
        return nodes, members, self.domain, self.levels, self.stored, self.overwrites


@dataclass(frozen=True, eq=False)
class Fused(Kernel, Composite):
    """A generated kernel: nests that do not depend on each other. Its results are theirs."""

    nests: tuple[Nest, ...]

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return tuple(result.type for nest in self.nests for result in nest.results)

    def expand(self, *operands: Tensor) -> tuple[Tensor, ...]:
        results = []
        for nest in self.nests:
            members = inline(nest.body, [operands[place] for place in nest.operands])
            results += [members[index] for index in nest.stored]
        return tuple(results)

    @property
    def launches(self) -> int:
        """Sums down the columns are finished by a second launch."""
        return 1 + any(nest.at_level(Level.COLUMN, Level.TOTAL) for nest in self.nests)

    def describe(self) -> str:
        anchors = [next(iter(nest.members)).node for nest in self.nests if nest.has_anchor]
        counts = Counter(
            node.op.kind
            for nest in self.nests
            for node in nest.body.nodes
            if node.inputs and node not in anchors and Trait.VIEW not in node.op.traits
        )
        others = " ".join(kind if n == 1 else f"{kind}*{n}" for kind, n in counts.items())
        parts = [*(node.op.kind for node in anchors), others]
        return f"Fused({', '.join(filter(None, parts))})"


class Commit(Fused):
    """A step's last kernel, which overwrites the state if its first operand holds."""

    def describe(self) -> str:
        return f"Commit({sum(len(nest.members) for nest in self.nests if nest.overwrites)} tensors)"


def is_reduction(tensor: Tensor) -> bool:
    return Trait.REDUCES in tensor.op.traits
