"""Which sizes a session leaves dynamic, and the arithmetic that a dynamic plan relies on."""

import itertools

import numpy as np
import pytest

import gradir as gr
from gradir import nn, optim
from gradir.ir import Index
from gradir.ir.dims import Name, Span, ceil_divide, dim_of, evaluate_dim, min_dim
from gradir.ir.indices import Counter, Quotient, Remainder, ravel, unravel
from gradir.ir.spans import common_divisor, is_at_most
from gradir.passes import peak_memory
from tests.support.checks import assert_close


def row_sums(**options):
    return gr.compile(
        gr.Graph({"y": gr.sum(gr.input("x", ("n", "t")), 1)}), device="cpu", **options
    )


def run(session, *shapes):
    for shape in shapes:
        x = np.random.default_rng(0).normal(size=shape).astype("f")
        assert_close(session.run({"x": x})["y"], x.sum(1))


def planned(session, n, t):
    return tuple(map(str, session.plan({"n": n, "t": t}).graph.inputs["x"].shape))


@pytest.mark.parametrize("kernels", ["portable", "generated"])
def test_only_the_size_that_keeps_changing_is_dynamic(kernels):
    session = row_sums(kernels=kernels)
    run(session, (4, 5), (4, 6), (4, 5))
    assert planned(session, 4, 6) == ("4", "6")
    run(session, *((4, t) for t in range(1, 51)))
    assert planned(session, 4, 6) == ("4", "t")
    assert len(session._program._executables) == 1
    assert session.plan({"n": 4, "t": 6}).kernels == kernels


def test_a_plan_is_made_again_for_sizes_that_it_does_not_cover():
    session = row_sums()
    run(session, (2, 2), (3, 3), (4, 4))
    assert planned(session, 9, 9) == ("n", "n")
    run(session, (4, 5), (4, 5000), (0, 3), (3, 3))
    assert planned(session, 9, 9) == ("n", "t")
    assert planned(session, 0, 3) == ("0", "3")


def test_sizes_that_stay_get_a_plan_of_their_own():
    session = row_sums()
    run(session, (2, 3), (3, 4), (4, 6), *[(5, 7)] * 300, (6, 2))
    assert (planned(session, 5, 7), planned(session, 6, 2)) == (("5", "7"), ("n", "t"))


def test_a_span_ends_where_a_minimum_changes_sides_or_an_axis_is_empty():
    x = gr.input("x", ("t",))
    session = gr.compile(
        gr.Graph({"y": x[1 : min_dim(x.shape[0], 20)] * 2}), device="cpu", kernels="generated"
    )
    for t in [7, 8, 9, 1, 2, 19, 20, 21, 22, 40]:
        x = np.arange(t, dtype="f")
        np.testing.assert_array_equal(session.run({"x": x})["y"], x[1:20] * 2)
        assert t == 1 or not session.plan({"t": t}).fallbacks


@pytest.mark.parametrize("kernels", ["portable", "generated"])
def test_a_dynamic_plan_refuses_what_a_fixed_one_does(kernels):
    x, ids = gr.input("x", ("t",)), gr.input("ids", (2,), "int64")
    graph = gr.Graph({"y": x.reshape(-1, 2) * 2, "z": gr.take(x, ids, 0)})
    session = gr.compile(graph, device="cpu", kernels=kernels)
    for t in (4, 6, 8, 10):
        session.run({"x": np.ones(t), "ids": [0, -t]})
    with pytest.raises(gr.FeedError, match="with t = 7, cannot reshape"):
        session.run({"x": np.ones(7), "ids": [0, 1]})
    with pytest.raises(gr.FeedError, match=r"axis of size 6: 6, in row 1 of 'ids'"):
        session.run({"x": np.ones(6), "ids": [0, 6]})


