"""Comparisons against independent references."""

import numpy as np
import onnx
import onnxruntime as ort

import gradir as gr
from gradir.ir import evaluate
from gradir.onnx import export


def assert_close(actual, expected, tolerance=1e-5, label=""):
    """Floats agree relative to the largest expected magnitude; everything else exactly."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, label
    if actual.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, err_msg=label)
        return
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) or 1
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, err_msg=label)


def assert_all_close(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name], expected[name], tolerance, name)


def run_exported(graph, feeds):
    """Run the graph as it stands, as a checked file under onnxruntime's default options."""
    model = export(graph).model
    onnx.checker.check_model(model, full_check=True)
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1  # test processes run side by side
    session = ort.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    state = {name: graph.state[name] for name in graph.updates}
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, {**feeds, **state}), strict=True))


def with_gradients(y, xs, rng):
    """A graph of `y` and of its gradients under a fixed cotangent that differs by element."""
    ramp = gr.arange(y.size).reshape(y.shape).astype(y.dtype)
    cotangent = gr.sin(ramp * 0.75 + rng.integers(8) / 4)
    found = gr.gradients(y, xs, cotangent, unconnected="zero")
    outputs = {"y": y, "objective": gr.sum(y * cotangent)}
    return gr.Graph(
        outputs | {f"d{x.name}": dx for x, dx in zip(xs, found, strict=True)},
        inputs=[x for x in xs if not isinstance(x.op, gr.ir.Variable)],
    )


def assert_gradients_match_differences(graph, feeds, rng, step=1e-6):
    """For a float64 graph from `with_gradients`: central differences along random directions."""
    analytic = evaluate(graph, feeds)
    objective = gr.Graph({"value": graph.outputs["objective"]}, inputs=graph.inputs.values())
    for name in [name for name in feeds if f"d{name}" in analytic] * 2:
        direction = rng.normal(size=feeds[name].shape)
        above, below = (
            evaluate(objective, feeds | {name: feeds[name] + sign * step * direction})["value"]
            for sign in (1, -1)
        )
        terms = analytic[f"d{name}"] * direction
        error = abs(terms.sum() - (above - below) / (2 * step))
        assert error <= 1e-6 * max(np.abs(terms).sum(), 1), f"gradient by {name}"
