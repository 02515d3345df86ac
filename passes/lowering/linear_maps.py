"""Short programs for multiplying a vector by a small constant matrix, such as a tile transform."""

from __future__ import annotations

from collections import defaultdict
from functools import cache
from itertools import combinations
from typing import NamedTuple, TypeAlias

from gradir.ir import Array

Terms: TypeAlias = dict[int, float]
"""A weighted sum: the number of each value, and its weight."""


class LinearMap(NamedTuple):
    """The values are the vector's elements, followed by the shared sums."""

    shared: list[Terms]
    rows: list[Terms]

    @property
    def operations(self) -> int:
        """Additions and multiply-adds."""
        sums = self.shared + self.rows
        return sum(len(terms) - (1 in terms.values()) for terms in sums)


def factorized(matrix: Array) -> LinearMap:
    """Two terms that stand in the same ratio in several rows are added only once.

    That finds the even and odd parts of Winograd's matrices, and Fourier's butterflies.
    """
    return _factorized(tuple(map(tuple, matrix.tolist())))


@cache
def _factorized(matrix: tuple[tuple[float, ...], ...]) -> LinearMap:
    rows = [{column: weight for column, weight in enumerate(row) if weight} for row in matrix]
    shared: list[Terms] = []
    while pairs := _common_pairs(rows):
        for (a, b, _), having in pairs:
            if len(still := [row for row in having if a in row and b in row]) > 1:
                shared.append({b: 1, a: _snapped(still[0][a] / still[0][b])})
                for row in still:
                    del row[a]
                    row[len(matrix[0]) + len(shared) - 1] = row.pop(b)
    return LinearMap(shared, [{n: _snapped(w) for n, w in row.items()} for row in rows])


def _common_pairs(rows: list[Terms]) -> list[tuple[tuple[int, int, float], list[Terms]]]:
    """With the rows that have each, the commonest first."""
    found = defaultdict(list)
    for row in rows:
        for a, b in combinations(sorted(row), 2):
            found[a, b, round(row[a] / row[b], 9)].append(row)
    common = [entry for entry in found.items() if len(entry[1]) > 1]
    return sorted(common, key=lambda entry: -len(entry[1]))


def _snapped(weight: float) -> float:
    return round(weight) if abs(abs(weight) - 1) < 1e-12 else weight
