"""Indexing, operators and element types behave as NumPy's do."""

import operator

import numpy as np
import pytest

import gradir as gr
from gradir import ops
from gradir.ir import evaluate
from tests.support.checks import assert_all_close, run_exported

DATA = np.arange(4 * 5 * 6, dtype=np.float32).reshape(4, 5, 6)


def random_index(rng):
    def bound():
        return None if rng.random() < 0.4 else int(rng.integers(-3, 4))

    kinds = [
        lambda: slice(bound(), bound(), rng.choice([None, 2, 3, -1, -2])),
        lambda: slice(None),
        lambda: int(rng.integers(-4, 4)),
        lambda: rng.integers(-4, 4, [(2,), (3, 1)][rng.integers(2)]),
    ]
    items = [rng.choice(kinds)() for _ in range(rng.integers(4))]
    for extra in (None, ...):
        if rng.random() < 0.3:
            items.insert(rng.integers(len(items) + 1), extra)
    return tuple(items)


@pytest.mark.parametrize("shape", [DATA.shape, ("n", "h", "w")], ids=str)
def test_random_indices(shape):
    rng, x = np.random.default_rng(0), gr.input("x", shape)
    indices = {str(index): index for index in (random_index(rng) for _ in range(300))}
    if not x.type.is_static:  # bounds that cross on a named size are an error
        indices = {name: index for name, index in indices.items() if DATA[index].size}
    graph = gr.Graph({name: x[index] for name, index in indices.items()})
    expected = {name: DATA[index] for name, index in indices.items()}
    assert_all_close(evaluate(graph, {"x": DATA}), expected)
    assert_all_close(run_exported(graph, {"x": DATA}), expected)
    assert_all_close(gr.compile(graph).run({"x": DATA}), expected)


@pytest.mark.parametrize("shape", [DATA.shape, ("n", "h", "w")], ids=str)
def test_slices_are_clamped_to_a_fixed_size_and_checked_against_a_named_one(shape):
    x = gr.input("x", shape)
    cuts = [np.s_[:99], np.s_[-99:2], np.s_[99:], np.s_[3:-3], np.s_[99::-2], np.s_[:-99:-1]]
    graph, expected = gr.Graph({str(c): x[c] for c in cuts}), {str(c): DATA[c] for c in cuts}
    if x.type.is_static:
        assert_all_close(gr.compile(graph).run({"x": DATA}), expected)
    else:
        with pytest.raises(gr.FeedError, match=r"with n = 4.* cannot take 0:99 from axis 0"):
            gr.compile(graph).run({"x": DATA})


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (4, "index 4 is out of range for axis 0"),
        (np.s_[:, [0, -6]], "index -6 is out of range for axis 1"),
        (np.s_[0, 0, 0, 0], "too many indices"),
        (np.s_[::0], "step cannot be 0"),
        (DATA[:, 0, 0] > 0, "must be integer"),
        (1.0, "must be integer"),
    ],
    ids=str,
)
def test_bad_indices_are_refused(index, message):
    with pytest.raises(gr.GradirError, match=message):
        gr.constant(DATA)[index]


def test_a_fed_index_cannot_reach_into_the_next_row():
    session = gr.compile(
        gr.Graph({"y": gr.constant(DATA)[0, gr.input("j", (), "int64")]}), device="cpu"
    )
    assert session.run({"j": -1})["y"].tolist() == DATA[0, -1].tolist()
    for outside in (5, -6):
        with pytest.raises(gr.FeedError, match="bounds"):
            session.run({"j": outside})


def test_operators_take_scalars_and_arrays_on_either_side():
    values, x = np.array([0.5, 1.5, 2, 3.25], np.float32), gr.input("x", (4,))
    outputs, expected = {}, {}
    for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge"]:
        apply = getattr(operator, name)
        for other in [2, 1.5, np.float64(0.75), np.array([[1.0], [2.5]])]:
            for order in (1, -1):
                key = f"{name} {other} {order}"
                outputs[key] = apply(*[x, other][::order])
                expected[key] = apply(*[values, other][::order])
    assert {str(y.dtype) for y in outputs.values()} == {"float32", "bool"}
    assert_all_close(run_exported(gr.Graph(outputs), {"x": values}), expected)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"])
def test_every_integer_type_runs(dtype):
    def results(m, a, b):
        binary = [m.add, m.maximum, m.minimum, m.mod, m.floor_divide, m.less, m.equal]
        unary = [m.sign, m.max, m.min, m.argmax, m.argmin, m.flip]
        found = [f(a, b) for f in binary] + [f(a) for f in unary]
        found += [
            m.where(a < b, a, b),
            m.pad(a, 1),
            m.sum(a // 16),
            (a % 4) @ (b % 4).T,
        ]
        return {f"y{index}": y for index, y in enumerate(found)}

    high = min(np.iinfo(dtype).max // 2, 2**34)
    low = -high if dtype.startswith("i") else 0
    a, b = np.random.default_rng(0).integers(low, high, (2, 3, 8)).astype(dtype) | 1
    if dtype == "int64":
        a[0], b[0] = 2**31 + 5, 7
    graph = gr.Graph(results(ops, *(gr.input(name, (3, 8), dtype) for name in "ab")))
    assert_all_close(run_exported(graph, {"a": a, "b": b}), results(np, a, b))


def test_the_sum_of_bytes_does_not_wrap():
    total = gr.input("x", (4,), "uint8").sum()
    assert gr.compile(gr.Graph({"y": total})).run({"x": [255] * 4})["y"] == 1020
