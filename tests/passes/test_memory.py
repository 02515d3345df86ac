import re

import numpy as np
import pytest

import gradir as gr
from gradir import nn, optim
from gradir.ir import GraphError, OptionError, Role, evaluate
from gradir.passes import differentiate, peak_memory, reduce_memory, schedule, simplify
from gradir.passes.memory.modes import format_size, parse_memory
from tests.support import deep_networks as nets
from tests.support.checks import assert_all_close, with_gradients
from tests.support.deep_networks import batch, evaluate_step, step_of
from tests.support.programs import random_program

PLANS = [
    *((network, "reversible") for network in nets.COUPLED + nets.SENSITIVE_TO_ROUNDING),
    *((network, "checkpoint") for network in nets.COUPLED + nets.UNCOUPLED),
]


def name_of(value):
    return getattr(value, "__name__", None)


def recomputed(graph, kind):
    return sum(n.op.kind == kind and n.origin.role is Role.RECOMPUTE for n in graph.nodes)


def planned_peak(step, memory):
    return peak_memory(reduce_memory(simplify(step), memory))


def assert_same_results(planned, stored, tolerance=1e-9):
    """A bias before a batch norm has a gradient of 0, so small values get an absolute bound."""
    expected = evaluate_step(stored, batch("float64"))
    actual = evaluate_step(planned, batch("float64"))
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        bound = tolerance * max(np.abs(value).max(), 1e-4)
        np.testing.assert_allclose(actual[name], value, rtol=0, atol=bound, err_msg=name)


@pytest.mark.parametrize(("network", "memory"), PLANS, ids=name_of)
def test_a_plan_saves_memory_and_keeps_every_gradient_and_update(network, memory):
    stored = simplify(step_of(network, 4, "float64"))
    planned = reduce_memory(stored, memory)
    assert peak_memory(planned) < 0.9 * peak_memory(schedule(stored))
    assert_same_results(planned, stored)


@pytest.mark.parametrize("memory", ["reversible", "checkpoint"])
def test_the_pass_works_on_a_graph_that_is_not_simplified(memory):
    stored = step_of(nets.coupled, 3, "float64")
    planned = reduce_memory(stored, memory)
    assert recomputed(planned, "MatMul")
    assert_same_results(planned, stored)


@pytest.mark.parametrize("seed", range(25))
def test_random_programs_keep_their_gradients_under_checkpoints(seed):
    rng = np.random.default_rng(seed)
    feeds, x = {"x": rng.normal(size=(3, 5, 4))}, gr.input("x", (3, 5, 4), "float64")
    y = x
    for part in range(4):
        y = random_program(seed * 4 + part, gr.sin(y), length=4)
    graph = with_gradients(y, [x], rng)
    planned = reduce_memory(graph, "checkpoint")
    assert_all_close(evaluate(planned, feeds), evaluate(graph, feeds), 1e-12)


def test_plain_gradients_can_be_planned_too():
    graph = differentiate(nets.loss_of(nets.coupled, 4, "float64"), "loss", ["x", "*kernel"])
    planned = reduce_memory(graph, "reversible")
    assert peak_memory(planned) < peak_memory(schedule(graph)) / 2
    assert_same_results(planned, graph)


@pytest.mark.parametrize("memory", ["store", "reversible", "checkpoint"])
def test_moving_averages_advance_once(memory):
    norm = nn.BatchNorm("norm", 1, momentum=0.9)
    a, b = gr.split(gr.input("x", (2, 2)) * gr.parameter("one", 1.0), 2, 1)
    a = a + gr.tanh(norm(b, training=True))
    for _ in range(8):
        a, b = b + gr.sin(a), a
    step = gr.training_step(gr.Graph({"loss": gr.sum(a * b)}), optim.SGD(0.1), memory=memory)
    assert bool(recomputed(gr.optimize(step), "Tanh")) == (memory != "store")
    session = gr.compile(step)
    session.run({"x": [[5, 1], [7, 3]]})
    assert session.state["norm/moving_mean"] == pytest.approx([0.2])


@pytest.mark.parametrize("network", [nets.coupled, nets.coupled_by_one_function], ids=name_of)
def test_reversible_memory_does_not_grow_with_depth(network):
    optimizer = optim.SGD(0.1, clip_norm=1)  # every update waits for every gradient
    shallow, deep = (step_of(network, n, rows="n", optimizer=optimizer) for n in (4, 8))
    shallow, deep = (step.with_sizes({"n": 2**14}) for step in (shallow, deep))
    assert planned_peak(deep, "reversible") < 1.05 * planned_peak(shallow, "reversible")
    assert planned_peak(deep, "reversible") < planned_peak(deep, "store") / 3


def test_each_branch_is_recomputed_once():
    planned = gr.optimize(step_of(nets.coupled, 5, memory="reversible"))
    assert recomputed(planned, "Sin") == 2 * 5
    assert not recomputed(planned, "Sum")  # the batch's statistics are kept


def test_checkpoints_grow_with_the_root_of_the_depth():
    shallow, deep = (step_of(nets.residual, depth, rows=2**14) for depth in (6, 24))
    assert planned_peak(deep, "checkpoint") < 2.2 * planned_peak(shallow, "checkpoint")
    assert planned_peak(deep, "checkpoint") < planned_peak(deep, "store") / 3


