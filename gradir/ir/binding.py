"""Checks the user's arrays against a graph's inputs, and reads the named sizes off them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gradir.ir.caches import cache_inputs, cache_lengths
from gradir.ir.dims import Symbolic, names_in, static_shape, substitute
from gradir.ir.errors import FeedError, suggest
from gradir.ir.tensor import Tensor
from gradir.ir.types import Array, DType, TensorType, is_float, is_numeric


def bind(
    inputs: Mapping[str, Tensor], feeds: Mapping[str, ArrayLike]
) -> tuple[dict[str, Array], dict[str, int]]:
    """The feeds in the inputs' element types, and the value of each named size.

    Key-value caches are empty if none of them is fed.
    """
    return bind_with(conform, inputs, feeds)


def bind_with(
    accept: Callable[[str, Any, TensorType], Any],
    inputs: Mapping[str, Tensor],
    feeds: Mapping[str, ArrayLike],
) -> tuple[dict[str, Any], dict[str, int]]:
    """As `bind`, with `accept` in the place of `conform`. Its results need only have a shape."""
    if not isinstance(feeds, Mapping):
        raise FeedError(
            f"feeds must be a dict from input names to arrays, not {type(feeds).__name__}",
            hint=f"the inputs are {', '.join(map(repr, inputs))}",
        )
    for name in feeds:
        if name not in inputs:
            raise FeedError(f"the graph has no input named {name!r}", hint=suggest(name, inputs))
    arrays: dict[str, Any] = {}
    sizes: dict[str, int] = {}
    sources: dict[str, str] = {}
    caches = cache_inputs(inputs)
    absent = caches if feeds.keys().isdisjoint(caches) else []
    for name, tensor in inputs.items():
        if name in absent:
            continue
        if name not in feeds:
            raise FeedError(f"input {name!r} ({tensor.type}) was not fed")
        array = arrays[name] = accept(f"input {name!r}", feeds[name], tensor.type)
        for dim, size in zip(tensor.shape, array.shape, strict=True):
            if isinstance(dim, Symbolic) and dim.name:
                source = sources.setdefault(dim.name.text, name)
                if sizes.setdefault(dim.name.text, size) != size:
                    raise FeedError(
                        f"input {name!r} has {dim} = {size}, "
                        f"but input {source!r} has {dim} = {sizes[dim.name.text]}"
                    )
    for name in absent:
        sizes |= dict.fromkeys(cache_lengths(inputs[name]), 0)
        empty = inputs[name].type.with_sizes(sizes)
        arrays[name] = np.zeros(static_shape(empty.shape), empty.dtype)
    for name, tensor in inputs.items():
        for dim, size in zip(tensor.shape, arrays[name].shape, strict=True):
            if isinstance(dim, Symbolic) and not dim.name:
                expected = substitute(dim, sizes)
                if isinstance(expected, int) and expected != size:
                    raise FeedError(f"input {name!r} needs {dim} = {expected}, but has {size}")
    return arrays, sizes


def size_names(inputs: Mapping[str, Tensor]) -> list[str]:
    """The named sizes of the inputs, sorted."""
    return sorted(name.text for name in names_in(d for x in inputs.values() for d in x.shape))


def batch_names(inputs: Mapping[str, Tensor]) -> set[str]:
    """The named sizes on first axes, or on a state's second, which are taken for batch sizes."""
    states = recurrent_states(inputs)
    sizes = (x.shape[name in states] for name, x in inputs.items() if x.ndim)
    return {name.text for name in names_in(sizes)}


def recurrent_states(inputs: Mapping[str, Tensor]) -> set[str]:
    """The inputs like (layers, batch, features), beside a first one that starts with the batch."""
    shapes = {name: x.shape for name, x in inputs.items() if x.ndim}
    if not shapes or isinstance(next(iter(shapes.values()))[0], int):
        return set()
    others = names_in(d for s in shapes.values() if not isinstance(s[0], int) for d in s[1:])
    return {k for k, s in shapes.items() if isinstance(s[0], int) and names_in(s[1:2]) - others}


def conform(label: str, value: ArrayLike, wanted: TensorType) -> Array:
    """`value` as a contiguous array of the wanted element type, rank and fixed sizes."""
    array = host_array(label, value)
    if not is_numeric(array.dtype):
        raise FeedError(f"{label} must hold numbers, but holds {array.dtype}")
    require_shape(label, array.shape, wanted)
    if array.dtype != wanted.dtype:
        array = _convert(label, array, wanted.dtype)
    return array if array.flags.c_contiguous else np.array(array, order="C")


def host_array(label: str, value: Any) -> Array:
    """Whatever NumPy takes for an array, and whatever exports host memory through DLPack."""
    only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
    try:
        return np.from_dlpack(value) if only_dlpack else np.asarray(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise FeedError(f"{label} is not an array: {error}") from None


def require_shape(label: str, shape: tuple[int, ...], wanted: TensorType) -> None:
    """The wanted rank and fixed sizes."""
    if shape == wanted.shape:
        return
    mismatch = f"{label} must be {wanted}, but has shape {shape}"
    if len(shape) != wanted.ndim:
        raise FeedError(f"{mismatch}: rank {len(shape)} instead of {wanted.ndim}")
    for axis, (dim, size) in enumerate(zip(wanted.shape, shape, strict=True)):
        if isinstance(dim, int) and dim != size:
            raise FeedError(f"{mismatch}: size {size} instead of {dim} on axis {axis}")


def _convert(label: str, array: Array, dtype: DType) -> Array:
    """Floats may be rounded to a narrower float. Every other change of a value is refused."""
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if is_float(array.dtype) and is_float(dtype):
            lost = np.isinf(converted) & np.isfinite(array)
        else:
            lost = (converted.astype(array.dtype) != array) | ((converted < 0) != (array < 0))
    if lost.any():
        raise FeedError(
            f"{label} must be {dtype}, and its {array.dtype} value {array[lost].flat[0]} "
            "would not survive the conversion"
        )
    return converted
