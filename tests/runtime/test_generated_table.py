"""Every row of the op table gives the same through generated kernels as through portable ones."""

import numpy as np
import pytest

import gradir as gr
from gradir.ir import evaluate
from gradir.ops.convolution import Convolution
from tests.support.checks import assert_all_close
from tests.support.generated import compiled, exact_arrays, side_by_side, with_special_values
from tests.support.table import SIZES, each_row, row_graph, sized

__all__ = ["exact_arrays"]

EMPTY = {**SIZES[1], "n": 0}
LOOSE_WITH_NAN = {
    *("max", "min", "max_pool tiled", "max_pool overlapping", "max_pool dilated", "max_unpool"),
    *("relu primitive", "leaky_relu", "step"),
}
"""onnxruntime's maxima drop a NaN in some places, and its steps make one. NumPy decides there."""


def derivatives(row, order, sizes):
    graph = sized(row_graph(row, "float32", np.random.default_rng(order), order), sizes)
    return graph.replace(outputs={k: y for k, y in graph.outputs.items() if k != "objective"})


def can_be_empty(row):
    try:
        compiled(derivatives(row, 1, EMPTY), "portable").run(feeds_of(row, {"": EMPTY}, ""))
    except gr.GradirError:
        return False
    return True


def feeds_of(row, cases, separator="/"):
    rng = np.random.default_rng(0)
    return {
        f"{label}{separator}{name}": array
        for label, sizes in cases.items()
        for name, array in row.feeds("float32", sizes, rng).items()
    }


@each_row
def test_values_and_two_derivatives_agree(row):
    cases = {"first": (1, SIZES[1]), "second": (2, SIZES[1]), "single": (1, SIZES[0])}
    cases |= {"empty": (1, EMPTY)} if can_be_empty(row) else {}
    graph = side_by_side({label: derivatives(row, *case) for label, case in cases.items()})
    feeds = feeds_of(row, {label: sizes for label, (_, sizes) in cases.items()})
    found, expected = (compiled(graph, kernels).run(feeds) for kernels in ("generated", "portable"))
    assert_all_close(found, expected, 2e-5)


@each_row
def test_nan_and_infinities_stand_in_the_same_places(row):
    """Tiles spread them, so the forms are direct. A filter that meets padding stays finite."""
    graph, rng = side_by_side({"": derivatives(row, 1, SIZES[1])}), np.random.default_rng(1)
    feeds = feeds_of(row, {"": SIZES[1]})
    convolves = any(isinstance(node.op, Convolution) for node in graph.nodes)
    for name in list(feeds)[: 1 if convolves else None]:
        feeds[name] = with_special_values(feeds[name], rng)
    generated, portable = (compiled(graph, k, forms="direct") for k in ("generated", "portable"))
    try:
        expected = evaluate(graph, feeds) if row.name in LOOSE_WITH_NAN else portable.run(feeds)
    except gr.FeedError as error:
        with pytest.raises(gr.FeedError, match=error.cause):
            generated.run(feeds)
    else:
        assert_all_close(generated.run(feeds), expected, 2e-5)