@pytest.mark.parametrize("network", nets.UNCOUPLED, ids=name_of)
def test_reversible_says_so_if_there_is_no_coupling(network):
    with pytest.raises(GraphError, match=r"(?s)has none.*checkpoint"):
        gr.compile(step_of(network, 4, memory="reversible"))


def couplings_with(branch, head):
    def weight(name, shape):
        return gr.parameter(name, np.random.default_rng(len(name)).normal(size=shape), "float64")

    a, b = gr.split(gr.input("x", (8, 128), "float64") * weight("stem", 128), 2, 1)
    for unit in range(4):
        hidden = gr.tanh(b @ weight(f"down{unit}", (64, branch)) / 8)
        a, b = b, a + hidden @ weight(f"up{unit}", (branch, 64)) / 8
    y = gr.concatenate([a, b], 1) @ weight("head", (128, head))
    return differentiate(gr.Graph({"loss": gr.mean(y * y)}), "loss", ["stem", "down*", "up*"])


@pytest.mark.parametrize("branch, head", [(1, 1), (64, 4096)], ids=["bottleneck", "large head"])
def test_couplings_are_found_among_tensors_that_are_too_small_to_drop(branch, head):
    stored = couplings_with(branch, head)
    planned, feeds = reduce_memory(stored, "reversible"), {"x": np.sin(np.arange(1024.0))}
    feeds["x"] = feeds["x"].reshape(8, 128)
    assert_all_close(evaluate(planned, feeds), evaluate(stored, feeds), 1e-9)
    assert peak_memory(planned) <= peak_memory(schedule(stored)) * 1.05


def test_a_larger_budget_recomputes_less():
    stored = simplify(step_of(nets.residual, 10, "float64"))
    whole = planned_peak(stored, "1TiB")
    counts = []
    for share in (0.35, 0.45, 0.8, 1):
        planned = reduce_memory(stored, int(whole * share))
        assert 0.8 * share < peak_memory(planned) / whole <= share
        assert_same_results(planned, stored)
        counts.append((recomputed(planned, "MatMul"), recomputed(planned, "Relu")))
    assert counts == sorted(set(counts), reverse=True)
    assert [products > 0 for products, _ in counts] == [True, True, False, False]
    assert counts[-1] == (0, 0)


@pytest.mark.parametrize("network", [nets.residual, nets.coupled], ids=name_of)
def test_a_budget_that_is_too_small_gives_the_smallest_that_works(network):
    stored = simplify(step_of(network, 5))
    with pytest.raises(OptionError, match="a memory budget of 1KiB cannot be met") as refusal:
        reduce_memory(stored, "1KiB")
    smallest = re.search(r"the smallest that can is (\S+)", str(refusal.value))[1]
    peak = planned_peak(stored, smallest)
    assert peak <= parse_memory(smallest)
    assert peak == planned_peak(stored, "reversible" if network is nets.coupled else "checkpoint")
    with pytest.raises(OptionError, match=re.escape(smallest)):
        reduce_memory(stored, peak - 1)


def test_a_budget_waits_for_the_sizes(tmp_path):
    step = step_of(nets.residual, 8, rows="batch", memory="300kB")
    assert gr.optimize(step).memory == 300_000
    with pytest.raises(OptionError, match="'batch' has none"):
        gr.save(step, tmp_path / "step.onnx")
    fixed = gr.optimize(gr.optimize(step), sizes={"batch": nets.ROWS})
    assert fixed.memory is None
    assert recomputed(fixed, "MatMul")
    assert peak_memory(fixed) <= 300_000


@pytest.mark.parametrize("memory", ["store", "reversible", "checkpoint", "200kB"])
def test_optimising_twice_changes_nothing(memory):
    once = gr.optimize(step_of(nets.coupled, 3, memory=memory))
    assert str(gr.optimize(once)) == str(once)


def test_an_op_that_may_be_random_is_never_repeated():
    class Noise(gr.Op):
        foldable = False

        def infer(self, x):
            return x

    def noisy(x, depth):
        for i in range(depth):
            x = x + nets.branch(f"f{i}", x * Noise()(gr.stop_gradient(x)))
        return x

    planned = reduce_memory(step_of(noisy, 8), "checkpoint")
    assert recomputed(planned, "MatMul")
    assert not recomputed(planned, "Noise")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("store", None),
        ("checkpoint", "checkpoint"),
        ("512MiB", 2**29),
        (" 1.5 gib", 3 * 2**29),
        ("2GB", 2 * 10**9),
        ("4096", 4096),
        (np.int64(7), 7),
    ],
)
def test_modes_and_sizes_are_read(text, value):
    assert parse_memory(text) == value


@pytest.mark.parametrize("bad", ["reverse", "", "0", "12 parsecs", "-1MiB", -5, 0.5, True, None])
def test_other_modes_are_refused_at_once(bad):
    with pytest.raises(OptionError, match="memory must be 'store', 'reversible', 'checkpoint' or"):
        step_of(nets.residual, 1, memory=bad)


@pytest.mark.parametrize("size", [1, 1023, 1025, 2**20, 2**20 + 1, 123_456_789, 2**45 + 7])
def test_a_printed_size_is_enough(size):
    assert size <= parse_memory(format_size(size)) <= 1.1 * size
