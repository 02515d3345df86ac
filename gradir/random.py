"""Random tensors. Each call, run, step of a loop and shard draws numbers of its own.

The numbers follow from the state `random/seed` and `random/counter`, as dropout's masks do. So a
gradient sees the noise of its run, and a run that resumes draws what it would have drawn.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from gradir import ops
from gradir.ir import (
    FLOAT32,
    FLOAT64,
    INT64,
    DimLike,
    DTypeError,
    OptionError,
    ShapeError,
    Symbolic,
    Tensor,
    TensorLike,
    TensorType,
    as_shape,
)
from gradir.ir.dims import is_negative
from gradir.ir.types import as_dtype, broadcast_shapes, require_kind
from gradir.ops.random import draw, fractions
from gradir.ops.statistics import wide_type

__all__ = ["bernoulli", "normal", "uniform"]


def normal(
    shape: DimLike | Iterable[DimLike],
    mean: TensorLike = 0,
    stddev: TensorLike = 1,
    dtype: DTypeLike | None = None,
    seed: int | None = None,
) -> Tensor:
    """Independent normal numbers. `mean` and `stddev` may be tensors, and then have gradients."""
    type = _result_type(shape, dtype, "f", mean, stddev)
    wide = wide_type(type)
    center, spread = _parameter("mean", mean, wide), _parameter("stddev", stddev, wide)
    if _is_known(stddev) and not np.all(np.asarray(stddev) >= 0):
        raise OptionError(f"stddev must be at least 0, not {stddev!r:.60}")
    hashes = draw(type.shape, seed)
    if wide.dtype == FLOAT64:
        first, second = (fractions(h, 52, FLOAT64) for h in (hashes, draw(type.shape, seed)))
    else:  # one hash has enough bits for both
        first, second = fractions(hashes, 41, FLOAT32), fractions(hashes * 2**41, 23, FLOAT32)
    standard = ops.sqrt(-2 * ops.log(first)) * ops.cos(math.tau * second)  # Box and Muller, 1958
    return (standard * spread + center).astype(type.dtype)


def uniform(
    shape: DimLike | Iterable[DimLike],
    minval: TensorLike = 0,
    maxval: TensorLike | None = None,
    dtype: DTypeLike | None = None,
    seed: int | None = None,
) -> Tensor:
    """Independent uniform numbers from `minval` up to `maxval`, which integers never reach.

    For floats, `maxval` is 1 by default.
    """
    type = _result_type(shape, dtype, "fiu", minval, maxval)
    if maxval is None and not type.is_float:
        raise OptionError(f"maxval is needed to draw {type.dtype}")
    maxval = 1 if maxval is None else maxval
    wide = wide_type(type) if type.is_float else type.with_dtype(INT64)
    low, high = _parameter("minval", minval, wide), _parameter("maxval", maxval, wide)
    if _is_known(minval) and _is_known(maxval):
        _require_range(np.asarray(minval), np.asarray(maxval), type)
    hashes = draw(type.shape, seed)
    if type.is_float:
        bits = ml_dtypes.finfo(type.dtype).nmant  # type: ignore[no-untyped-call]
        offsets = fractions(hashes, bits, wide.dtype) * (high - low)
    else:
        offsets = (hashes % ops.maximum(high - low, 1).astype(hashes.dtype)).astype(INT64)
    return (offsets + low).astype(type.dtype)


def bernoulli(
    shape: DimLike | Iterable[DimLike],
    p: TensorLike = 0.5,
    dtype: DTypeLike = "bool",
    seed: int | None = None,
) -> Tensor:
    """Independent booleans, or zeros and ones, each of which is true with probability `p`."""
    type = wide_type(_result_type(shape, None, "f", p))
    chance = _parameter("p", p, type)
    if _is_known(p) and not np.all((np.asarray(p) >= 0) & (np.asarray(p) <= 1)):
        raise OptionError(f"p must be between 0 and 1, not {p!r:.60}")
    bits = np.finfo(type.dtype).nmant
    return (fractions(draw(type.shape, seed), bits, type.dtype) < chance).astype(dtype)


def _result_type(
    shape: DimLike | Iterable[DimLike], dtype: DTypeLike | None, kinds: str, *parameters: object
) -> TensorType:
    """Without a `dtype`, it is that of the parameters that are tensors, or else float32."""
    if isinstance(shape, Tensor | float):
        raise ShapeError(
            f"{shape.describe() if isinstance(shape, Tensor) else shape} is not a shape",
            hint="the shape comes first, as in bernoulli(p.shape, p)",
        )
    if dtype is None:
        dtype = next((x.dtype for x in parameters if isinstance(x, Tensor)), FLOAT32)
    type = TensorType(as_dtype(dtype), as_shape(shape))
    if any(map(is_negative, type.shape)):
        raise ShapeError(f"cannot draw {type}: a size is negative")
    require_kind("draw", type, kinds)
    return type


def _parameter(name: str, value: TensorLike, type: TensorType) -> Tensor:
    """A parameter of a distribution, in the element type of `type`, to whose shape it must fit."""
    tensor = ops.as_tensor(value, type.dtype)
    if tensor.type.is_float != type.is_float:
        kind = "floats" if type.is_float else "integers"
        raise DTypeError(f"cannot draw {kind} with the {name} {tensor.type}")
    if broadcast_shapes("draw", type, tensor.type) != type.shape:
        raise ShapeError(f"the {name} {tensor.type} does not broadcast to {type}")
    return tensor.astype(type.dtype)


def _is_known(value: TensorLike) -> bool:
    return not isinstance(value, Tensor | Symbolic)


def _require_range(low: np.ndarray, high: np.ndarray, type: TensorType) -> None:
    if type.is_float:
        is_valid = np.isfinite(low) & np.isfinite(high) & (low <= high)
    else:
        limits = np.iinfo(type.dtype)
        is_valid = (limits.min <= low) & (low < high) & (high - 1 <= limits.max)
        if np.any(high.astype(object) - low.astype(object) >= 2**63):
            raise OptionError("cannot draw from a range of 2**63 integers or more")
    if not np.all(is_valid):
        raise OptionError(f"cannot draw {type.dtype} from minval {low} up to maxval {high}")
