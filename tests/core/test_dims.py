import operator

import numpy as np
import pytest

import gradir as gr
from gradir.ir.dims import as_dim, is_negative, max_dim, min_dim, never_negative, substitute
from tests.support.checks import run_exported

N, H = as_dim("n"), as_dim("h")


def random_size(seed, n, h):
    """The same expression, over dims or over integers."""
    rng, values = np.random.default_rng(seed), [n, h]
    for _ in range(5):
        a, b = (values[index] for index in rng.integers(len(values), size=2))
        small = int(rng.integers(1, 5))
        choices = [
            (rng.choice([operator.add, operator.sub, operator.mul, max_dim, min_dim]), b),
            (rng.choice([operator.sub, operator.mul, operator.floordiv, operator.mod]), small),
        ]
        combine, other = choices[rng.integers(2)]
        values.append(combine(a, other))
    return values[-1]


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (N + H - N, H),
        ((N + 1) * (N - 1), N * N - 1),
        (N * H * 6 // (2 * H), 3 * N),
        ((N * H + N) // (H + 1), N),
        ((2 * H + 1) // 2, H),
        (H // 2 // 3, H // 6),
        (((H + 1) // 2 + 1) // 2, (H + 3) // 4),
        (4 * N % 2, 0),
        (max_dim(N, H), max_dim(H, N)),
        (max_dim(N, H) + min_dim(N, H), N + H),
        (max_dim(N, 1), N),
    ],
    ids=str,
)
def test_equal_sizes_have_one_form(left, right):
    assert left == right
    assert hash(left) == hash(right)


def test_expressions_and_their_signs_agree_with_integers():
    for seed in range(200):
        dim = random_size(seed, N, H)
        for n, h in [(1, 1), (1, 6), (7, 2), (4, 9)]:
            value = random_size(seed, n, h)
            assert substitute(dim, {"n": n, "h": h}) == value, dim
            assert not (never_negative(dim) if value < 0 else is_negative(dim)), dim


def test_exported_sizes_agree_with_integers():
    x = gr.input("x", (N, H))
    sizes = gr.stack([gr.constant(random_size(seed, N, H)) for seed in range(100)])
    for n, h in [(1, 6), (7, 2)]:
        found = run_exported(gr.Graph({"sizes": sizes}, inputs=[x]), {"x": np.ones((n, h), "f")})
        assert found["sizes"].tolist() == [random_size(seed, n, h) for seed in range(100)]


def test_sizes_print_like_python():
    assert [str(d) for d in (2 * N - 1, (H + 1) // 2, N * H)] == ["2*n - 1", "(h + 1)//2", "h*n"]


def test_a_named_size_is_not_a_python_integer():
    with pytest.raises(gr.ShapeError, match="n is known only at run time"):
        range(N)