@pytest.mark.parametrize("kernels", ["portable", "generated"])
def test_an_axis_that_is_empty_at_every_fourth_length_needs_no_more_plans(kernels):
    x = gr.input("x", ("t",))
    whole = x.shape[0] // 4 * 4
    y = gr.sum(x[whole:] ** 2) + gr.concatenate([x, gr.ones(-x.shape[0] % 4)]).reshape(-1, 4).sum()
    session = gr.compile(gr.Graph({"dx": gr.gradients(y, x)}), device="cpu", kernels=kernels)
    for t in range(4, 40):
        x = np.arange(t, dtype="f")
        assert_close(session.run({"x": x})["dx"], 1 + 2 * x * (x >= t // 4 * 4))
    assert len(session._program._executables) == 1


def test_a_branch_that_does_not_fit_these_sizes_is_never_run():
    x, in_pairs = gr.input("x", ("t",)), gr.input("in_pairs", (), "bool")
    y = gr.cond(in_pairs, lambda: gr.exp(x.reshape(-1, 2)).max(1).sum(), x.sum)
    session = gr.compile(gr.Graph({"y": y}), device="cpu", kernels="generated")
    for t in (4, 6, 8, 10):
        assert session.run({"x": np.zeros(t), "in_pairs": True})["y"] == t // 2
    assert session.run({"x": np.ones(7), "in_pairs": False})["y"] == 7
    with pytest.raises(gr.FeedError, match="one branch does not fit these sizes"):
        session.run({"x": np.zeros(7), "in_pairs": True})


def test_runs_with_an_empty_axis_share_a_plan_of_their_own():
    session = row_sums()
    run(session, *((n, t) for t in range(1, 12) for n in (0, 2)))
    assert (planned(session, 0, 3), planned(session, 2, 3)) == (("0", "t"), ("2", "t"))
    assert len(session._program._executables) == 2


BUDGET = 8 * 512 * 8 * 4  # eight tensors of 512 rows


def deep_session(memory):
    h = gr.input("x", ("n", "t", 8))
    for layer in range(8):
        h = gr.tanh(nn.Dense(f"d{layer}", 8, 8)(h))
    step = gr.training_step(gr.Graph({"loss": gr.mean(h * h)}), optim.SGD(0.1), memory=memory)
    return gr.compile(step, device="cpu", kernels="portable")


def losses(session, *shapes):
    rng = np.random.default_rng(0)
    return [session.run({"x": rng.normal(size=(*shape, 8))})["loss"] for shape in shapes]


def test_a_memory_budget_holds_at_the_greatest_size_so_far():
    shapes = [(2, t) for t in (3, 256, 90, 4)]
    sessions = deep_session(BUDGET), deep_session("store")
    assert_close(*(np.array(losses(session, *shapes)) for session in sessions))
    planned, stored = (session.plan({"n": 2, "t": 4}).graph for session in sessions)
    assert planned.inputs["x"].shape[1].name.span == (1, 256, 256)
    assert peak_memory(planned) <= BUDGET < peak_memory(stored)


def test_batches_that_fit_a_budget_only_one_by_one_get_a_plan_each():
    session = deep_session(BUDGET)
    with pytest.warns(gr.FallbackWarning, match="on its own.*budget"):
        losses(session, (2, 256), (256, 2), (16, 32))
    assert peak_memory(session.plan({"n": 16, "t": 32}).graph) <= BUDGET
    with pytest.raises(gr.OptionError, match="cannot be met"):
        losses(session, (64, 64))


S, T = (dim_of(Name(name, low, span=Span(low, 5, 12))) for name, low in [("s", 1), ("t", 3)])
ALL_SIZES = [{"s": s, "t": t} for s, t in itertools.product(range(1, 13), range(3, 13))]
AXES = [1, 2, 3, 8, S, T, T - 1, T - 2, 2 * T, S + T, S * T, ceil_divide(T, 2), min_dim(S, T)]


def test_what_is_proved_holds_at_every_size():
    dims = [*AXES, T % 8, T // 4 * 4, *(a * b - a for a, b in itertools.combinations(AXES[3:9], 2))]
    proved = 0
    for a, b in itertools.product(dims, repeat=2):
        divisor = common_divisor(a, b)
        for sizes in ALL_SIZES[::7]:
            x, y, d = (evaluate_dim(dim, sizes) for dim in (a, b, divisor))
            assert not is_at_most(a, b) or x <= y
            assert x % (d or 1) == y % (d or 1) == 0
        proved += is_at_most(a, b)
    assert proved > 200 and is_at_most(T // 4 * 4, T) and is_at_most(S, S * (T - 2))


def value_of(index, sizes, counters):
    def of_atom(atom):
        if isinstance(atom, Counter):
            return counters[atom]
        operand = value_of(atom.operand, sizes, counters)
        if isinstance(atom, Quotient):
            return operand // evaluate_dim(atom.divisor, sizes)
        assert isinstance(atom, Remainder)
        return operand % evaluate_dim(atom.extent, sizes)

    terms = (evaluate_dim(factor, sizes) * of_atom(atom) for atom, factor in index.terms.items())
    return evaluate_dim(index.constant, sizes) + sum(terms)


@pytest.mark.parametrize("seed", range(40))
def test_reshaping_indices_of_named_sizes_agrees_with_numpy(seed):
    rng = np.random.default_rng(seed)
    shape = [AXES[i] for i in rng.integers(len(AXES), size=3)]
    a, b, c = (shape[i] for i in rng.permutation(3))
    other = [(a, b, c), (a * b, c), (a, b * c)][seed % 3]
    counters = [Counter(size) for size in shape]
    indices = unravel(ravel(map(Index.of, counters), shape), other)
    for sizes in ALL_SIZES[seed % 11 :: 11]:
        old, new = ([evaluate_dim(dim, sizes) for dim in dims] for dims in (shape, other))
        position = [int(rng.integers(size)) for size in old]
        found = [value_of(i, sizes, dict(zip(counters, position, strict=True))) for i in indices]
        assert found == list(np.unravel_index(np.ravel_multi_index(position, old), new))
