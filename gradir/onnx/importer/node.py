"""What a converter sees of an ONNX node."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from onnx import AttributeProto, GraphProto, NodeProto, helper

from gradir.ir import Array, Dim, Shape, Tensor
from gradir.ir.dims import is_negative
from gradir.onnx import conventions
from gradir.onnx.importer.stacked import StackedSequence
from gradir.onnx.importer.table import UntranslatableError
from gradir.onnx.importer.tracking import Ratio, Rounded
from gradir.onnx.reading import read_array

if TYPE_CHECKING:
    from gradir.onnx.importer.walker import Frame

Value: TypeAlias = Tensor | list[Tensor] | StackedSequence
"""One of ONNX's sequences is a list if its length is known at import."""


@dataclass(frozen=True)
class OnnxNode:
    proto: NodeProto
    frame: Frame
    defaults: Mapping[str, AttributeProto]
    version: int = 1
    """The opset in which the op last changed, as of the file's opset."""

    @property
    def op_type(self) -> str:
        return self.proto.op_type

    @property
    def written_for(self) -> str:
        """In a file of gradir's own, the kind of op that this node is a part of."""
        entries = (e.value for e in self.proto.metadata_props if e.key == conventions.OP_KEY)
        return next(entries, "")

    def wants(self, index: int) -> bool:
        """Whether the node asks for this optional output."""
        return index < len(self.proto.output) and bool(self.proto.output[index])

    def __getitem__(self, name: str) -> Any:
        """An attribute, or its default in the standard."""
        if (value := self.get(name)) is None:
            raise ValueError(f"the attribute {name!r} is missing")
        return value

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute, or its default in the standard, or else `default`."""
        given = (entry for entry in self.proto.attribute if entry.name == name)
        attribute = next(given, self.defaults.get(name))
        if attribute is None or not attribute.type:
            return default
        value = helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.STRING:
                return value.decode()
            case AttributeProto.STRINGS:
                return [text.decode() for text in value]
            case AttributeProto.TENSOR:
                return read_array(value, self.frame.source.folder)
        return value

    def attributes(self, *names: str) -> dict[str, Any]:
        """Those of these attributes that have a value."""
        return {name: value for name in names if (value := self.get(name)) not in (None, [])}

    def require(self, **values: Any) -> None:
        """Leave the node untranslated unless these attributes are absent, or have these values."""
        for name, value in values.items():
            if (given := self.get(name, value)) != value:
                raise UntranslatableError(f"gradir has no rule for its {name} of {given!r}")

    def standard(self, op_type: str, /, *inputs: Tensor | None, **attributes: Any) -> Tensor:
        """The result of a standard op of opset 21, as a part of this node."""
        return self.frame.apply(op_type, inputs, attributes)

    def tracked(self, tensor: Tensor) -> Array | None:
        """The value, if it follows from constants and shapes. It may hold dims."""
        return self.frame.source.tracker.value(tensor)

    def numbers(self, tensor: Tensor, what: str) -> list[Any]:
        """The elements of an input that says what the op does, as numbers, dims or ratios."""
        value = self.tracked(tensor)
        if value is None or any(isinstance(number, Rounded) for number in value.flat):
            raise UntranslatableError(f"its {what} must follow from constants and shapes")
        return list(value.ravel().tolist())

    def dims(self, tensor: Tensor, what: str) -> list[Dim]:
        numbers = self.numbers(tensor, what)
        return [Ratio.of(n).truncated() if isinstance(n, float | Ratio) else n for n in numbers]

    def sizes(self, tensor: Tensor, what: str) -> Shape:
        dims = tuple(self.dims(tensor, what))
        if any(map(is_negative, dims)):
            raise ValueError(f"its {what} {list(dims)} is negative")
        return dims

    def integer(self, tensor: Tensor, what: str) -> int:
        (value,) = self.integers(tensor, what) or []
        return value

    def integers(self, tensor: Tensor | None, what: str) -> list[int] | None:
        """An input that older opsets have as the attribute `what`. None if neither is given."""
        values = self.get(what) if tensor is None else self.dims(tensor, what)
        if values is None:
            return None
        values = values if isinstance(values, list) else [values]
        if not all(isinstance(value, int) for value in values):
            raise UntranslatableError(f"its {what} must be constant")
        return list(map(int, values))

    def call(self, body: GraphProto, inputs: Sequence[Value]) -> list[Value]:
        """Build a subgraph of this node on `inputs`."""
        return self.frame.call(self.proto, body, inputs)
