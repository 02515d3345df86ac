"""Real files from tf2onnx give TensorFlow's gradients, and lose their space-to-batch pairs."""

import numpy as np
import onnx
import pytest
import tensorflow as tf
import tf2onnx

import gradir as gr
from gradir.ops.convolution import Conv
from tests.support.checks import assert_close

rng = np.random.default_rng(0)


def blocked_stack(rates):
    """A bias between each pair keeps tf2onnx from making a dilated convolution itself."""
    weights = rng.normal(size=(2, 3, 3, 4, 4)).astype("float32") / 6
    biases = rng.normal(size=(2, 4)).astype("float32")

    @tf.function
    def stack(x):
        for w, b in zip(weights, biases, strict=True):

            def layer(x, ndim, padding, w=w, b=b):
                return tf.tanh(tf.nn.conv2d(x, w, 1, padding) + b)

            x = tf.nn.with_space_to_batch(x, rates, "SAME", layer, filter_shape=w.shape)
        return x

    return stack


@pytest.mark.parametrize(
    ("shape", "rates"),
    [
        ((None, 11, 14, 4), (2, 2)),
        ((1, 11, 14, 4), (4, 4)),
        ((None, 11, 14, 4), (2, 3)),
        ((None, None, None, 4), (2, 2)),
    ],
)
def test_pairs_are_folded_or_fused(shape, rates, tmp_path):
    stack, path = blocked_stack(rates), tmp_path / "model.onnx"
    model, _ = tf2onnx.convert.from_function(stack, [tf.TensorSpec(shape, name="x")], opset=18)
    assert "Pad" in {node.op_type for node in model.graph.node}
    onnx.save(model, path)
    x = tf.constant(rng.normal(size=(shape[0] or 3, 11, 14, 4)), "float32")
    with tf.GradientTape() as tape:
        tape.watch(x)
        expected = stack(x)
    slope = tape.gradient(expected, x)

    for mode, dilations in ("dilated", rates), ("space-to-batch", (1, 1)):
        graph = gr.optimize(gr.load(path), atrous=mode)
        found = [node.op.window.dilations for node in graph.nodes if isinstance(node.op, Conv)]
        assert found == [dilations] * 2
        entries = sum(node.op.kind == "SpaceToBatch" for node in graph.nodes)
        assert entries == (mode != "dilated") or None in shape[1:]
        (y,) = graph.outputs.values()
        both = gr.Graph({"y": y, "dx": gr.gradients(y, graph.inputs["x"])})
        results = gr.compile(both, atrous=mode).run({"x": x.numpy()})
        assert_close(results["y"], expected)
        assert_close(results["dx"], slope)
