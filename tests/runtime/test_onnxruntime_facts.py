"""Behaviour of onnxruntime that the exporter and the runtime count on. A new release may differ."""

import numpy as np
import onnx.parser
import onnxruntime as ort

import gradir as gr
from gradir.onnx import export
from gradir.ops.activation import Step
from gradir.runtime.state import HostBuffer
from tests.support.checks import run_exported
from tests.support.table import all_rows, value_graph

UNSAFE_OPS = {"BatchNormalization", "Col2Im", "Dropout", "MaxUnpool", "ScatterND"}


def load(text):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')
    return ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])


def test_a_bound_output_is_written_in_place_even_if_it_is_constant_or_a_copy():
    session = load("""(float[2] x) => (float[2] copy, float[2] fixed) <float[2] c = {3, 4}> {
        copy = Identity(x)
        fixed = Identity(c)
    }""")
    x, copy, fixed = (HostBuffer(np.zeros(2, "f")) for _ in range(3))
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x.value)
    binding.bind_ortvalue_output("copy", copy.value)
    binding.bind_ortvalue_output("fixed", fixed.value)
    for value in (1, 2):
        x.write(np.full(2, value, "f"))
        fixed.write(np.zeros(2, "f"))
        session.run_with_iobinding(binding)
        assert (copy.read().tolist(), fixed.read().tolist()) == ([value] * 2, [3, 4])


def test_the_transpose_of_a_products_operand_costs_nothing():
    a = gr.input("a", (2, 3, 4))
    graph = gr.Graph({"y": gr.swapaxes(a, 1, 2) @ a})
    found = gr.runtime.profile(gr.compile(graph, device="cpu"), {"a": np.ones((2, 3, 4))}, runs=1)
    assert "Transpose" not in found.by_op()


def test_a_steep_hard_sigmoid_is_an_exact_step():
    limits = np.finfo(np.float32)
    x = np.float32([-np.inf, limits.min, -limits.tiny, 0, limits.tiny, limits.max, np.inf])
    found = run_exported(gr.Graph({"y": Step()(gr.input("x", x.shape))}), {"x": x})
    assert found["y"].tolist() == [0, 0, 0, 0, 1, 1, 1]


def test_a_sum_keeps_nan_and_the_first_maximum_wins():
    x = gr.input("x", (2, 40))
    values = np.ones((2, 40), "f")
    values[0, 17], values[1, [5, 33]] = np.nan, 2
    found = run_exported(gr.Graph({"sum": x.sum(), "at": gr.argmax(x[1])}), {"x": values})
    assert np.isnan(found["sum"])
    assert found["at"] == 5


def test_what_onnxruntime_gets_wrong_is_never_emitted():
    for row in all_rows():
        for node in export(value_graph(row)).model.graph.node:
            attributes = {attribute.name: attribute for attribute in node.attribute}
            assert node.op_type not in UNSAFE_OPS, row.name
            assert not node.op_type.startswith("Random"), row.name
            assert not attributes.keys() & {"auto_pad", "ceil_mode"}, row.name
            if node.op_type == "ConvTranspose":  # uneven padding has no CUDA kernel
                before, after = np.split(np.array(attributes["pads"].ints), 2)
                assert before.tolist() == after.tolist(), row.name
