"""Edits the tensors in a serialised model without parsing it, which would copy them all."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from onnx import ModelProto, TensorProto

RAW_DATA = TensorProto.DESCRIPTOR.fields_by_name["raw_data"].number
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_PARTS = {
    "ModelProto": ["graph", "functions"],
    "FunctionProto": ["node", "attribute_proto"],
    "GraphProto": ["node", "initializer", "sparse_initializer"],
    "NodeProto": ["attribute"],
    "AttributeProto": ["t", "tensors", "g", "graphs", "sparse_tensor"],
    "SparseTensorProto": ["values", "indices"],
}
"""The fields that lead to tensors."""

Serialized: TypeAlias = bytes | mmap.mmap


class Piece(Protocol):
    """Bytes, or what stands for some."""

    def __len__(self) -> int: ...


class Field(NamedTuple):
    """Where a field of variable length lies: its key, and then its content."""

    number: int
    key: int
    start: int
    end: int


def splice(
    model: Serialized,
    is_wanted: Callable[[Field], bool],
    edit: Callable[[Field], Sequence[Piece]],
) -> list[Piece]:
    """The model with each tensor replaced by its `edit`. Only wanted fields are looked into."""

    def visit(message: Any, start: int, end: int) -> list[Piece]:
        parts = {part.number: part for part in message.fields if part.name in _PARTS[message.name]}
        pieces: list[Piece] = []
        for field in fields(model, start, end):
            if field.number in parts and is_wanted(field):
                inner = parts[field.number].message_type
                is_tensor = inner.name == "TensorProto"
                content = edit(field) if is_tensor else visit(inner, field.start, field.end)
                pieces += [model[start : field.key], *delimited(field.number, content)]
                start = field.end
        return [*pieces, model[start:end]]

    return visit(ModelProto.DESCRIPTOR, 0, len(model))


def fields(data: Serialized, start: int, end: int) -> Iterator[Field]:
    """Those of variable length in one message. It raises ValueError if that is damaged."""
    while start < end:
        key, position = _varint(data, start, end)
        number, kind = divmod(key, 8)
        if kind in (_VARINT, _DELIMITED):
            value, position = _varint(data, position, end)
            length = value if kind == _DELIMITED else 0
        else:
            length = _FIXED_BYTES.get(kind, end)
        if position + length > end:
            raise ValueError("a field runs past its message")
        if kind == _DELIMITED:
            yield Field(number, start, position, position + length)
        start = position + length


def delimited(number: int, content: Sequence[Piece]) -> list[Piece]:
    """A field with this content."""
    return [_encoded(number * 8 + _DELIMITED) + _encoded(sum(map(len, content))), *content]


def _varint(data: Serialized, start: int, end: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[start : min(start + 10, end)]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise ValueError("an integer has no end")


def _encoded(value: int) -> bytes:
    digits = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([*(digit | 0x80 for digit in digits[:-1]), digits[-1]])
