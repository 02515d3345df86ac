import numpy as np
import pytest

import gradir as gr
from gradir.ir import Op, evaluate
from gradir.ir.registry import gradient_rule, registered_gradients
from tests.support.checks import (
    assert_all_close,
    assert_close,
    assert_gradients_match_differences,
    run_exported,
)
from tests.support.table import SIZES, all_rows, each_row, row_graph, value_graph


@each_row
def test_values_agree_between_numpy_onnxruntime_and_the_passes(row):
    rng = np.random.default_rng(0)
    graph = value_graph(row)
    session = gr.compile(graph, device="cpu", threads=1)
    for sizes in SIZES:
        feeds = row.feeds("float32", sizes, rng)
        expected = evaluate(graph, feeds)
        assert expected["y"].shape == graph.outputs["y"].type.with_sizes(sizes).shape
        if row.reference:
            assert_close(expected["y"], row.reference(*feeds.values()))
        exported = run_exported(graph, feeds)
        assert_all_close({name: exported[name] for name in expected}, expected, 2e-5)
        assert_all_close(
            gr.compile(graph, device="cpu", threads=1).run(feeds)
            if graph.updates
            else session.run(feeds),
            expected,
            2e-5,
        )


@each_row
@pytest.mark.parametrize("order", [1, 2])
def test_derivatives_match_central_differences(row, order):
    rng = np.random.default_rng(order)
    graph = row_graph(row, "float64", rng, order)
    if "objective" not in graph.outputs:
        assert not (
            graph.outputs["y"].type.is_float and any(x.type.is_float for x in graph.inputs.values())
        )
        return
    for sizes in SIZES:
        assert_gradients_match_differences(graph, row.feeds("float64", sizes, rng), rng)


def subclasses(kind):
    return {kind}.union(*map(subclasses, kind.__subclasses__()))


def test_every_op_with_a_gradient_has_a_row():
    rng = np.random.default_rng(0)
    graphs = [row_graph(row, "float32", rng) for row in all_rows()]
    covered = {base for g in graphs for node in g.nodes for base in type(node.op).__mro__}
    primitives = {k for k in subclasses(Op) if k.__module__.startswith("gradir.ops.")}
    needed = {k for k in registered_gradients() if k.__module__.startswith("gradir.")}
    needed |= {k for k in primitives if gradient_rule(k) and not k.__name__.startswith("_")}
    assert sorted(kind.__name__ for kind in needed - covered) == [
        "Argument",  # never stays
        "StraightThroughRound",  # its gradient is no derivative
    ]
