"""Ops: values that say what a node computes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Self

from gradir.ir.dims import Dim, Name, Symbolic, substitute
from gradir.ir.errors import GraphError
from gradir.ir.tensor import Node, Tensor
from gradir.ir.traits import Trait

if TYPE_CHECKING:
    from gradir.ir.graph import Graph
    from gradir.ir.scalars import Scalar
    from gradir.ir.types import TensorType


class Body:
    """Base of `Graph`, so that an op can recognise one among its attributes."""


class Op:
    """Subclass this as a frozen dataclass of attributes.

    Each of the three methods takes one argument per operand, and returns one result, or a tuple
    for an op with several outputs. Attributes may hold dims and body graphs, also inside tuples
    and frozen dataclasses: the drivers find them there.
    """

    traits: ClassVar[Trait] = Trait.NONE
    foldable: ClassVar[bool] = True
    """Whether a node with constant operands may be replaced by its value."""
    binds_sizes: ClassVar[bool] = False
    """Whether results may have named sizes that no operand has, known only at run time."""

    def infer(self, *args: Any, **kwargs: Any) -> Any:
        """The result's `TensorType`, from the operands'. Raises if they do not fit."""
        raise NotImplementedError(f"{self.kind} needs an infer method")

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """The result in NumPy, for constant folding and gradient checks. Dims are integers here."""
        raise GraphError(f"{self.kind} has no NumPy evaluation")

    def to_onnx(self, *args: Any, **kwargs: Any) -> Any:
        """Append ONNX nodes to the `Emitter` that comes first, and return the result's name."""
        raise GraphError(f"{self.kind} has no ONNX lowering")

    def element(self, *args: Any, **kwargs: Any) -> Scalar:
        """The result's element at the indices that come first, read from the `Operand`s."""
        raise GraphError(f"{self.kind} has no scalar expression")

    def is_fusible(self, *operands: TensorType) -> bool:
        """Whether a generated kernel can compute it for operands of these types."""
        return bool(self.traits & (Trait.MOVES_DATA | Trait.REDUCES))

    @property
    def reads(self) -> int:
        """How many elements of an operand `element` reads."""
        return 1

    @property
    def is_random(self) -> bool:
        """Whether the runtime draws new numbers for it each time, so that no state decides them."""
        return False

    @property
    def kind(self) -> str:
        return type(self).__name__

    @property
    def remark(self) -> str:
        """What an error adds if the op has no gradient."""
        return ""

    def __call__(self, *operands: Tensor) -> Tensor:
        """Build a node and return its only output."""
        (result,) = Node(self, operands).outputs
        return result

    def apply(self, *operands: Tensor) -> tuple[Tensor, ...]:
        """Build a node and return all its outputs."""
        return Node(self, operands).outputs

    def attributes(self) -> dict[str, Any]:
        return _fields(self)

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return tuple(part for part in self._open_parts() if not isinstance(part, Symbolic))

    @property
    def dims(self) -> tuple[Symbolic, ...]:
        """The formulas among the attributes."""
        return tuple(part for part in self._open_parts() if isinstance(part, Symbolic))

    @property
    def size_names(self) -> set[Name]:
        """The named sizes that the attributes mention."""
        names: set[Name] = set()
        for part in self._open_parts():
            names |= part.names if isinstance(part, Symbolic) else part.outer_size_names
        return names

    def map_bodies(self, change: Callable[[Graph], Graph]) -> Self:
        return self._map(lambda part: part if isinstance(part, Symbolic) else change(part))

    def with_sizes(self, sizes: Mapping[str, Dim]) -> Self:
        return self._map(
            lambda part: (
                substitute(part, sizes) if isinstance(part, Symbolic) else part.with_sizes(sizes)
            )
        )

    def _open_parts(self) -> tuple[Any, ...]:
        """The dims and bodies among the attributes. Most ops have none, so this is remembered."""
        parts: tuple[Any, ...] | None = self.__dict__.get("_parts")
        if parts is None:
            parts = self.__dict__["_parts"] = tuple(_find_parts(self))
        return parts

    def _map(self, change: Callable[[Any], Any]) -> Self:
        mapped: Self = _map_parts(self, change) if self._open_parts() else self
        return mapped


@cache
def _field_names(kind: type) -> tuple[str, ...]:
    if not dataclasses.is_dataclass(kind):
        return ()
    return tuple(field.name for field in dataclasses.fields(kind))


def _fields(value: Any) -> dict[str, Any]:
    return {name: getattr(value, name) for name in _field_names(value.__class__)}


def _find_parts(value: Any) -> Iterator[Any]:
    if isinstance(value, Symbolic | Body):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            if not isinstance(item, int):
                yield from _find_parts(item)
    else:
        for item in _fields(value).values():
            yield from _find_parts(item)


def _map_parts(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, Symbolic | Body):
        return change(value)
    if isinstance(value, tuple):
        items = tuple(_map_parts(item, change) for item in value)
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    fields = _fields(value)
    changed = {
        name: new for name, old in fields.items() if (new := _map_parts(old, change)) is not old
    }
    return dataclasses.replace(value, **changed) if changed else value
