"""Random networks and programs through generated kernels. GRADIR_SEEDS=0:500 runs more."""

import os

import numpy as np
import pytest

import gradir as gr
from gradir import optim
from gradir.ir import evaluate
from gradir.runtime.reference import in_float64
from tests.support.checks import assert_all_close
from tests.support.generated import compiled, exact_arrays, normal_feeds
from tests.support.random_networks import RandomCouplings, RandomNetwork, assert_agree

__all__ = ["exact_arrays"]

SEEDS = range(*map(int, os.environ.get("GRADIR_SEEDS", "0:6").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_networks_agree_in_values_and_two_derivatives(seed):
    network = RandomNetwork(seed)
    graph, feeds = network.graph, network.feeds(network.sizes())
    xs = [graph.inputs["x"], *graph.parameters.values()]
    first = gr.gradients(graph.outputs["loss"], xs, unconnected="zero")
    second = gr.gradients(gr.sum(gr.sin(first[0])), xs[0], unconnected="zero")
    outputs = {
        "y": graph.outputs["y"],
        **{f"d{x.name}": dx for x, dx in zip(xs, first, strict=True)},
    }
    graph = gr.Graph(outputs | {"second": second})
    atrous = network.pick("auto", "auto", "space-to-batch", "dilated")
    found, expected = (
        compiled(graph, atrous=atrous).run(feeds),
        compiled(graph, "portable").run(feeds),
    )
    assert_agree(found, {name: expected[name] for name in outputs})
    assert_agree(found, {"second": expected["second"]}, 1e-3)


@pytest.mark.parametrize("seed", SEEDS)
def test_steps_agree_under_each_memory_mode(seed):
    memory = ["reversible", "checkpoint", "64MiB"][seed % 3]
    network = (RandomCouplings if memory == "reversible" else RandomNetwork)(seed + 1000)
    step = gr.training_step(network.graph, optim.SGD(1), memory=memory)
    feeds, changes = network.feeds(network.sizes()), []
    for kernels in ("generated", "portable"):
        session = compiled(step, kernels)
        session.run(feeds)
        changes.append({name: session.state[name] - step.state[name] for name in step.parameters})
    assert_agree(*changes)


def random_program(rng):
    """Elementwise ops, index maps and reductions on shared values, as fusion finds hardest."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    shape = tuple(pick(1, 2, 3, 8, 11, 16, 40) for _ in range(pick(2, 3, 4)))
    values = [gr.input(name, shape) for name in "ab"]

    def axes():
        return [axis for axis in range(len(shape)) if rng.integers(2)]

    def rolled(x):
        axis = int(rng.integers(x.ndim))
        return gr.concatenate(gr.split(x, [int(rng.integers(x.shape[axis]))], axis)[::-1], axis)

    def combined(x, y):
        return pick(
            lambda: x + y * 0.5,
            lambda: gr.tanh(x) * y,
            lambda: gr.where(x > 0.3, y, x),
            lambda: x - gr.mean(y, axes(), keepdims=True),
            lambda: x * gr.tanh(gr.max(y, axes(), keepdims=True)),
            lambda: y + gr.nn.softmax(x, int(rng.integers(x.ndim))),
            lambda: gr.transpose(x, rng.permutation(x.ndim).tolist()).reshape(shape),
            lambda: gr.flip(x, axes()) + y,
            lambda: gr.pad(x, 1)[(slice(2, None),) * x.ndim],
            lambda: gr.take(x, rng.integers(shape[-1], size=shape[-1]), -1),
            lambda: (x.reshape(-1, shape[0]) + gr.mean(y.reshape(-1, shape[0]), 0)).reshape(shape),
            lambda: x @ gr.tanh(y.reshape(-1, shape[-1])[:1].T * x.reshape(-1, shape[-1])[:1]) / 4,
            lambda: rolled(x),
        )()

    for _ in range(pick(6, 12, 24)):
        values.append(combined(pick(*values[-3:]), pick(*values)))
    da, db = gr.gradients(gr.sin(values[-1]), values[:2], unconnected="zero")
    outputs = {"y": values[-1], "inner": pick(*values[2:]) + 1, "da": da, "db": db}
    return gr.Graph(outputs, inputs=values[:2])


@pytest.mark.parametrize("seed", range(SEEDS.start * 3, SEEDS.stop * 3))
def test_random_programs_give_what_numpy_does(seed):
    graph = random_program(np.random.default_rng(seed))
    feeds = normal_feeds(graph, seed)
    assert_agree(compiled(graph, threads=2).run(feeds), evaluate(in_float64(graph), feeds))


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_half_steps_agree(precision):
    x = gr.input("x", (3, 9, 8, 12))
    for index in range(2):
        x = gr.nn.Conv2d(f"conv_{index}", 12, 12, 3)(x)
        x = gr.nn.relu(gr.nn.LayerNorm(f"norm_{index}", 12)(x))
    step = gr.training_step(gr.Graph({"loss": gr.mean(x * x)}), optim.SGD(1), precision=precision)
    sessions = [compiled(step, kernels) for kernels in ("generated", "portable")]
    for session in sessions:
        session.run(normal_feeds(step))
    changes = [{k: s.state[k] - step.state[k] for k in step.parameters} for s in sessions]
    assert_all_close(*changes, 2e-3 if precision == "float16" else 2e-2)
