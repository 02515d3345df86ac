"""Examples that the training loop takes by their row numbers."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gradir.ir import Array, Tensor
from gradir.ir.arrays import blocks, release
from gradir.ir.errors import FeedError
from gradir.runtime.batches import Batch, as_arrays, count_examples, require_batch, take_rows

_MOST_HASHED_BYTES = 2**28


class Dataset(ABC):
    """Examples that are read on demand, such as a folder of images.

    `train` and `evaluate` cut it into batches, and shuffle, resume and shard it like arrays.
    """

    lengths: Array | None = None
    """Each example's length, if a batch should hold examples of similar length."""
    fingerprint: str = ""
    """Text that changes with the examples, so that a resumed run can tell."""

    @abstractmethod
    def __len__(self) -> int:
        """The number of examples."""

    @abstractmethod
    def take(self, rows: Array, epoch: int) -> Batch:
        """The batch of these examples. Seed any augmentation by `epoch` and the row."""


class ArrayDataset(Dataset):
    """The rows of arrays, which may be mapped from files larger than the memory."""

    def __init__(self, data: Batch, names: Sequence[str], states: Container[str] = ()) -> None:
        self.arrays, self._states = as_arrays(_select(data, names)), states
        self._examples = count_examples(self.arrays, states)

    def __len__(self) -> int:
        return self._examples

    def take(self, rows: Array, epoch: int) -> Batch:
        batch = take_rows(self.arrays, rows, self._states)
        for array in self.arrays.values():
            release(array)
        return batch


@dataclass(frozen=True, eq=False)
class Rows(Mapping[str, Any]):
    """A batch that is read when it is first used, so that a rank can read only its own part."""

    dataset: Dataset
    names: Sequence[str]
    rows: Array
    epoch: int

    def part(self, cut: slice) -> Rows:
        return replace(self, rows=self.rows[cut])

    @cached_property
    def batch(self) -> dict[str, Any]:
        batch = self.dataset.take(self.rows, self.epoch)
        require_batch(batch)
        return _select(batch, self.names)

    def __getitem__(self, name: str) -> Any:
        return self.batch[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def fingerprint_of(batches: Sequence[Batch], inputs: Mapping[str, Tensor]) -> str:
    """A hash of what the inputs are fed. Of a very large input, it reads evenly spaced rows."""
    digest = hashlib.sha256()
    for name, tensor in sorted(inputs.items()):
        given = [batch.get(name) for batch in batches if isinstance(batch, Mapping)]
        arrays = [x for x in given if isinstance(x, np.ndarray) and x.dtype.kind in "biuf"]
        stride = sum(x.size for x in arrays) * tensor.dtype.itemsize // _MOST_HASHED_BYTES + 1
        for array in arrays:
            digest.update(repr(array.shape).encode())
            for block in blocks(np.atleast_1d(array)[::stride]):
                with np.errstate(all="ignore"):
                    digest.update(block.astype(tensor.dtype, copy=False).view(np.uint8).data)
    return digest.hexdigest()


def _select(data: Batch, names: Sequence[str]) -> dict[str, Any]:
    for name in names:
        if name not in data:
            held = ", ".join(map(repr, data)) or "nothing"
            raise FeedError(f"the data has no array for input {name!r}", hint=f"it has {held}")
    return {name: data[name] for name in names}
