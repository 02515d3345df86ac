"""Random networks keep their values and gradients through passes, options, saving and loading.

For a longer run, set GRADIR_SEEDS to a range such as 0:500.
"""

import os

import numpy as np
import pytest

import gradir as gr
from gradir import optim, passes
from gradir.ir import evaluate
from gradir.runtime.reference import in_float64
from tests.support.checks import run_exported
from tests.support.random_networks import RandomCouplings, RandomNetwork, assert_agree

SEEDS = range(*map(int, os.environ.get("GRADIR_SEEDS", "0:8").split(":")))
PASSES = [
    passes.simplify,
    passes.fold_constants,
    passes.eliminate_common_subexpressions,
    passes.fuse_atrous,
    passes.fold_atrous,
    passes.choose_forms,
    passes.choose_layouts,
    passes.schedule,
]


class Case(RandomNetwork):
    """A network, feeds of two sizes, and its unoptimised float64 results for each."""

    def __init__(self, seed):
        super().__init__(seed)
        self.wrt = ["x", *self.graph.parameters]
        self.samples = []
        with_gradients = self.differentiated(self.graph)
        for sizes in (self.sizes(), self.sizes()):
            feeds = self.feeds(sizes)
            expected = evaluate(in_float64(with_gradients.with_sizes(sizes)), feeds)
            del expected["loss"]  # its terms cancel, and y holds them all
            self.samples.append((sizes, feeds, expected))

    def differentiated(self, graph):
        xs = [graph.tensor(name) for name in self.wrt]
        found = gr.gradients(graph.outputs["loss"], xs, unconnected="zero")
        added = {f"d{name}": dx for name, dx in zip(self.wrt, found, strict=True)}
        return graph.replace(outputs={**graph.outputs, **added})

    def options(self):
        return {"atrous": self.pick("auto", "space-to-batch", "dilated")}

    def check(self, graph):
        for _, feeds, expected in self.samples:
            assert_agree(run_exported(graph, feeds), expected)


class CoupledCase(Case, RandomCouplings):
    pass


@pytest.fixture(params=SEEDS)
def case(request):
    return Case(request.param)


def test_gradients_match_differences(case):
    xs = [case.graph.tensor(name) for name in case.wrt]
    assert gr.check_gradients(case.graph.outputs["y"], xs, case.samples[0][1], directions=1)


def test_passes_in_any_order_before_and_after_differentiating(case):
    graph, order = case.graph, [*PASSES, case.differentiated]
    for index in case.rng.permutation(len(order)):
        graph = order[index](graph)
    case.check(graph)


def test_optimised_files_load_and_optimising_twice_changes_nothing(case, tmp_path):
    options = case.options() | {"device": case.pick("cpu", "cuda")}
    graph = gr.optimize(case.differentiated(case.graph), **options)
    case.check(graph)
    kinds = [[node.op.kind for node in g.nodes] for g in (graph, gr.optimize(graph, **options))]
    assert sorted(kinds[0]) == sorted(kinds[1])
    gr.save(graph, tmp_path / "model.onnx", device=options["device"])
    case.check(gr.load(tmp_path / "model.onnx"))


def test_a_loaded_model_has_the_same_gradients(case, tmp_path):
    graph = gr.optimize(case.graph, **case.options()) if case.pick(False, True) else case.graph
    gr.save(graph, tmp_path / "model.onnx")
    graph = case.differentiated(gr.load(tmp_path / "model.onnx"))
    _, feeds, expected = case.samples[0]
    assert_agree(gr.compile(graph, threads=1, **case.options()).run(feeds), expected)


def test_training_steps_descend_along_the_gradient(case):
    assert_descends(case, case.pick("store", "checkpoint", "checkpoint", "64MiB"))


@pytest.mark.parametrize("seed", SEEDS)
def test_reversible_steps_descend_along_the_gradient(seed):
    assert_descends(CoupledCase(seed), "reversible")


def assert_descends(case, memory):
    scale = case.pick("none", 8, "dynamic")
    step = gr.training_step(case.graph, optim.SGD(1, 0.9), memory=memory, loss_scale=scale)
    session = gr.compile(step, threads=1, **case.options())
    _, feeds, expected = case.samples[0]
    found = session.run(feeds)
    for name, before in case.graph.state.items():
        if name in case.graph.parameters:
            found[f"d{name}"] = before - session.state[name]
    assert_agree(found, {name: value for name, value in expected.items() if name != "dx"})


def test_float16_gradients_point_the_same_way(case):
    step = gr.training_step(
        case.graph,
        optim.SGD(1),
        precision="float16",
        loss_scale=case.pick("none", "adaptive"),
        memory=case.pick("store", "checkpoint"),
    )
    session = gr.compile(step, threads=1, **case.options())
    _, feeds, expected = case.samples[0]
    session.run(feeds)
    names = list(case.graph.parameters)
    found = np.concatenate([(case.graph.state[k] - session.state[k]).ravel() for k in names])
    wanted = np.concatenate([expected[f"d{name}"].ravel() for name in names])
    # Rounding moves some ReLUs and maxima across their kinks, so single elements differ much more.
    assert np.linalg.norm(found - wanted) < 0.1 * np.linalg.norm(wanted)
