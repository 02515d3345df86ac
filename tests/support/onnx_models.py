"""Small ONNX models written in ONNX's text form, and onnxruntime as their reference."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper, parser


def make_model(text, opset=21, *, domains="", **initializers):
    """`text` is a graph in ONNX's syntax, and any functions. Floats are stored as float32."""
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{domains}]> {text}')
    for name, value in initializers.items():
        array = np.asarray(value)
        array = array.astype("float32") if array.dtype.kind == "f" else array
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def open_in_onnxruntime(model):
    """A session of a model or a file, under the default options."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run_in_onnxruntime(model, feeds):
    session = open_in_onnxruntime(model)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))
