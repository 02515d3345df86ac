"""Dynamic plans give what fixed ones do, at every size. GRADIR_SEEDS=0:500 runs more."""

import os

import numpy as np
import pytest

import gradir as gr
from gradir import nn, optim
from gradir.ir import evaluate
from gradir.ir.binding import size_names
from gradir.runtime.reference import in_float64
from tests.support.checks import assert_all_close
from tests.support.generated import any_vectors, compiled, dynamic, exact_arrays, side_by_side
from tests.support.random_networks import RandomNetwork, assert_agree
from tests.support.table import all_rows, value_graph

__all__ = ["any_vectors", "exact_arrays"]

SEEDS = range(*map(int, os.environ.get("GRADIR_SEEDS", "0:3").split(":")))
ROWS = [row for row in all_rows() if any(isinstance(n, str) for x in row.operands for n in x.shape)]
TOGETHER = 8  # so that the compiler starts less often


@pytest.mark.parametrize("start", range(0, len(ROWS), TOGETHER))
def test_the_op_table_in_values_and_gradients(start):
    rows = ROWS[start : start + TOGETHER]
    graph = side_by_side({row.name: value_graph(row) for row in rows})
    session, portable, rng = dynamic(graph), compiled(graph, "portable"), np.random.default_rng(0)
    for sizes in ({"n": 3, "h": 7, "w": 8}, {"n": 3, "h": 19, "w": 13}):
        feeds = {
            f"{row.name}/{name}": array
            for row in rows
            for name, array in row.feeds("float32", sizes, rng).items()
        }
        assert_all_close(session.run(feeds), portable.run(feeds), 2e-5)
    assert not any(x.type.is_static for x in _varying_inputs(session, graph, sizes))


def _varying_inputs(session, graph, sizes):
    plan = session.plan({name: sizes[name] for name in size_names(graph.inputs)})
    return [plan.graph.inputs[name] for name, x in graph.inputs.items() if not x.type.is_static]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_networks(seed):
    network = RandomNetwork(seed + 2000)
    xs = [network.graph.inputs["x"], *network.graph.parameters.values()]
    found = gr.gradients(network.graph.outputs["loss"], xs, unconnected="zero")
    graph = gr.Graph({"y": network.graph.outputs["y"], **{f"d{i}": g for i, g in enumerate(found)}})
    session, portable = dynamic(graph), compiled(graph, "portable")
    for _ in range(3):
        feeds = network.feeds(network.sizes())
        assert_agree(session.run(feeds), portable.run(feeds))


def random_program(rng):
    """Index maps, reductions and products over axes that are formulas in the named sizes."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    names = [pick("s", "t", "t", 3, 8, 16) for _ in range(pick(1, 2))]
    names.insert(rng.integers(len(names) + 1), "t")
    values = [gr.input(name, names) for name in "ab"]
    shape = values[0].shape

    def axes():
        return [axis for axis in range(len(shape)) if rng.integers(2)]

    def along(axis, part):
        return (slice(None),) * axis + (part,)

    def combined(x, y):
        axis = int(rng.integers(x.ndim))
        return pick(
            lambda: gr.tanh(x) * y + gr.arange(shape[-1]).astype("f") / shape[-1],
            lambda: x - gr.mean(y, axes(), keepdims=True),
            lambda: x * gr.tanh(gr.max(y, axes(), keepdims=True)),
            lambda: y + nn.softmax(x, axis),
            lambda: gr.transpose(x, rng.permutation(x.ndim).tolist()).reshape(shape),
            lambda: gr.flip(x, axes()) + y,
            lambda: gr.pad(x, 1)[(slice(2, None),) * x.ndim],
            lambda: gr.concatenate(
                [x[along(axis, slice(1, None))], y[along(axis, slice(1))]], axis
            ),
            lambda: gr.concatenate([x, y], axis)[along(axis, slice(1, None, 2))],
            lambda: gr.take(x, gr.arange(shape[axis]) // 2, axis),
            lambda: (x.reshape(-1, shape[0]) + gr.mean(y.reshape(-1, shape[0]), 0)).reshape(shape),
            lambda: gr.tanh(x @ gr.swapaxes(y, -1, -2) / shape[-1]) @ y / shape[-2],
            lambda: x @ gr.tanh(y.reshape(-1, shape[-1]).T @ x.reshape(-1, shape[-1]) / x.size),
        )()

    for _ in range(pick(4, 8, 12)):
        values.append(combined(pick(*values[-3:]), pick(*values)))
    da, db = gr.gradients(gr.sin(values[-1]), values[:2], unconnected="zero")
    return gr.Graph({"y": values[-1], "da": da, "db": db}, inputs=values[:2]), names


@pytest.mark.parametrize("seed", range(SEEDS.start * 3, SEEDS.stop * 3))
def test_random_programs_give_what_numpy_does(seed):
    rng = np.random.default_rng(seed)
    graph, names = random_program(rng)
    session = dynamic(graph, threads=2)
    for s, t in [(2, 3), (5, 8), (9, 17), (16, 2), (7, 71 if names.count("t") < 3 else 23)]:
        shape = [{"s": s, "t": t}.get(name, name) for name in names]
        feeds = {name: rng.normal(size=shape).astype("f") for name in "ab"}
        assert_agree(session.run(feeds), evaluate(in_float64(graph), feeds))


def test_attention_at_short_and_long_lengths(any_vectors):
    x = gr.input("x", ("n", "t", 24))
    h = nn.LayerNorm("norm", 24)(x)
    h = h + nn.softmax(nn.Dense("query", 24, 24)(h) @ gr.swapaxes(h, 1, 2) / 5) @ h
    step = gr.training_step(gr.Graph({"loss": gr.mean(gr.sin(h[:, 1:]))}), optim.SGD(1))
    sessions, rng = [dynamic(step), compiled(step, "portable")], np.random.default_rng(0)
    for n, t in [(1, 2), (2, 16), (3, 37), (2, 300)]:
        feeds = {"x": rng.normal(size=(n, t, 24))}
        assert_all_close(*(session.run(feeds) for session in sessions), 1e-5)
        assert_all_close(*(session.state for session in sessions), 1e-4)
    assert len(sessions[0]._program._executables) == 1
    assert not sessions[0].plan({"n": 2, "t": 9}).fallbacks
