import numpy as np
import pytest

import gradir as gr
from gradir.ir import evaluate
from tests.support.checks import (
    assert_all_close,
    assert_close,
    assert_gradients_match_differences,
    run_exported,
    with_gradients,
)
from tests.support.table import SIZES, all_rows

each_row = pytest.mark.parametrize("row", all_rows(), ids=lambda row: row.name)


def row_graph(row, dtype, rng, order=1):
    """The row's result and, if it has any, its derivatives of this order."""
    inputs = row.inputs(dtype)
    y, floats = row.build(*inputs), [x for x in inputs if x.type.is_float]
    if not (floats and y.type.is_float):
        return gr.Graph({"y": y}, inputs=inputs)
    if order == 2:  # the sine makes the cotangent depend on the operands, even for a linear op
        first = gr.gradients(gr.sin(y), floats, unconnected="zero")
        y = gr.concatenate([dx.reshape(-1) for dx in first])
    return gr.Graph(with_gradients(y, floats, rng).outputs, inputs=inputs)


@each_row
def test_values_agree_between_numpy_onnxruntime_and_the_passes(row):
    rng = np.random.default_rng(0)
    graph = row_graph(row, "float32", rng)
    graph = graph.replace(outputs={k: v for k, v in graph.outputs.items() if k != "objective"})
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
