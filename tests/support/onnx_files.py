"""Small ONNX files as another exporter would write them, and a plain way to run a file."""

import json

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper


def save_model(path, text, opset=17, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> model {text}')
    for name, value in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.float32(value), name))
    onnx.save(model, path)


def run_file(path, **feeds):
    session = ort.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def interface(path):
    graph = onnx.load(path).graph
    return [[(value.name, value.type) for value in side] for side in (graph.input, graph.output)]


def weights_of(path):
    return {
        tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer
    }


_rng = np.random.default_rng(0)
W1, W2 = _rng.normal(size=(4, 5)), _rng.normal(size=(5, 3))
X = _rng.normal(size=(30, 4)).astype(np.float32)
LABELS = X[:, :3].argmax(1)


def save_mlp(path, last="Identity"):
    text = f"""(float[N, 4] x) => (float[N, 3] y) {{
        product = MatMul(x, w1)  hidden = Tanh(product)  logits = MatMul(hidden, w2)
        y = {last}(logits) }}"""
    save_model(path, text, w1=W1, w2=W2)


def cross_entropy(logits, labels):
    """With the classes on axis 1."""
    logarithms = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    return -np.take_along_axis(logarithms, labels[:, None], 1).mean()


def class_names(path):
    return json.loads({e.key: e.value for e in onnx.load(path).metadata_props}["class_names"])
