"""Loops that tf2onnx wrote give TensorFlow's values and gradients."""

import numpy as np
import onnx
import pytest
import tensorflow as tf
import tf2onnx

import gradir as gr
from tests.support.checks import assert_close

rng = np.random.default_rng(0)
W, U = (rng.normal(size=shape).astype("float32") / 2 for shape in [(3, 4), (4, 4)])


def cell(x, h):
    return tf.tanh(x @ W + h @ U)


def first_state(x):
    return tf.zeros((tf.shape(x)[0], 4))


def keras_layer(kind, **options):
    layer = getattr(tf.keras.layers, kind)(4, return_sequences=True, **options)
    layer.build((None, None, 3))
    return lambda x: layer(x)


def for_range(x):
    h, rows = first_state(x), tf.TensorArray(tf.float32, tf.shape(x)[1])
    for t in tf.range(tf.shape(x)[1]):
        h = cell(x[:, t], h)
        rows = rows.write(t, h)
    return rows.stack()


def scan(x):
    return tf.scan(lambda h, step: cell(step, h), tf.transpose(x, (1, 0, 2)), first_state(x))


def until_large(x):
    def grow(h):
        return [h + tf.abs(cell(x[:, 0], h))]

    return tf.while_loop(lambda h: tf.reduce_mean(h) < 2, grow, [first_state(x)])[0]


CASES = {
    "SimpleRNN": lambda: keras_layer("SimpleRNN"),
    "GRU backwards": lambda: keras_layer("GRU", go_backwards=True),
    "LSTM": lambda: keras_layer("LSTM"),
    "for_range": lambda: for_range,
    "scan": lambda: scan,
    "until_large": lambda: until_large,
}


@pytest.mark.parametrize("time", [5, None])
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, time, tmp_path):
    function = tf.function(CASES[name]())
    signature = [tf.TensorSpec((None, time, 3), name="x")]
    onnx.save(tf2onnx.convert.from_function(function, signature)[0], tmp_path / "loop.onnx")
    x = tf.constant(rng.normal(size=(2, 5, 3)), tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
        loss = tf.sin(y)

    graph = gr.load(tmp_path / "loop.onnx")
    (output,) = graph.outputs.values()
    assert ("While" in {node.op.kind for node in graph.nodes}) == (name == "until_large")
    outputs = {"y": output, "dx": gr.gradients(gr.sin(output), graph.inputs["x"])}
    found = gr.compile(gr.Graph(outputs)).run({"x": x.numpy()})
    assert_close(found["y"], y, 1e-4)
    assert_close(found["dx"], tf.convert_to_tensor(tape.gradient(loss, x)), 1e-4)
