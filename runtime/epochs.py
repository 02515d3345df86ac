"""Turns a data set into the batches of an epoch."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import islice
from typing import TypeAlias

import numpy as np

from gradir.ir import Array, OptionError, Tensor
from gradir.ir.binding import recurrent_states
from gradir.ir.errors import FeedError
from gradir.ir.options import require_count
from gradir.runtime.batches import Batch, fixed_batch_size
from gradir.runtime.datasets import ArrayDataset, Dataset, Rows, fingerprint_of

Data: TypeAlias = Batch | Dataset | Iterable[Batch] | Callable[[int], Iterable[Batch]]
DEFAULT_BATCH_SIZE = 32
_MOST_BATCHES_IN_POOL, _LEAST_POOLS = 50, 4


class DatasetBatches:
    """Rows of a data set. An epoch's order depends on the seed and its number, so it resumes."""

    def __init__(
        self,
        data: Batch | Dataset,
        inputs: Mapping[str, Tensor],
        size: int | None,
        seed: int | None,
        shards: int | None,
        extras: Sequence[str],
    ) -> None:
        self._inputs, self._names = inputs, [*inputs, *extras]
        if not isinstance(data, Dataset):
            data = ArrayDataset(data, self._names, recurrent_states(inputs))
        self._dataset = data
        self.arrays = self._dataset.arrays if isinstance(self._dataset, ArrayDataset) else {}
        self._examples = len(self._dataset)
        if not self._examples:
            raise FeedError("the data holds no examples")
        self._lengths = _lengths_of(self._dataset)
        # Shards that were padded one by one would not be the whole batch's rows.
        self._is_lazy = bool(shards) and self._lengths is None
        fixed = fixed_batch_size(inputs)
        self._size, self._seed = size or fixed * (shards or 1) or DEFAULT_BATCH_SIZE, seed
        self._used = self._examples
        if fixed:
            self._used = _usable_examples(self._used, self._size, fixed, is_sharded=bool(shards))
        self.count: int | None = -(-self._used // self._size)
        self.settings = {"examples": self._examples, "batch size": self._size, "seed": seed}
        """What a run must keep in order to continue."""

    def epoch(self, number: int, start: int = 0, stride: int = 1) -> Iterator[Batch]:
        for rows in islice(self._rows(number), start, None, stride):
            taken = Rows(self._dataset, self._names, rows, number)
            yield taken if self._is_lazy else taken.batch

    def fingerprint(self) -> str:
        if self.arrays:
            return fingerprint_of([self.arrays], self._inputs)
        return str(self._dataset.fingerprint)

    def _rows(self, epoch: int) -> Iterable[Array]:
        order = np.arange(self._examples)
        generator = None if self._seed is None else np.random.default_rng([self._seed, epoch])
        if generator:
            generator.shuffle(order)
        if self._lengths is None:
            return _cut(order[: self._used], self._size)
        return _by_length(order[: self._used], self._lengths, self._size, generator)


class GivenBatches:
    """The user's own batches: an iterable, or a function from the epoch's number to one."""

    def __init__(
        self, data: Iterable[Batch] | Callable[[int], Iterable[Batch]], inputs: Mapping[str, Tensor]
    ) -> None:
        self._data, self._inputs = data, inputs
        try:
            self.count = len(data) if isinstance(data, Sized) else None
        except TypeError:  # a loader over a stream has the method, but no length
            self.count = None
        self.settings: dict[str, int | None] = {}
        self.arrays: dict[str, Array] = {}

    def epoch(self, number: int, start: int = 0, stride: int = 1) -> Iterator[Batch]:
        batches = self._data if isinstance(self._data, Iterable) else self._data(number)
        return islice(batches, start, None, stride)

    def fingerprint(self) -> str:
        """Empty if looking at the batches could use them up."""
        is_stored = isinstance(self._data, list | tuple)
        return fingerprint_of([*self.epoch(0)], self._inputs) if is_stored else ""


Batches: TypeAlias = DatasetBatches | GivenBatches


def as_batches(
    data: Data,
    inputs: Mapping[str, Tensor],
    size: int | None,
    seed: int | None = None,
    shards: int | None = None,
    extras: Sequence[str] = (),
) -> Batches:
    """Rows are shuffled if there is a seed. `shards` is that of a sharded session.

    A batch also holds the data's `extras`, which are no inputs.
    """
    if size is not None:
        require_count("batch_size", size)
    if isinstance(data, Mapping | Dataset):
        return DatasetBatches(data, inputs, size and int(size), seed, shards, extras)
    if isinstance(data, np.ndarray | str) or not (isinstance(data, Iterable) or callable(data)):
        raise FeedError(
            "data must be a dict of arrays, an iterable of them or a Dataset, "
            f"not {type(data).__name__}",
            hint=f"the inputs are {', '.join(map(repr, inputs))}",
        )
    if size is not None:
        raise OptionError("batch_size applies to a dict of arrays, but the data is in batches")
    return GivenBatches(data, inputs)


def _cut(order: Array, size: int) -> Iterator[Array]:
    return (order[start : start + size] for start in range(0, len(order), size))


def _by_length(
    order: Array, lengths: Array, size: int, generator: np.random.Generator | None
) -> list[Array]:
    """Batches of similar lengths. Sorting in pools lets an example meet others in each epoch."""
    in_pool = min(max(len(order) // (size * _LEAST_POOLS), _LEAST_POOLS), _MOST_BATCHES_IN_POOL)
    pools = _cut(order, size * in_pool) if generator else [order]
    in_order = (pool[np.argsort(lengths[pool], kind="stable")] for pool in pools)
    batches = [rows for pool in in_order for rows in _cut(pool, size)]
    return [batches[i] for i in generator.permutation(len(batches))] if generator else batches


def _lengths_of(dataset: Dataset) -> Array | None:
    if dataset.lengths is None:
        return None
    if (lengths := np.asarray(dataset.lengths)).shape != (len(dataset),):
        raise FeedError(
            f"the data has {len(dataset)} examples, but its lengths have shape {lengths.shape}"
        )
    return lengths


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
