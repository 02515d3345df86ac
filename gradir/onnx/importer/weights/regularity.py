"""Recognises arrays that a formula made, which training would not have left so regular.

A large array is judged by its first rows, so that most of it need not be read from its file.
"""

from __future__ import annotations

import numpy as np

from gradir.ir import Array

MASKED_OUT = -1e4
_HEAD = 4096
_ROWS, _COLUMNS = 12, 256
_LARGEST_BANK = 1 << 20
_HALF_PRECISION = 4e-3  # tables are often rounded to 16 bits on their way


def head(array: Array) -> Array:
    """The first elements, as a vector."""
    return np.asarray(array.flat[:_HEAD], np.float64)


def is_uniform(array: Array) -> bool:
    values = head(array)
    return bool((values == values[0]).all())


def is_mask(array: Array) -> bool:
    """Whether it holds only 0 and 1, or only 0 and numbers that a softmax leaves out."""
    values = head(array)
    if not ((values <= MASKED_OUT) | (values == 0) | (values == 1)).all():
        return False
    low, high = array.min(), array.max()
    if low <= MASKED_OUT and high == 0:
        return bool(((array <= MASKED_OUT) | (array == 0)).all())
    return bool(low == 0 and high == 1 and np.isin(array, (0, 1)).all())


def has_round_values(array: Array) -> bool:
    """Whether all are multiples of 1/64, as anchors, grids and strides are."""
    values = head(array) * 64
    return bool((values == np.round(values)).all())


def is_counting(array: Array) -> bool:
    """Whether it is 0, 1, 2, ..., which turns a distribution over bins into its mean."""
    is_vector = array.size >= 8 and array.size in array.shape
    return is_vector and np.array_equal(values := head(array), np.arange(len(values)))


def is_geometric(array: Array) -> bool:
    """Whether it falls by a fixed ratio, like rotary frequencies, whose tail may be rescaled."""
    values = head(array)
    if array.size < 4 or array.size not in array.shape or not (values > 0).all():
        return False
    ratios = values[1:] / values[:-1]
    first = ratios[: max(len(ratios) // 4, 3)]
    return bool((ratios < 0.99).all() and np.ptp(first) < _HALF_PRECISION * first[0])


def is_window(array: Array) -> bool:
    """Whether it is a vector that mirrors itself, apart from the first element if periodic."""
    if not 8 <= array.size <= _HEAD or array.size not in array.shape:
        return False
    values = head(array)
    is_bell = len(np.unique(values)) > 3 and np.isclose(values[len(values) // 2], values.max())
    return bool(is_bell) and any(_are_close(v, v[::-1]) for v in (values, values[1:]))


def is_sinusoidal(array: Array) -> bool:
    """Whether waves of several frequencies run along an axis: positions, or a Fourier basis."""
    table = array.squeeze()
    if table.ndim < 2:
        return False
    table = table[(0,) * (table.ndim - 2)]
    for rows in (table[:_ROWS, :_COLUMNS], table[:_ROWS, :_ROWS].T):
        rows = np.asarray(rows, np.float64)
        # The first two rows may be for padding. A basis may have cosines and sines in turns.
        if any(map(_are_waves, (rows, rows[2:], rows[::2]))):
            return True
    return False


def is_filter_bank(array: Array) -> bool:
    """Whether it holds bands with one peak each, in rising order, as a mel filter bank does."""
    values, bank = head(array), array.squeeze()
    is_sparse = (values >= 0).all() and 0 < np.count_nonzero(values) < len(values) / 2
    if bank.ndim != 2 or min(bank.shape) < 3 or bank.size > _LARGEST_BANK or not is_sparse:
        return False
    bank = np.asarray(bank if len(bank) <= len(bank.T) else bank.T, np.float64)
    bank = bank[bank.any(1)]
    starts = np.diff((bank > 0).astype(int), axis=1, prepend=0) == 1
    is_banded = (starts.sum(1) == 1).all() and (np.diff(bank.argmax(1)) >= 0).all()
    return bool(len(bank) > 2 and is_banded and len(np.unique(bank)) > 2)


def is_fixed_filter(array: Array) -> bool:
    """Whether each kernel of a convolution is even or odd, as blurs and edge filters are."""
    taps = int(np.prod(array.shape[2:]))
    if not 3 <= taps <= _HEAD:
        return False
    values = head(array)
    kernels = values[: len(values) // taps * taps].reshape(-1, taps)
    if is_uniform(array):
        return array.shape[1] == 1 and bool(np.isclose(kernels[0].sum(), 1))
    return all(_are_close(k, k[::-1]) or _are_close(k, -k[::-1]) for k in kernels)


def _are_waves(rows: Array) -> bool:
    """Samples of a sinusoid obey x[n - 1] + x[n + 1] = 2 cos(frequency) x[n]."""
    if len(rows) < 5 or (len(rows) - 3) * rows.shape[1] < 8 or not np.isfinite(rows).all():
        return False
    middle, around = rows[1:-1], rows[:-2] + rows[2:]
    energy = np.square(middle).sum(0)
    factors = (around * middle).sum(0)[energy > 0] / energy[energy > 0]
    errors = np.abs(around[:, energy > 0] - factors * middle[:, energy > 0])
    if not factors.size or errors.max() > _HALF_PRECISION * np.sqrt(np.square(rows).mean()):
        return False
    return bool(np.ptp(factors) > 0.05 and np.abs(factors).max() < 2.01)


def _are_close(a: Array, b: Array) -> bool:
    return bool(np.abs(a - b).max() <= 1e-5 * np.abs(a).max())
