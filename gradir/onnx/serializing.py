"""A model as the bytes of its files."""

from __future__ import annotations

import math
from pathlib import Path

from onnx import ModelProto, TensorProto, helper

MAX_INLINE_BYTES = 1_800_000_000  # protobuf ends at 2 GiB, and the nodes need room too
_SMALL_BYTES = 1024  # shape inference must be able to read sizes and axes
_ALIGNMENT = 1 << 16  # lets a reader map each tensor into memory


def is_too_large(model: ModelProto) -> bool:
    return sum(map(_byte_count, model.graph.initializer)) > MAX_INLINE_BYTES


def serialize(model: ModelProto, path: Path) -> dict[Path, bytes]:
    """One file; but weights that protobuf cannot hold move out of `model`, into `<path>.data`."""
    if not is_too_large(model):
        return {path: model.SerializeToString()}
    beside = path.with_name(f"{path.name}.data")
    chunks: list[bytes] = []
    offset = 0
    for tensor in model.graph.initializer:
        if (length := _byte_count(tensor)) > _SMALL_BYTES:
            chunks += [tensor.raw_data, bytes(-length % _ALIGNMENT)]
            tensor.ClearField("raw_data")
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {"location": beside.name, "offset": offset, "length": length}.items():
                tensor.external_data.add(key=key, value=str(value))
            offset += length + len(chunks[-1])
    return {beside: b"".join(chunks), path: model.SerializeToString()}


def _byte_count(tensor: TensorProto) -> int:
    return math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
