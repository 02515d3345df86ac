"""Index arithmetic simplifies, and agrees with Python's integers."""

import itertools

import numpy as np
import pytest

from gradir.ir import indices
from gradir.ir.indices import Counter, Index, Lane, ravel, unravel


def value_of(index, values):
    def atom_value(atom):
        match atom:
            case indices.Quotient(operand, _, divisor):
                assert value_of(operand, values) >= 0  # C would round the other way
                return value_of(operand, values) // divisor
            case indices.Remainder(operand, divisor):
                return value_of(operand, values) % divisor
            case indices.Clamped(operand, extent):
                return min(max(value_of(operand, values), 0), extent - 1)
        return values[atom]

    return index.constant + sum(n * atom_value(atom) for atom, n in index.terms.items())


@pytest.mark.parametrize("seed", range(40))
def test_random_expressions_keep_their_values_and_ranges(seed):
    rng, atoms = np.random.default_rng(seed), [Counter(5), Counter(6), Lane(4)]
    points = list(itertools.product(*(range(atom.extent) for atom in atoms)))
    known = [(Index.of(atom), np.array(points)[:, n]) for n, atom in enumerate(atoms)]
    for _ in range(25):
        (a, x), (b, y) = (known[rng.integers(len(known))] for _ in range(2))
        n, shift = int(rng.choice([2, 3, 4, 8, 12])), int(rng.integers(-9, 9))
        options = [(a * n + b, x * n + y), (shift - a, shift - x), (a // n, x // n), (a % n, x % n)]
        options.append((ravel(unravel(a, (1, n, 3)), (1, n, 3)), x))
        known.append(options[rng.integers(len(options))])
        index, expected = known[-1]
        found, confined = (
            np.array([value_of(form, dict(zip(atoms, point, strict=True))) for point in points])
            for form in (index, index.confined(n))
        )
        np.testing.assert_array_equal(found, expected)
        assert index.low <= found.min() and found.max() <= index.high
        assert confined.min() >= 0 and confined.max() < n
        assert (confined == found)[(found >= 0) & (found < n)].all()


def test_a_reshape_and_its_inverse_cancel():
    offset = Index.of(Counter(360))
    assert ravel(unravel(offset, (3, 4, 5, 6)), (3, 4, 5, 6)) == offset


def test_lanes_stay_adjacent_through_aligned_remainders_and_padding():
    position = Index.of(Counter(100)) * 8 + Index.of(Lane(8))
    assert (position % 24).lane_stride == (position - 16).confined(64).lane_stride == 1
    assert (position // 24).lanes == 1
    assert (position % 12).lane_stride is None
