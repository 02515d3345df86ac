"""The ops without operands: inputs, state and constants."""

from __future__ import annotations

import mmap
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from gradir.ir.arrays import have_equal_bytes, mapping_of
from gradir.ir.emitter import Emitter
from gradir.ir.op import Op
from gradir.ir.tensor import Node, Tensor
from gradir.ir.traversal import nested_nodes
from gradir.ir.types import Array, TensorType, type_of_array


@dataclass(frozen=True, eq=False)
class NamedLeaf(Op):
    """A leaf that is part of a graph's interface. Each is distinct from every other."""

    foldable: ClassVar[bool] = False
    name: str

    def __call__(self, *operands: Tensor) -> Tensor:
        return super().__call__(*operands).named(self.name)


@dataclass(frozen=True, eq=False)
class Input(NamedLeaf):
    binds_sizes: ClassVar[bool] = True
    type: TensorType

    def infer(self) -> TensorType:
        return self.type


@dataclass(frozen=True, eq=False)
class Variable(NamedLeaf):
    """State that lasts from one run to the next. A trainable one is a parameter."""

    value: Array = field(repr=False)
    trainable: bool
    is_default: bool = field(default=False, repr=False)
    """Whether it gives way to any other state of its name that a graph has."""
    aliases: tuple[str, ...] = field(default=(), repr=False)
    """For an imported weight, the names that its source and its tied copies have, best first."""
    guess: str = field(default="", repr=False)
    """Why an imported weight is trained, tied or kept fixed, if its file does not settle that."""

    def attributes(self) -> dict[str, Any]:
        return {"name": self.name, "value": self.value, "trainable": self.trainable}

    def infer(self) -> TensorType:
        return type_of_array(self.value)

    def evaluate(self) -> Array:
        return self.value


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """Equal by dtype, shape and bytes, so that 0.0 and -0.0 differ and NaN equals itself."""

    value: Array

    def infer(self) -> TensorType:
        return type_of_array(self.value)

    def evaluate(self) -> Array:
        return self.value

    def to_onnx(self, emit: Emitter) -> str:
        return emit.constant(self.value)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Constant)
            and self.infer() == other.infer()
            and have_equal_bytes(self.value, other.value)
        )

    def __hash__(self) -> int:
        span = min(self.value.size, 1 << 16)  # the rest may not have been read from its file
        sample = self.value.flat[: span : span // 64 + 1]
        return hash((self.value.shape, sample.tobytes()))


def mapped_files(nodes: Iterable[Node]) -> set[mmap.mmap]:
    """Those in which the state and the constants lie, in bodies too."""
    values = (n.op.value for n in nested_nodes(nodes) if isinstance(n.op, Constant | Variable))
    return {mapping for mapping in map(mapping_of, values) if mapping}


def placeholder(type: TensorType, name: str = "operand") -> Tensor:
    """An input that stands for an operand while a body or an expansion is built."""
    return Input(name, type)()


def placeholders(types: Iterable[TensorType]) -> list[Tensor]:
    """One for each type, with names that differ, as the inputs of a graph need."""
    return [placeholder(type, f"operand_{index}") for index, type in enumerate(types)]
