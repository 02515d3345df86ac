"""onnxruntime's ops on weights that are quantised in blocks, mostly to 4 bits."""

from __future__ import annotations

import numpy as np

from gradir import ops
from gradir.ir import Constant, Dim, Tensor
from gradir.ir.dims import ceil_divide
from gradir.ir.types import normalize_axis
from gradir.onnx.importer.converters.quantized import to_floats
from gradir.onnx.importer.node import OnnxNode
from gradir.onnx.importer.table import MICROSOFT, UntranslatableError, imports_from
from gradir.ops.quantization import INT8, UINT8, Unpack, dequantize, unpacked_by
from gradir.ops.slicing import slice_axis

_FP4_MAGNITUDES = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_BITSANDBYTES_LEVELS = {
    0: np.concatenate([_FP4_MAGNITUDES, -_FP4_MAGNITUDES]),
    1: np.array([
        -1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0,
        0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
    ]),
}  # fmt: skip
"""By `quant_type`, the value of each code: FP4, and NormalFloat4."""


def restore_unpack(table: Tensor, indices: Tensor) -> Tensor:
    """The op of which this lookup is the imported lowering."""
    assert isinstance(table.op, Constant)
    per_byte, (packed,) = int(table.shape[1]), indices.inputs
    return Unpack(8 // per_byte, table.dtype == INT8)(packed).reshape(*packed.shape, per_byte)


@imports_from(
    MICROSOFT,
    "MatMulNBits",
    K=None,
    N=None,
    bits=4,
    block_size=None,
    accuracy_level=0,
    weight_prepacked=0,
)
def _matmul_n_bits(
    node: OnnxNode,
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`accuracy_level` is the least accuracy that a runtime may compute with, and so always met."""
    node.require(weight_prepacked=0)
    depth, width, block, bits = node["K"], node["N"], node["block_size"], _bits(node)
    if packed.size == 0:
        raise UntranslatableError("its weights are empty")
    count = ceil_divide(depth, block)
    codes = _unpacked(_reshaped(packed, width, count, block * bits // 8), bits, block)
    if zero_points is None:
        zero = ops.constant(1 << (bits - 1), UINT8)
    elif zero_points.type.is_float:
        zero = zero_points.reshape(width, count, 1)
    else:
        zero = _unpacked(_reshaped(zero_points, width, ceil_divide(count * bits, 8)), bits, count)
        zero = zero[..., None]
    scale = scales.reshape(width, count, 1)
    if groups is not None:  # each row of the weight names its block
        codes, groups = _first(codes.reshape(width, count * block), depth), _first(groups, depth)
        scale, zero = (ops.take(p[..., 0], groups, 1) if p.ndim else p for p in (scale, zero))
    weight = dequantize(codes, scale, zero)
    weight = _first(_reshaped(weight, width, weight.size // width), depth)
    y = node.standard("MatMul", x, ops.transpose(weight))
    return y if bias is None else y + bias


@imports_from(
    MICROSOFT,
    "MatMulBnb4",
    K=None,
    N=None,
    block_size=None,
    quant_type=None,
    transB=1,
    training_mode=0,
)
def _matmul_bitsandbytes(node: OnnxNode, x: Tensor, packed: Tensor, peaks: Tensor) -> Tensor:
    """`training_mode` only has onnxruntime skip a faster kernel."""
    node.require(transB=1)
    depth, width, block = node["K"], node["N"], node["block_size"]
    levels = ops.constant(_BITSANDBYTES_LEVELS[node["quant_type"]], peaks.dtype)
    codes = ops.flip(Unpack(4)(packed.reshape(packed.size, 1)), 1)  # the high half comes first
    values = _first(ops.take(levels, codes).reshape(codes.size), depth * width)
    blocks = ops.pad(values, [(0, peaks.size * block - values.size)]).reshape(peaks.size, block)
    weight = _first((blocks * peaks.reshape(peaks.size, 1)).reshape(blocks.size), values.size)
    return node.standard("MatMul", x, ops.transpose(weight.reshape(width, depth)))


@imports_from(
    MICROSOFT, "GatherBlockQuantized", bits=4, block_size=128, gather_axis=0, quantize_axis=1
)
def _gather_blocks(
    node: OnnxNode, data: Tensor, indices: Tensor, scales: Tensor, zero_points: Tensor | None = None
) -> Tensor:
    """The data is 4-bit integers, or bytes with the codes packed along the last axis."""
    rows, axis = (normalize_axis(node[key], data.ndim) for key in ("gather_axis", "quantize_axis"))
    bits, block, is_bytes = _bits(node), node["block_size"], unpacked_by(data) is None
    if is_bytes and (axis != data.ndim - 1 or rows == axis):
        raise UntranslatableError("its bytes are not quantised along their last axis alone")
    if rows == axis:
        return ops.take(to_floats(data, scales, zero_points, axis, block), indices, rows)
    data, scales = (_take_rows(x, indices, rows) for x in (data, scales))
    zero = None if zero_points is None else _take_rows(zero_points, indices, rows)
    if is_bytes:
        data = _unpacked(data, bits, data.shape[-1] * (8 // bits))
        middle = ops.constant(1 << (bits - 1), UINT8)
        zero = middle if zero is None else _unpacked(zero, bits, scales.shape[-1])
    return to_floats(data, scales, zero, axis if axis < rows else axis + indices.ndim - 1, block)


def _bits(node: OnnxNode) -> int:
    if node["bits"] not in (2, 4, 8):
        raise UntranslatableError(f"its codes have {node['bits']} bits, and not 2, 4 or 8")
    return int(node["bits"])


def _take_rows(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Only the rows that are looked up get unpacked."""
    if isinstance(x.op, Unpack) and axis < x.ndim - 1:
        return x.op(ops.take(x.inputs[0], indices, axis))
    return ops.take(x, indices, axis)


def _unpacked(packed: Tensor, bits: int, count: Dim) -> Tensor:
    return _first(packed if bits == 8 else Unpack(bits)(packed), count)


def _first(x: Tensor, count: Dim) -> Tensor:
    """Without the padding at the end of the last axis."""
    return x if x.shape[-1] == count else slice_axis(x, x.ndim - 1, 0, count)


def _reshaped(x: Tensor, *shape: Dim) -> Tensor:
    return x if x.shape == shape else x.reshape(shape)
