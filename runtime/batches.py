"""Turns a data set into the batches of an epoch."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from gradir.ir import Array, OptionError, Tensor
from gradir.ir.errors import FeedError
from gradir.ir.options import require_count
from gradir.runtime.dlpack import length_of, to_host

Batch: TypeAlias = Mapping[str, Any]
Data: TypeAlias = Batch | Iterable[Batch] | Callable[[int], Iterable[Batch]]
DEFAULT_BATCH_SIZE = 32


class ArrayBatches:
    """Rows of arrays. An epoch's order depends on the seed and its number alone, so it resumes."""

    def __init__(
        self,
        data: Batch,
        inputs: Mapping[str, Tensor],
        size: int | None,
        seed: int | None,
        shards: int | None,
    ) -> None:
        for name in inputs:
            if name not in data:
                held = ", ".join(map(repr, data)) or "nothing"
                raise FeedError(f"the data has no array for input {name!r}", hint=f"it has {held}")
        self.arrays = as_arrays({name: data[name] for name in inputs})
        self._examples = count_examples(self.arrays)
        if not self._examples:
            raise FeedError("the data holds no examples")
        fixed = fixed_batch_size(inputs)
        self._size, self._seed = size or fixed * (shards or 1) or DEFAULT_BATCH_SIZE, seed
        self._used = self._examples
        if fixed:
            self._used = _usable_examples(self._used, self._size, fixed, is_sharded=bool(shards))
        self.count: int | None = -(-self._used // self._size)
        self.settings = {"examples": self._examples, "batch size": self._size, "seed": seed}
        """What a run must keep in order to continue."""

    def epoch(self, number: int, start: int = 0) -> Iterator[Batch]:
        order = np.arange(self._examples)
        if self._seed is not None:
            np.random.default_rng([self._seed, number]).shuffle(order)
        for first in range(start * self._size, self._used, self._size):
            yield take_rows(self.arrays, order[first : min(first + self._size, self._used)])


class GivenBatches:
    """The user's own batches: an iterable, or a function from the epoch's number to one."""

    def __init__(self, data: Iterable[Batch] | Callable[[int], Iterable[Batch]]) -> None:
        self._data = data
        try:
            self.count = len(data) if isinstance(data, Sized) else None
        except TypeError:  # a loader over a stream has the method, but no length
            self.count = None
        self.settings: dict[str, int | None] = {}
        self.arrays: dict[str, Array] = {}

    def epoch(self, number: int, start: int = 0) -> Iterator[Batch]:
        batches = self._data if isinstance(self._data, Iterable) else self._data(number)
        return islice(batches, start, None)


Batches: TypeAlias = ArrayBatches | GivenBatches


def as_batches(
    data: Data,
    inputs: Mapping[str, Tensor],
    size: int | None,
    seed: int | None = None,
    shards: int | None = None,
) -> Batches:
    """Arrays are shuffled if there is a seed. `shards` is that of a sharded session."""
    if size is not None:
        require_count("batch_size", size)
    if isinstance(data, Mapping):
        return ArrayBatches(data, inputs, None if size is None else int(size), seed, shards)
    if isinstance(data, np.ndarray | str) or not (isinstance(data, Iterable) or callable(data)):
        raise FeedError(
            f"data must be a dict of arrays or an iterable of them, not {type(data).__name__}",
            hint=f"the inputs are {', '.join(map(repr, inputs))}",
        )
    if size is not None:
        raise OptionError("batch_size applies to a dict of arrays, but the data is in batches")
    return GivenBatches(data)


def as_arrays(batch: Batch) -> dict[str, Array]:
    if not isinstance(batch, Mapping):
        raise FeedError(f"a batch must be a dict of arrays, not {type(batch).__name__}")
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


def _usable_examples(examples: int, size: int, fixed: int, *, is_sharded: bool) -> int:
    """As many as fill whole runs of a model whose batch size is fixed."""
    cause = f"the model's batch size is fixed at {fixed}"
    if size % fixed:
        raise OptionError(f"{cause}, so it cannot take batches of {size}")
    if size != fixed and not is_sharded:
        raise OptionError(f"{cause}, not {size}", hint="a ShardedSession takes any multiple")
    if examples < fixed:
        raise FeedError(f"{cause}, but there are only {examples} examples")
    if left := examples % fixed:
        warnings.warn(f"{cause}, so each pass leaves out {left} examples", stacklevel=5)
    return examples - left
