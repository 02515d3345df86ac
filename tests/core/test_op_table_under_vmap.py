"""Every row of the op table under vmap, against a loop over the examples."""

from functools import cache, lru_cache

import numpy as np
import pytest

import gradir as gr
from gradir.ir import Op, evaluate
from gradir.ir.traversal import nested_nodes
from gradir.ops.batching import batching_rule
from gradir.ops.random import COUNTER
from tests.support.checks import assert_close, run_exported
from tests.support.table import SIZES, all_rows, each_row, row_graph

pytestmark = pytest.mark.filterwarnings(
    "error::gradir.FallbackWarning", "ignore:vmap loops over .* the gradient of a while loop"
)

COUNT = 2


def with_derivatives(row):
    """The row's result, and its gradients under a cotangent that differs by element and example."""

    def function(*operands):
        y = row.build(*operands)
        floats = [x for x in operands if x.type.is_float and y.type.is_float]
        if not floats:
            return [y]
        return [y, *gr.gradients(y, floats, cotangent(y), unconnected="zero")]

    return function


def cotangent(y, leading=0):
    shape = y.shape[leading:]
    ramp = gr.arange(gr.ir.product(shape)).reshape(shape).astype(y.dtype)
    return gr.sin(ramp * 0.75) + gr.tanh(y)


def graph_of(results, inputs):
    return gr.Graph({f"y{i}": y for i, y in enumerate(results)}, inputs=inputs)


@lru_cache(maxsize=1)
def one_example(row):
    inputs = row.inputs("float64")
    return graph_of(with_derivatives(row)(*inputs), inputs)


class Case:
    """The row with the examples along these axes of its operands, or with shared operands."""

    def __init__(self, row, axes, dtype="float64"):
        self.row, self.axes, self.dtype = row, axes, dtype
        rng = np.random.default_rng(0)
        drawn = [row.feeds(dtype, SIZES[1], rng) for _ in range(COUNT)]
        self.by_name = dict(zip(drawn[0], axes, strict=True))
        shared = {name: drawn[0][name] for name, axis in self.by_name.items() if axis is None}
        self.examples = [feeds | shared for feeds in drawn]
        self.feeds = {
            name: shared[name] if axis is None else np.stack([x[name] for x in drawn], axis)
            for name, axis in self.by_name.items()
        }

    def inputs(self):
        return [
            x if a is None else gr.input(x.name, (*x.shape[:a], "count", *x.shape[a:]), x.dtype)
            for x, a in zip(self.row.inputs(self.dtype), self.axes, strict=True)
        ]

    def vmap_of_gradients(self):
        inputs = self.inputs()
        return graph_of(gr.vmap(with_derivatives(self.row), self.axes)(*inputs), inputs)

    def in_both_orders(self):
        """The mapped result and gradients, and then the gradients of the mapped result."""
        inputs = self.inputs()
        y, *inside = gr.vmap(with_derivatives(self.row), self.axes)(*inputs)
        floats = [x for x in inputs if x.type.is_float]
        outside = gr.gradients(y, floats, cotangent(y, 1), unconnected="zero") if inside else []
        return graph_of([y, *inside, *outside], inputs)

    def expected_in_both_orders(self):
        """A shared operand's gradient is the sum of those of the examples."""
        y, *inside = self.by_loop()
        axes = [a for name, a in self.by_name.items() if self.feeds[name].dtype.kind == "f"]
        pairs = zip(inside, axes, strict=True) if inside else ()
        return [y, *inside, *(dx.sum(0) if a is None else np.moveaxis(dx, 0, a) for dx, a in pairs)]

    def by_loop(self):
        graph = one_example(self.row)
        if COUNTER in graph.updates:
            return self.by_scan()
        results = [evaluate(graph, feeds).values() for feeds in self.examples]
        return [np.stack(parts) for parts in zip(*results, strict=True)]

    def by_scan(self):
        """A scan draws the same numbers for a step as vmap does for an example."""
        inputs = self.inputs()

        def step(_, index):
            pairs = zip(inputs, self.axes, strict=True)
            operands = [x if axis is None else gr.take(x, index, axis) for x, axis in pairs]
            return None, with_derivatives(self.row)(*operands)

        results = gr.scan(step, None, gr.arange(COUNT))[1]
        return list(evaluate(graph_of(results, inputs), self.feeds).values())


def choices_of_axes(row):
    """Each operand alone on its first axis, and then all of them on their last."""
    count = len(row.operands)
    alone = [tuple(0 if i == chosen else None for i in range(count)) for chosen in range(count)]
    return list(dict.fromkeys([*alone, tuple(len(operand.shape) for operand in row.operands)]))


@cache
def updates_state_by_example(row):
    inputs = row.inputs("float64")
    graph = gr.Graph({"y": row.build(*inputs)})
    return any(gr.Graph({"value": value}).inputs for value in graph.updates.values())


@each_row
def test_values_and_gradients_in_either_order_match_a_loop(row):
    if updates_state_by_example(row):
        with pytest.raises(gr.GraphError, match="a different value for each example"):
            Case(row, choices_of_axes(row)[-1]).vmap_of_gradients()
        return
    for axes in choices_of_axes(row):
        case = Case(row, axes)
        found = evaluate(case.in_both_orders(), case.feeds).values()
        for actual, wanted in zip(found, case.expected_in_both_orders(), strict=True):
            assert_close(actual, wanted, 1e-10, f"with the axes {axes}")


@pytest.mark.parametrize(
    "row", [row for row in all_rows() if not updates_state_by_example(row)], ids=lambda r: r.name
)
def test_batched_files_run_in_onnxruntime(row):
    case = Case(row, choices_of_axes(row)[-1], "float32")
    graph = case.vmap_of_gradients()
    exported = run_exported(graph, case.feeds)
    for name, expected in evaluate(graph, case.feeds).items():
        assert_close(exported[name], expected, 2e-5, name)


def subclasses(kind):
    return {kind}.union(*map(subclasses, kind.__subclasses__()))


def test_every_op_has_a_row_and_a_rule():
    rng = np.random.default_rng(0)
    graphs = [row_graph(row, "float32", rng) for row in all_rows()]
    nodes = [node for graph in graphs for node in nested_nodes(graph.nodes) if node.inputs]
    assert not {node.op.kind for node in nodes if batching_rule(node.op) is None}
    covered = {base for node in nodes for base in type(node.op).__mro__}
    modules = ("gradir.ops.", "gradir.autodiff.", "gradir.ir.effects")
    needed = {k for k in subclasses(Op) if k.__module__.startswith(modules)}
    without_operands = {"DimValue", "Iota", "Misfit"}
    never_in_a_model = {"Argument", "Kernel", "Materialize", "_NonEmptyScan"}
    estimated = {"StraightThroughRound"}  # the table would check it against differences
    assert {
        kind.__name__ for kind in needed - covered
    } == without_operands | never_in_a_model | estimated
