"""A data set of token sequences, which are padded batch by batch."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from gradir.ir import Array, Tensor
from gradir.runtime.datasets import Dataset
from gradir.tools.datasets.token_inputs import TokenInputs
from gradir.tools.datasets.tokenizing import Tokens


class Texts(Dataset):
    """Sequences for a model's `inputs`, and `columns` with a row for each, such as its label.

    `targets` is the name of an input that gets the ids to predict, and the value of its other
    places. Sequences are padded on the right, to the batch's longest or the model's fixed length.
    """

    def __init__(
        self,
        sequences: Sequence[Tokens],
        inputs: Mapping[str, Tensor],
        pad_id: int,
        columns: Mapping[str, Array],
        targets: tuple[str, int] | None = None,
    ) -> None:
        self._inputs, self._names = inputs, TokenInputs.among(inputs)
        self._pad_id, self._columns, self._targets = pad_id, columns, targets
        self._tokens = Tokens(*map(np.concatenate, zip(*sequences, strict=True)))
        self._lengths = np.array([len(sequence.ids) for sequence in sequences])
        self._starts = np.cumsum(self._lengths) - self._lengths
        length = inputs[self._names.ids].shape[1]
        self._fixed_length = length if isinstance(length, int) else 0
        self.lengths = None if self._fixed_length else self._lengths
        digest = hashlib.sha256()
        for array in (*self._tokens, self._lengths, *columns.values()):
            digest.update(array.data)
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._lengths)

    @property
    def token_count(self) -> int:
        return len(self._tokens.ids)

    def take(self, rows: Array, epoch: int) -> dict[str, Array]:
        lengths, names = self._lengths[rows, None], self._names
        positions = np.arange(self._fixed_length or lengths.max())
        is_token = positions < lengths
        places = self._starts[rows, None] + positions * is_token
        ids, types, is_target = (values[places] for values in self._tokens)
        by_name = {
            names.ids: np.where(is_token, ids, self._pad_id),
            names.mask: is_token,
            names.positions: np.broadcast_to(positions, is_token.shape),
            names.types: types * is_token,
        }
        batch = {name: by_name[name].astype(x.dtype) for name, x in self._inputs.items()}
        if self._targets:
            name, ignored = self._targets
            batch[name] = np.where(is_token & is_target, ids.astype(np.int64), ignored)
        return batch | {name: column[rows] for name, column in self._columns.items()}
