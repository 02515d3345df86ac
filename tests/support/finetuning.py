"""Small foreign files to fine-tune, and checks of what is written back."""

import numpy as np
import onnx

import gradir as gr
from tests.support.onnx_models import make_model, run_in_onnxruntime

RNG = np.random.default_rng(0)


def normal(*shape, scale=1.0):
    return (RNG.normal(size=shape) * scale).astype("float32")


def saved(folder, text, opset=17, *, domains="", halves=False, **weights):
    model = make_model(text, opset, domains=domains, **weights)
    for tensor in model.graph.initializer if halves else ():
        array = onnx.numpy_helper.to_array(tensor).astype("float16")
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def run(graph, feeds):
    return gr.compile(graph, kernels="portable", device="cpu").run(feeds)


def tuned(graph):
    """`graph` with every parameter moved, as if by training."""
    moved = {k: graph.state[k] + normal(*w.shape, scale=0.2) for k, w in graph.parameters.items()}
    return graph.with_state(moved)


def assert_same(found, expected, tolerance=1e-4):
    assert list(found) == list(expected)
    for name, value in expected.items():
        limit = tolerance * np.abs(value).max()
        np.testing.assert_allclose(found[name], value, atol=limit, rtol=0, strict=True)


def written_back(original, graph, feeds, tolerance=1e-4, **options):
    """The file that `write_back` makes, once it is known to be valid and to compute `graph`."""
    path = original.with_name("tuned.onnx")
    gr.finetune.write_back(original, graph, path, **options)
    onnx.checker.check_model(path, full_check=True)
    assert_same(run_in_onnxruntime(str(path), feeds), run(graph, feeds), tolerance)
    model, before = onnx.load(path), onnx.load(original)
    assert model.opset_import == before.opset_import
    assert model.ir_version == before.ir_version
    return model


def op_types(model):
    model = model if isinstance(model, onnx.ModelProto) else onnx.load(model)
    return [node.op_type for node in model.graph.node]
