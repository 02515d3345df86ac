import operator

import numpy as np
import pytest

import gradir as gr
from gradir.ir import evaluate
from gradir.ir.dims import (
    as_dim,
    ceil_divide,
    is_negative,
    max_dim,
    min_dim,
    never_negative,
    scale_dim,
    substitute,
)
from gradir.onnx.importer.residues import tidy
from gradir.onnx.importer.tracking import Ratio, is_below_zero
from tests.support.checks import run_exported

N, H = as_dim("n"), as_dim("h")


SIZES = [(1, 1), (1, 6), (7, 2), (4, 9), (90, 3)]


def random_size(seed, n, h):
    """The same expression, over dims or over integers. Any part of it may be negative."""
    rng, values = np.random.default_rng(seed), [n, h, n - h, 3 - n, -h]
    for _ in range(4):
        a, b = (values[index] for index in rng.integers(len(values), size=2))
        small = int(rng.choice([-5, -2, -1, 1, 2, 3, 4, 6]))
        divisor = [n, -h, n + h, 2 * b + 1][rng.integers(4)]
        choices = [
            (rng.choice([operator.add, operator.sub, operator.mul, max_dim, min_dim]), a, b),
            (rng.choice([operator.sub, operator.mul, operator.floordiv, operator.mod]), a, small),
            (rng.choice([operator.floordiv, operator.mod]), [a, small][seed % 2], divisor),
            (scale_dim, a, np.float32(rng.choice([1.3, 0.33333, 1.5]))),
        ]
        combine, left, right = choices[rng.choice(4, p=[0.3, 0.3, 0.3, 0.1])]
        values.append(combine(left, right))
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
    for seed in range(600):
        dim = random_size(seed, N, H)
        for n, h in SIZES:
            value = random_size(seed, n, h)
            assert substitute(dim, {"n": n, "h": h}) == value, dim
            assert not (never_negative(dim) if value < 0 else is_negative(dim)), dim


def test_functions_of_sizes_agree_with_integers():
    functions = {
        lambda x: ceil_divide(x, 3): lambda x: -(-x // 3),
        lambda x: Ratio(x, 4).truncated(): lambda x: int(x / 4),
        is_below_zero: lambda x: x < 0,
        tidy: lambda x: x,
    }
    for seed in range(100):
        dim = random_size(seed, N, N + 2)
        for function, reference in functions.items():
            found = function(dim)
            for n in 1, 2, 5, 12:
                assert substitute(found, {"n": n}) == reference(random_size(seed, n, n + 2)), dim


def test_fixing_one_size_at_a_time_changes_nothing():
    for seed in range(200):
        partly = substitute(random_size(seed, N, H), {"h": 6})
        assert substitute(partly, {"n": 4}) == random_size(seed, 4, 6)


def test_exported_sizes_agree_with_integers_and_load_again(tmp_path):
    x = gr.input("x", (N, H))
    sizes = gr.stack([gr.constant(random_size(seed, N, H)) for seed in range(100)])
    graph = gr.Graph({"sizes": sizes}, inputs=[x])
    gr.save(graph, tmp_path / "sizes.onnx")
    loaded = gr.load(tmp_path / "sizes.onnx")
    for n, h in SIZES:
        feeds = {"x": np.ones((n, h), "f")}
        expected = [random_size(seed, n, h) for seed in range(100)]
        assert run_exported(graph, feeds)["sizes"].tolist() == expected
        assert evaluate(loaded, feeds)["sizes"].tolist() == expected


def test_sizes_print_like_python():
    assert [str(d) for d in (2 * N - 1, (H + 1) // 2, N * H)] == ["2*n - 1", "(h + 1)//2", "h*n"]


def test_a_named_size_is_not_a_python_integer():
    with pytest.raises(gr.ShapeError, match="n is known only at run time"):
        range(N)
