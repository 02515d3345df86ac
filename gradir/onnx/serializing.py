"""Writes a model's files a tensor at a time, so that no second copy of the weights is made."""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from gradir.files import Content
from gradir.ir import Array, TensorType
from gradir.ir.arrays import blocks
from gradir.ir.types import type_of_array
from gradir.onnx.reading import byte_count, read_bytes, read_model, refer_to, tensors_in
from gradir.onnx.splicing import RAW_DATA, Field, Piece, delimited, splice

MAX_INLINE_BYTES = 1_800_000_000  # protobuf ends at 2 GiB, and the nodes need room too
_SMALL_BYTES = 1024  # shape inference must be able to read sizes and axes
_PAGE, _ALIGNMENT = 1 << 16, 64  # let a reader map large tensors, and load vectors of all


class Stubs:
    """Tensors whose data stays outside the model's message until the model is written.

    Those that `read_model` left on the disk count too, if `folder` is that model's.
    """

    def __init__(self, folder: Path = Path()) -> None:
        self._folder, self._prefix = folder, f"#{secrets.token_hex(8)}/"
        self._sources: dict[str, Callable[[], Array]] = {}

    def tensor(self, array: Array, name: str) -> TensorProto:
        return self.deferred(type_of_array(array), name, lambda: array)

    def deferred(self, type: TensorType, name: str, compute: Callable[[], Array]) -> TensorProto:
        """A tensor that is computed only when its turn comes."""
        shape = [int(size) for size in type.shape]
        if math.prod(shape) * type.dtype.itemsize <= _SMALL_BYTES:
            return numpy_helper.from_array(np.asarray(compute(), type.dtype), name)
        code = helper.np_dtype_to_tensor_dtype(type.dtype)
        tensor = TensorProto(name=name, data_type=code, dims=shape)
        location = f"{self._prefix}{len(self._sources)}"
        self._sources[location] = lambda: np.asarray(compute(), type.dtype).reshape(shape)
        refer_to(tensor, location=location)
        return tensor

    def data(self, stub: TensorProto) -> Array:
        locations = (entry.value for entry in stub.external_data if entry.key == "location")
        source = self._sources.get(next(locations, ""))
        return source() if source else read_bytes(stub, self._folder)


@dataclass(frozen=True)
class _Data:
    """The bytes of a stub."""

    length: int
    read: Callable[[], Array]

    def __len__(self) -> int:
        return self.length


def is_too_large(model: ModelProto) -> bool:
    return sum(map(byte_count, _stubs_in(model))) > MAX_INLINE_BYTES


def serialize(
    model: ModelProto, path: Path, stubs: Stubs, *, external: bool = False
) -> dict[Path, Content]:
    """One file. With `external`, or if protobuf cannot hold them, weights go to `<path>.data`."""
    if not (external or is_too_large(model)) or not _stubs_in(model):
        return {path: inline_chunks(model, stubs)}
    model, beside = ModelProto.FromString(model.SerializeToString()), f"{path.name}.data"
    pieces: list[Piece] = []
    offset = 0
    for tensor in _stubs_in(model):
        data = _data_of(tensor, stubs)
        padding = -offset % (_PAGE if len(data) >= 16 * _PAGE else _ALIGNMENT)
        refer_to(tensor, location=beside, offset=offset + padding, length=len(data))
        pieces += [bytes(padding), data]
        offset += padding + len(data)
    return {path.with_name(beside): _chunks(pieces), path: model.SerializeToString()}


def inline_chunks(model: ModelProto, stubs: Stubs) -> Iterator[bytes | memoryview]:
    """The parts of one message that holds all the data."""
    message = model.SerializeToString()

    def fill(field: Field) -> Sequence[Piece]:
        tensor = TensorProto.FromString(message[field.start : field.end])
        if tensor.data_location != TensorProto.EXTERNAL:
            return [message[field.start : field.end]]
        data = _data_of(tensor, stubs)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
        return [tensor.SerializeToString(), *delimited(RAW_DATA, [data])]

    def may_hold_stub(field: Field) -> bool:
        return message.find(b"location", field.start, field.end) >= 0

    return _chunks(splice(message, may_hold_stub, fill))


def with_weights_as_inputs(path: Path) -> bytes:
    """The model in a file, with an input in the place of each large initializer."""
    model = read_model(path)
    graph, listed = model.graph, {value.name for value in model.graph.input}
    for place, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.data_location == TensorProto.EXTERNAL and byte_count(tensor) > 16 * _SMALL_BYTES:
            if tensor.name not in listed:
                value = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                graph.input.append(value)
            del graph.initializer[place]
    return b"".join(inline_chunks(model, Stubs(path.parent)))


def _stubs_in(model: ModelProto) -> list[TensorProto]:
    return [x for x in reversed([*tensors_in(model)]) if x.data_location == TensorProto.EXTERNAL]


def _data_of(tensor: TensorProto, stubs: Stubs) -> _Data:
    stub = TensorProto()
    stub.CopyFrom(tensor)
    return _Data(byte_count(stub), partial(stubs.data, stub))


def _chunks(pieces: Iterable[Piece]) -> Iterator[bytes | memoryview]:
    for piece in pieces:
        if isinstance(piece, _Data):
            yield from (block.view(np.uint8).data for block in blocks(piece.read()))
        else:
            assert isinstance(piece, bytes)
            yield piece
