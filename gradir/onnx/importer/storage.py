"""Stored tensors of types that gradir lacks: codes below 8 bits, and strings as class labels."""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from onnx import NodeProto, TensorProto

from gradir.ir import Array, Tensor
from gradir.ir.arrays import freeze
from gradir.ir.errors import FileError
from gradir.onnx.importer.attributes import warn_of_string_labels
from gradir.onnx.reading import read_array, read_bytes
from gradir.ops.quantization import Unpack

_PACKED_TYPES: dict[int, Unpack] = {
    TensorProto.UINT4: Unpack(4),
    TensorProto.INT4: Unpack(4, signed=True),
    TensorProto.UINT2: Unpack(2),
    TensorProto.INT2: Unpack(2, signed=True),
}


def read_stored(
    tensor: TensorProto, folder: Path, nodes: Iterable[NodeProto]
) -> tuple[Array, TensorProto | None]:
    """Its array, and the tensor itself if the array holds it packed. Labels become numbers."""
    if unpack := _PACKED_TYPES.get(tensor.data_type):
        return _packed_bytes(tensor, folder, unpack.per_byte), tensor
    if tensor.data_type == TensorProto.STRING and len(tensor.dims) == 1:
        readers = {node.op_type for node in nodes if tensor.name in node.input}
        if readers == {"ArrayFeatureExtractor"}:
            warn_of_string_labels([label.decode(errors="replace") for label in tensor.string_data])
            return freeze(np.arange(len(tensor.string_data))), None
    return read_array(tensor, folder), None


def unpacked(leaf: Tensor, tensor: TensorProto | None) -> Tensor:
    """What the nodes read, where the leaf holds the array of `read_stored`."""
    if tensor is None:
        return leaf
    codes, shape = _PACKED_TYPES[tensor.data_type](leaf), tuple(tensor.dims)
    return codes if codes.shape == shape else codes[: math.prod(shape)].reshape(shape)


def _packed_bytes(tensor: TensorProto, folder: Path, per_byte: int) -> Array:
    """In rows if those fill their bytes, and else as one vector."""
    data, dims = read_bytes(tensor, folder), list(tensor.dims)
    if min(dims, default=0) < 0 or data.size != -(-math.prod(dims) // per_byte):
        raise FileError(f"the data of tensor {tensor.name!r} does not fit its shape {dims}")
    has_whole_rows = bool(dims) and dims[-1] % per_byte == 0
    return data.reshape(*dims[:-1], dims[-1] // per_byte) if has_whole_rows else data
