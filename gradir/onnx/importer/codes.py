"""Follows quantised activations through integer ops, so that a gradient can pass along them."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence

from gradir.ir import FLOAT32, DType, Node, Tensor, Trait, upstream
from gradir.onnx.opaque import Opaque
from gradir.ops.arithmetic import Add, Maximum, Minimum, Mul, Sub
from gradir.ops.elementwise import Cast, Where
from gradir.ops.gather import Take, TakeAlongAxis
from gradir.ops.pooling import Upsample
from gradir.ops.quantization import ToCodes


def is_quantized(x: object) -> bool:
    """Whether it is a tensor of codes that come from quantising floats."""
    if not isinstance(x, Tensor) or x.dtype.kind not in "iu" or x.dtype.itemsize > 4:
        return False
    return any(isinstance(node.op, ToCodes) for node in upstream([x], operands=_code_operands))


def as_float(x: Tensor, dtype: DType = FLOAT32) -> Tensor:
    """A cast that passes the gradient of quantised activations on."""
    return (_float_codes(x) if is_quantized(x) else x).astype(dtype)


def warn_of_lost_gradient(
    op_type: str, inputs: Iterable[object], results: Iterable[object]
) -> None:
    """For a node that reads quantised activations, if its results are out of a gradient's reach."""
    dtypes = {x.dtype for x in inputs if isinstance(x, Tensor) and is_quantized(x)}

    def is_lost(y: Tensor) -> bool:
        holds_codes = y.dtype in dtypes or (isinstance(y.op, Cast) and y.dtype.kind in "iu")
        return isinstance(y.op, Opaque) or (holds_codes and not is_quantized(y))

    if dtypes and any(isinstance(y, Tensor) and is_lost(y) for y in results):
        message = f"{op_type} reads quantised activations, and passes no gradient back to them"
        warnings.warn(message, stacklevel=2)


def _float_codes(codes: Tensor) -> Tensor:
    """The values of quantised activations, computed in float32 throughout."""
    floats: dict[Tensor, Tensor] = {}
    for node in upstream([codes], operands=_code_operands):
        y, sources = node.outputs[0], _code_operands(node)
        if isinstance(node.op, ToCodes):
            floats[y] = node.inputs[0].astype(FLOAT32)
        elif any(x in floats for x in sources):
            operands = [
                (floats[x] if x in floats else x.astype(FLOAT32)) if x in sources else x
                for x in node.inputs
            ]
            floats[y] = operands[0] if isinstance(node.op, Cast) else node.op(*operands)
    return floats[codes]


def _code_operands(node: Node) -> Sequence[Tensor]:
    """The operands that may be codes, if the op would give the same numbers on floats."""
    op, dtype = node.op, node.outputs[0].dtype
    if isinstance(op, Cast):
        (x,) = node.inputs
        return node.inputs if x.dtype.kind in "iu" and x.dtype.itemsize < dtype.itemsize else ()
    if isinstance(op, Take | TakeAlongAxis) or Trait.VIEW in op.traits:
        return node.inputs[:1]
    if isinstance(op, Where):
        return node.inputs[1:]
    sums_widely = isinstance(op, Add | Sub | Mul) and dtype.itemsize >= 4  # bytes would wrap
    is_exact = (
        Trait.MOVES_DATA in op.traits or isinstance(op, Maximum | Minimum | Upsample) or sums_widely
    )
    return node.inputs if is_exact else ()
