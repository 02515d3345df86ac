"""Quantised ops. Each is its float op, between dequantising the operands and quantising the result.

Codes that were computed from floats keep a path for the gradient, which importer/codes.py follows.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto

from gradir import ops
from gradir.ir import FLOAT32, DType, Tensor, derived_from
from gradir.ir.types import normalize_axis
from gradir.onnx.importer.codes import as_float, is_quantized
from gradir.onnx.importer.matching import assume_sizes
from gradir.onnx.importer.node import OnnxNode
from gradir.onnx.importer.table import MICROSOFT, UntranslatableError, imports, imports_from
from gradir.onnx.reading import element_type
from gradir.ops.arithmetic import Mul, Sub
from gradir.ops.convolution import Conv
from gradir.ops.elementwise import Cast
from gradir.ops.products import MatMul
from gradir.ops.quantization import (
    INT8,
    INT32,
    UINT8,
    Dequantize,
    ToCodes,
    dequantize,
    quantize,
    unpacked_by,
)
from gradir.ops.slicing import pad_or_crop, replace_at, slice_axis
from gradir.ops.statistics import widened

WINDOW = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
"""The attributes of a convolution."""
_POOL = ("auto_pad", "ceil_mode", "count_include_pad", "kernel_shape", "pads", "strides")
_HALF_BYTES = {TensorProto.INT4: (INT8, -8, 7), TensorProto.UINT4: (UINT8, 0, 15)}


def to_floats(
    codes: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int = -1, block: int = 0
) -> Tensor:
    """DequantizeLinear: the scale is one number, a vector along `axis`, or one for each block."""
    zero_point = ops.constant(0, codes.dtype) if zero_point is None else zero_point
    source = as_float(codes) if is_quantized(codes) else codes
    split, scale, zero_point = _aligned(source, scale, zero_point, axis, block)
    if source is codes:
        values = dequantize(split, scale, zero_point)
    else:
        values = ((split - as_float(zero_point)) * scale.astype(FLOAT32)).astype(scale.dtype)
    return _joined(values, codes, axis)


def to_codes(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    like: Tensor | None = None,
    axis: int = -1,
    block: int = 0,
) -> Tensor:
    """QuantizeLinear. Without a zero point, the codes have the type of `like`, or are uint8."""
    if zero_point is None:
        zero_point = ops.constant(0, UINT8 if like is None else like.dtype)
    return _to_range(x, scale, zero_point, _range_of(zero_point), axis, block)


def scale_integer_product(product: Tensor, scales: Tensor) -> Tensor | None:
    """`product * scales` with each scale moved to its operand, as a dynamic quantiser splits them.

    The product then reads the weight itself, like that of a float model, and can take an adapter.
    """
    match product, scales:
        case (
            Tensor(
                MatMul(False, False) | Conv(),
                [Tensor(Mul(), [x, unit]), Tensor(Dequantize(), [codes, one, zero])],
            ),
            Tensor(Mul(), [of_x, of_weight]),
        ) if (
            ops.scalar_value(one) == ops.scalar_value(unit) == 1
            and of_x.size == 1
            and scales.ndim <= 1
        ):
            per_column = isinstance(product.op, MatMul) and of_weight.shape == codes.shape[-1:]
            if per_column or of_weight.size == 1:
                scaled = x * of_x
                with derived_from(product.origin):
                    return product.op(scaled, dequantize(codes, of_weight, zero))
    return None


def restore_dequantize(centered: Tensor, scale: Tensor) -> Tensor:
    """The op of which `centered * scale` is the imported lowering."""
    match centered:
        case Tensor(Sub(), [Tensor(Cast(), [codes]), zero]) if codes.dtype.kind in "iu":
            is_cast = isinstance(zero.op, Cast) and not zero.inputs[0].type.is_float
            return Dequantize()(codes, scale, zero.inputs[0] if is_cast else zero)
    return centered * scale


@imports("DequantizeLinear")
@imports_from(MICROSOFT, "DequantizeLinear", axis=1)
def _dequantize(node: OnnxNode, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    if code := node.get("output_dtype"):
        scale = scale.astype(element_type(code, "its result"))
    return to_floats(x, scale, zero, node.get("axis", 1), node.get("block_size", 0))


@imports("QuantizeLinear")
@imports_from(MICROSOFT, "QuantizeLinear", axis=1)
def _quantize(node: OnnxNode, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    if node.get("precision"):
        node.require(precision=TensorProto.FLOAT)
    code = node.get("output_dtype") or TensorProto.UINT8
    if zero is None and code in _HALF_BYTES:
        limits = _HALF_BYTES[code]
        zero = ops.constant(0, limits[0])
    else:
        zero = ops.constant(0, element_type(code, "its result")) if zero is None else zero
        limits = _range_of(zero)
    x = x if x.type.is_float else x.astype(FLOAT32)
    return _to_range(x, scale, zero, limits, node.get("axis", 1), node.get("block_size", 0))


@imports("DynamicQuantizeLinear")
def _quantize_dynamically(node: OnnxNode, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    fixed = ops.stop_gradient(x)  # the range is chosen so that it changes the values least
    low, high = ops.minimum(fixed.min(), 0), ops.maximum(fixed.max(), 0)
    scale = ops.where(high > low, (high - low) / 255, 1)
    zero_point = ops.round(ops.clip(-low / scale, 0, 255)).astype(UINT8)
    return to_codes(x, scale, zero_point), scale, zero_point


@imports("MatMulInteger", "ConvInteger")
def _integer_product(
    node: OnnxNode, x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None
) -> Tensor:
    if not (is_quantized(x) or is_quantized(w)):
        raise UntranslatableError("its operands are integers that do not come from floats")
    one, is_conv = ops.constant(1, FLOAT32), node.op_type == "ConvInteger"
    x, w = to_floats(x, one, x_zero, -2), to_floats(w, one, w_zero, 0 if is_conv else -1)
    product = node.standard("Conv" if is_conv else "MatMul", x, w, **node.attributes(*WINDOW))
    return ToCodes(INT32)(product)


@imports("QLinearMatMul")
def _quantized_matmul(node: OnnxNode, *operands: Any) -> Tensor:
    a, b = _along(-2, *operands[:3]), to_floats(*operands[3:6])
    return to_codes(node.standard("MatMul", widened(a), widened(b)), *operands[6:])


@imports("QLinearConv")
def _quantized_conv(node: OnnxNode, *operands: Any) -> Tensor:
    x, w, result, bias = operands[:3], operands[3:6], operands[6:8], _optional(operands, 8)
    bias = None if bias is None else to_floats(bias, x[1] * w[1], None)
    floats = to_floats(*x), _along(0, *w), bias
    return to_codes(node.standard("Conv", *floats, **node.attributes(*WINDOW)), *result)


@imports_from(MICROSOFT, "QGemm", alpha=1.0, transA=0, transB=0)
def _quantized_gemm(node: OnnxNode, *operands: Any) -> Tensor:
    a, b, (bias, scale, zero) = operands[:3], operands[3:6], (*operands[6:], None, None, None)[:3]
    bias = None if bias is None else to_floats(bias, a[1] * b[1] * node["alpha"], None)
    floats = to_floats(*a), _along(0 if node["transB"] else 1, *b), bias
    y = node.standard("Gemm", *floats, **node.attributes("alpha", "transA", "transB"))
    return y if scale is None else to_codes(y, scale, zero, like=a[0])


@imports_from(MICROSOFT, "MatMulIntegerToFloat")
def _scaled_matmul(
    node: OnnxNode,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    if a_scale.size != 1:  # onnxruntime's optimiser may swap the two
        a_scale, b_scale = b_scale, a_scale
    if a_scale.size != 1:
        raise UntranslatableError("neither of its scales is one number")
    y = node.standard("MatMul", to_floats(a, a_scale, a_zero), to_floats(b, b_scale, b_zero))
    return y if bias is None else y + bias


@imports_from(MICROSOFT, "DynamicQuantizeMatMul")
def _dynamic_matmul(
    node: OnnxNode,
    a: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    codes, a_scale, a_zero = _quantize_dynamically(node, a)
    return _scaled_matmul(node, codes, b, a_scale, b_scale, a_zero, b_zero, bias)


@imports_from(MICROSOFT, "QLinearAdd", "QLinearMul")
def _quantized_binary(node: OnnxNode, *operands: Any) -> Tensor:
    y = node.standard(_float_op(node), to_floats(*operands[:3]), to_floats(*operands[3:6]))
    return to_codes(y, operands[6], _optional(operands, 7), like=operands[0])


@imports_from(MICROSOFT, "QLinearSigmoid")
@imports_from(MICROSOFT, "QLinearLeakyRelu", alpha=0.01)
@imports_from(MICROSOFT, "QLinearSoftmax", axis=-1, opset=None)
@imports_from(MICROSOFT, "QLinearGlobalAveragePool", channels_last=0)
@imports_from(MICROSOFT, "QLinearAveragePool", channels_last=0, **dict.fromkeys(_POOL))
def _quantized_unary(node: OnnxNode, *operands: Any) -> Tensor:
    x = to_floats(*operands[:3])
    if node.get("opset", 13) < 13 and normalize_axis(node["axis"], x.ndim) < x.ndim - 1:
        raise UntranslatableError("it takes the softmax over several axes")
    first, last = (1, -1) if node.get("channels_last") else (1, 1)
    attributes = node.attributes("alpha", "axis", *_POOL)
    y = node.standard(_float_op(node), _moved(x, last, first), **attributes)
    return to_codes(_moved(y, first, last), operands[3], _optional(operands, 4), like=operands[0])


@imports_from(MICROSOFT, "QLinearConcat", axis=None)
def _quantized_concat(node: OnnxNode, scale: Tensor, zero: Tensor, *operands: Any) -> Tensor:
    parts = [to_floats(*operands[start : start + 3]) for start in range(0, len(operands), 3)]
    return to_codes(node.standard("Concat", *parts, axis=node["axis"]), scale, zero)


def _along(axis: int, codes: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    return to_floats(codes, scale, zero_point, axis)


def _float_op(node: OnnxNode) -> str:
    return node.op_type.removeprefix("QLinear")


def _optional(operands: tuple[Tensor | None, ...], index: int) -> Tensor | None:
    return operands[index] if index < len(operands) else None


def _moved(x: Tensor, source: int, destination: int) -> Tensor:
    return x if source == destination else ops.moveaxis(x, source, destination)


def _range_of(zero_point: Tensor) -> tuple[DType, int, int]:
    """The type of the codes that go with it, and their least and greatest values."""
    unpack, limits = unpacked_by(zero_point), np.iinfo(zero_point.dtype)
    if unpack is None:
        return zero_point.dtype, int(limits.min), int(limits.max)
    return zero_point.dtype, int(unpack.table().min()), int(unpack.table().max())


def _to_range(
    x: Tensor, scale: Tensor, zero: Tensor, limits: tuple[DType, int, int], axis: int, block: int
) -> Tensor:
    dtype, low, high = limits
    blocks, scale, zero = _aligned(x, scale, zero, axis, block)
    return ToCodes(dtype)(_joined(quantize(blocks, scale, zero, low, high), x, axis))


def _aligned(x: Tensor, scale: Tensor, zero: Tensor, axis: int, block: int) -> list[Tensor]:
    """The three in shapes that broadcast. Blocks get an axis of their own, after `axis`."""
    if scale.size == zero.size == 1:
        return [x, *(p.reshape(()) if p.ndim else p for p in (scale, zero))]
    axis = normalize_axis(axis, x.ndim)
    if not block:
        vectors = [p for p in (scale, zero) if p.size != 1]
        x = assume_sizes(x, {axis: vectors[0].size}) if vectors[0].ndim == 1 else x
        shape = (x.shape[axis], *[1] * (x.ndim - 1 - axis))
        return [
            x,
            *(p.reshape(shape) if p in vectors and p.ndim == 1 else p for p in (scale, zero)),
        ]
    count = scale.shape[axis]
    x = assume_sizes(x, {other: n for other, n in enumerate(scale.shape) if other != axis})
    padding = count * block - x.shape[axis]
    if isinstance(padding, int) and not 0 <= padding < block:
        raise ValueError(f"its scale {scale.type} does not fit {x.type} in blocks of {block}")
    x = pad_or_crop(x, replace_at([(0, 0)] * x.ndim, axis, (0, padding)))
    blocks = x.reshape(*x.shape[:axis], count, block, *x.shape[axis + 1 :])
    return [blocks, *(ops.expand_dims(p, axis + 1) if p.ndim else p for p in (scale, zero))]


def _joined(blocks: Tensor, like: Tensor, axis: int) -> Tensor:
    """Undoes what `_aligned` has done to the shape of `like`."""
    if blocks.ndim == like.ndim:
        return blocks
    axis, shape = normalize_axis(axis, like.ndim), blocks.shape
    padded = blocks.reshape(*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])
    cut = like.shape[axis] - padded.shape[axis]
    return slice_axis(padded, axis, 0, like.shape[axis]) if cut != 0 else padded
