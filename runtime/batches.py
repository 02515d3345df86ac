"""A batch: a dict of arrays, with the examples on the first axis, or a state's on the second."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any, TypeAlias

import numpy as np

from gradir.ir import Array, Tensor
from gradir.ir.binding import recurrent_states
from gradir.ir.errors import FeedError
from gradir.runtime.dlpack import length_of, to_host

Batch: TypeAlias = Mapping[str, Any]


def require_batch(batch: Batch) -> None:
    if not isinstance(batch, Mapping):
        raise FeedError(f"a batch must be a dict of arrays, not {type(batch).__name__}")


def as_arrays(batch: Batch) -> dict[str, Array]:
    require_batch(batch)
    return {name: to_host(f"the data for input {name!r}", value) for name, value in batch.items()}


def count_examples(batch: Batch, states: Container[str] = ()) -> int:
    """The length of the first axis, or of the second in `states`. Scalars hold for all examples."""
    shapes = {name: np.shape(value)[name in states :] for name, value in batch.items()}
    lengths = {name: shape[0] for name, shape in shapes.items() if shape}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name!r} has {length}" for name, length in lengths.items())
        raise FeedError(f"the arrays differ in their number of examples: {listed}")
    return next(iter(lengths.values()), 1)


def batch_size_of(batch: Batch, inputs: Mapping[str, Tensor]) -> int:
    """The number of examples in a batch that a session has accepted."""
    return next((length_of(batch[name]) for name, x in inputs.items() if x.ndim), 1)


def take_rows(
    arrays: Mapping[str, Array], rows: Array | slice, states: Container[str] = ()
) -> dict[str, Array]:
    def take(name: str, array: Array) -> Array:
        if name in states and array.ndim > 1:
            return array[:, rows]
        return array[rows] if array.ndim else array

    return {name: take(name, array) for name, array in arrays.items()}


def fixed_batch_size(inputs: Mapping[str, Tensor]) -> int:
    """0 if any size will do."""
    states = recurrent_states(inputs)
    first = (x.shape[0] for name, x in inputs.items() if x.ndim and name not in states)
    return next((size for size in first if isinstance(size, int)), 0)
