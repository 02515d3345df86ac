"""Models of one node, checked against onnxruntime's values and its finite differences."""

import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import gradir as gr
from gradir.onnx.importer import import_model
from gradir.onnx.opaque import Opaque
from tests.support.checks import assert_all_close, assert_close
from tests.support.onnx_models import open_in_onnxruntime

FLOAT, FLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
BATCH, LENGTH = 2, 5
"""Fed axes of these sizes are declared with names."""
_NAMES = {BATCH: "batch", LENGTH: "length"}
_rng = np.random.default_rng(0)


@dataclass
class Stored:
    """An operand that is an initializer. Any other is fed."""

    array: np.ndarray


def normal(*shape, scale=1.0):
    return (_rng.normal(size=shape) * scale).astype("float32")


def uniform(low, high, *shape):
    return np.asarray(_rng.uniform(low, high, shape), "float32")


def integers(low, high, *shape, dtype="int32"):
    return np.asarray(_rng.integers(low, high, shape)).astype(dtype)


def node(op, *operands, outputs=(0,), **attributes):
    """A model and its feeds. `op` may start with a domain, and `outputs` are the ones asked for."""
    domain, _, op_type = op.rpartition(".")
    names = ["" if x is None else f"x{index}" for index, x in enumerate(operands)]
    results = [f"y{index}" if index in outputs else "" for index in range(max(outputs) + 1)]
    proto = helper.make_node(op_type, names, results, domain=domain, **attributes)
    return graph_of([proto], dict(zip(names, operands, strict=True)), filter(None, results))


def graph_of(nodes, operands, outputs):
    stored = {name: x.array for name, x in operands.items() if isinstance(x, Stored)}
    feeds = {k: np.asarray(x) for k, x in operands.items() if x is not None and k not in stored}
    inputs = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [_NAMES.get(n, n) if axis < 2 and x.ndim > 1 else n for axis, n in enumerate(x.shape)],
        )
        for name, x in feeds.items()
    ]
    graph = helper.make_graph(
        nodes,
        "case",
        inputs,
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in stored.items()],
    )
    opsets = [helper.make_opsetid(*v) for v in [("", 21), ("com.microsoft", 1), ("ai.onnx.ml", 1)]]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), feeds


def n_bits(depth, zero_points=None, *, width=6, bits=4, groups=False, bias=False, **options):
    """A MatMulNBits with blocks of 16, whose zero points are absent, "packed" or "float"."""
    count = -(-depth // 16)
    zeros = {
        "packed": Stored(integers(0, 256, width, -(-count * bits // 8), dtype="uint8")),
        "float": Stored(uniform(3, 12, width, count)),
    }
    return node(
        "com.microsoft.MatMulNBits",
        normal(BATCH, LENGTH, depth),
        Stored(integers(0, 256, width, count, 2 * bits, dtype="uint8")),
        Stored(uniform(0.01, 0.03, width, count)),
        zeros.get(zero_points),
        Stored(_rng.permutation(np.arange(depth, dtype="int32") // 16)) if groups else None,
        normal(width) if bias else None,
        **{"K": depth, "N": width, "bits": bits, "block_size": 16, **options},
    )


def each_case(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


def translated(model):
    graph = import_model(model, Path("case.onnx"))
    assert not [n.op.reason for n in graph.nodes if isinstance(n.op, Opaque)]
    return graph


def run(graph, feeds, kernels="portable"):
    return gr.compile(graph, device="cpu", threads=1, kernels=kernels).run(feeds)


def assert_matches_onnxruntime(model, feeds, reference=None, tolerance=2e-5):
    """Its values, and its slope along a random change of each float input.

    `reference` is another model with the same interface, for a node that has no CPU kernel.
    """
    graph, session = translated(model), open_in_onnxruntime(reference or model)
    names, rng = list(graph.outputs), np.random.default_rng(1)
    expected = dict(zip(names, session.run(names, feeds), strict=True))
    weights = {k: rng.normal(size=y.shape) for k, y in expected.items() if y.dtype.kind == "f"}
    floats = [name for name, x in feeds.items() if x.dtype.kind == "f" and weights]
    fixed = graph.with_sizes(_sizes(graph, feeds))
    total = sum(gr.sum(fixed.outputs[k] * w) for k, w in weights.items())
    slopes = (
        gr.gradients(total, [fixed.inputs[k] for k in floats], unconnected="zero") if floats else []
    )
    found = run(
        gr.Graph(
            {**fixed.outputs, **{f"d{k}": g for k, g in zip(floats, slopes, strict=True)}},
            inputs=fixed.inputs.values(),
        ),
        feeds,
    )
    for name, value in expected.items():
        assert (found[name].dtype, found[name].shape) == (value.dtype, value.shape)
        assert_close(found[name], value, tolerance)

    def objective(name, change):
        values = session.run(list(weights), feeds | {name: (feeds[name] + change).astype("f")})
        return sum((w * y).sum() for w, y in zip(weights.values(), values, strict=True))

    def agrees(name):
        step = rng.normal(size=feeds[name].shape) * 1e-3
        terms = found[f"d{name}"] * step
        difference = (objective(name, step) - objective(name, -step)) / 2
        return abs(terms.sum() - difference) <= 5e-3 * np.linalg.norm(terms) + 1e-5

    for name in floats:
        assert agrees(name) or agrees(name), name  # a step may cross a kink


def assert_matches_in_float16(model, feeds):
    """With all floats halved, its first result and that one's gradient stay near the same."""
    half = copy.deepcopy(model)
    for kind in (value.type.tensor_type for value in half.graph.input):
        kind.elem_type = kind.elem_type if kind.elem_type != FLOAT else FLOAT16
    for tensor in (tensor for tensor in half.graph.initializer if tensor.data_type == FLOAT):
        array = numpy_helper.to_array(tensor).astype("float16")
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))

    def results(graph):
        y = graph.outputs["y0"]
        both = {"y": y, "dx": gr.gradients(gr.sin(y), graph.inputs["x0"])}
        return run(gr.Graph(both, inputs=graph.inputs.values()), feeds)

    found = results(translated(half))
    assert found["y"].dtype == "float16"
    assert_all_close(found, results(translated(model)), 5e-3)


def _sizes(graph, feeds):
    axes = (zip(x.shape, feeds[k].shape, strict=True) for k, x in graph.inputs.items())
    return {str(dim): n for pairs in axes for dim, n in pairs if not isinstance(dim, int)}
