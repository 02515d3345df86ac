"""Ties the copies that an exporter made of one parameter, such as a table and its transpose."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np

from gradir.ir import Array
from gradir.ir.arrays import have_equal_bytes, release
from gradir.onnx.importer.weights.names import is_generated
from gradir.onnx.importer.weights.pytorch import Record
from gradir.onnx.importer.weights.stored import Contents, Kind

_CORNER = 8
_BANDS, _LEAST_BAND_BYTES = 16, 1 << 20
_CALL_NUMBER = re.compile(r"_\d+(?=\.)")


def tie_copies(contents: Contents, record: Record | None) -> None:
    """Move each copy out of the weights, and into the places of its original."""
    weights = contents.weights
    matrices = [k for k, w in weights.items() if w.kind is Kind.PARAMETER and w.array.ndim == 2]
    shapes = Counter(frozenset(weights[name].array.shape) for name in matrices)
    matrices = [name for name in matrices if shapes[frozenset(weights[name].array.shape)] > 1]
    # An original is a table if there is one, or else has a name of its own.
    matrices.sort(key=lambda name: (not _is_table(contents, name), is_generated(name)))
    originals: dict[Hashable, list[str]] = {}
    for name in matrices:
        array = weights[name].array
        candidates = [
            (original, transposed)
            for transposed in (False, True)
            for original in originals.get(_sample(array.T if transposed else array), ())
        ]
        for original, transposed in candidates:
            evidence = _evidence(contents, record, original, name, transposed)
            if evidence is not None and _are_equal(weights[original].array, array, transposed):
                _tie(contents, original, name, transposed, evidence)
                break
        else:
            originals.setdefault(_sample(array), []).append(name)


def _sample(matrix: Array) -> Hashable:
    return matrix.shape, matrix.dtype, _corner(matrix).tobytes()


def _corner(matrix: Array) -> Array:
    corner = matrix[:_CORNER, :_CORNER].copy()
    release(matrix)
    return corner


def _evidence(
    contents: Contents, record: Record | None, original: str, copy: str, transposed: bool
) -> str | None:
    """None if equal values would not make them one. Otherwise why they do, if that is a guess.

    Equal values are not enough: layers may start as copies of one another, or as zeros.
    """
    if record and (owners := record.tensors_behind(original)) and record.tensors_behind(copy):
        return "" if owners == record.tensors_behind(copy) else None
    corner = _corner(contents.weights[copy].array)
    if len(np.unique(corner)) <= min(corner.size // 2, 3):
        return None
    first, second = ((*contents.weights[name].aliases, name)[0] for name in (original, copy))
    if _is_same_module(first, second):
        return ""
    is_tied_table = _is_table(contents, original) and not _is_table(contents, copy)
    if is_tied_table or (transposed and not np.array_equal(corner, corner.T)):
        return f"tied to {copy}, which is {'its transpose' if transposed else 'equal to it'}"
    return None


def _is_same_module(first: str, second: str) -> bool:
    """The scope of a module's second call ends in `_1`."""
    ends = (match.span() for match in _CALL_NUMBER.finditer(second))
    return first in (second, *(second[:start] + second[end:] for start, end in ends))


def _is_table(contents: Contents, name: str) -> bool:
    reads = [(node.op_type, slot) for node, slot in contents.readers[name]]
    return ("Gather", 0) in reads or ("EmbedLayerNormalization", 2) in reads


def _are_equal(original: Array, copy: Array, transposed: bool) -> bool:
    """In full, but with only a band of each matrix's rows in memory at a time."""
    if not transposed:
        return have_equal_bytes(original, copy)
    for columns in _bands(copy):
        for rows in _bands(original):
            is_equal = np.array_equal(original[rows, columns], copy[columns, rows].T)
            release(original[rows])
            if not is_equal:
                release(copy)
                return False
        release(copy[columns])
    return True


def _bands(matrix: Array) -> Iterator[slice]:
    height = -(-len(matrix) // min(matrix.nbytes // _LEAST_BAND_BYTES + 1, _BANDS))
    return (slice(start, start + height) for start in range(0, len(matrix), height))


def _tie(contents: Contents, name: str, copy_name: str, transposed: bool, guess: str) -> None:
    original, copy = contents.weights[name], contents.weights.pop(copy_name)
    original.places += (replace(copy.places[0], transposed=transposed),)
    names = [*(original.aliases or [name]), *copy.aliases, copy_name]
    original.aliases = tuple(dict.fromkeys(names))
    original.guess = guess or original.guess
