"""A batch: a dict of arrays whose first axis holds the examples."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from gradir.ir import Array, Tensor
from gradir.ir.errors import FeedError
from gradir.runtime.dlpack import length_of, to_host

Batch: TypeAlias = Mapping[str, Any]


def require_batch(batch: Batch) -> None:
    if not isinstance(batch, Mapping):
        raise FeedError(f"a batch must be a dict of arrays, not {type(batch).__name__}")


def as_arrays(batch: Batch) -> dict[str, Array]:
    require_batch(batch)
    return {name: to_host(f"the data for input {name!r}", value) for name, value in batch.items()}


def count_examples(batch: Batch) -> int:
    """The length of the first axis, which all arrays share. Scalars hold for every example."""
    lengths = {name: shape[0] for name, value in batch.items() if (shape := np.shape(value))}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name!r} has {length}" for name, length in lengths.items())
        raise FeedError(f"the arrays differ in their number of examples: {listed}")
    return next(iter(lengths.values()), 1)


def batch_size_of(batch: Batch, inputs: Mapping[str, Tensor]) -> int:
    """The number of examples in a batch that a session has accepted."""
    return next((length_of(batch[name]) for name, x in inputs.items() if x.ndim), 1)


def take_rows(arrays: Mapping[str, Array], rows: Array | slice) -> dict[str, Array]:
    return {name: array[rows] if array.ndim else array for name, array in arrays.items()}


def fixed_batch_size(inputs: Mapping[str, Tensor]) -> int:
    """0 if any size will do."""
    first = (tensor.shape[0] for tensor in inputs.values() if tensor.ndim)
    return next((size for size in first if isinstance(size, int)), 0)
