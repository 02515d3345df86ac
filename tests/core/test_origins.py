"""What an origin keeps of the user's own words, through passes and files."""

import onnx
import pytest
from onnx import TensorProto, helper

import gradir as gr
from gradir import nn
from gradir.onnx.importer.origins import imported_name


def calls(graph):
    return {node.origin.call for node in graph.nodes if node.inputs}


def test_a_node_knows_the_function_that_the_user_or_a_layer_called():
    x, labels = gr.input("x", (2, 4, 4, 3)), gr.input("labels", (2, 4, 4), "int64")
    y = nn.relu(nn.Conv2d("conv", 3, 5, 3)(x))
    graph = gr.Graph({"loss": nn.cross_entropy(labels, y)})
    assert calls(graph) == {"conv2d", "bias_add", "relu", "cross_entropy"}


def test_a_saved_form_of_a_convolution_says_what_it_was(tmp_path):
    y = nn.Conv2d("conv", 3, 5, 3, rate=2, use_bias=False)(gr.input("x", (1, 8, 8, 3)))
    gr.save(gr.optimize(gr.Graph({"y": y}), atrous="space-to-batch"), tmp_path / "m.onnx")
    loaded = gr.load(tmp_path / "m.onnx")
    assert {node.origin.layer for node in loaded.nodes} == {"", "Conv 3x3, rate 2, 3 to 5"}
    assert calls(loaded) == {"conv2d"}


@pytest.mark.parametrize("name", ["fc", "it's", "\"a\" 'b' \\", ""])
def test_an_imported_node_keeps_its_op_and_name_in_a_saved_gradient(tmp_path, name):
    x, y = (helper.make_tensor_value_info(each, TensorProto.FLOAT, [2, 2]) for each in "xy")
    graph = helper.make_graph([helper.make_node("Gemm", ["x", "x"], ["y"], name)], "g", [x], [y])
    opsets = [helper.make_opsetid("", 21)]
    onnx.save(helper.make_model(graph, opset_imports=opsets), tmp_path / "m.onnx")
    gr.save(gr.passes.differentiate(gr.load(tmp_path / "m.onnx"), "y", ["x"]), tmp_path / "g.onnx")
    origins = [n.origin for n in gr.load(tmp_path / "g.onnx").nodes if n.op.kind == "MatMul"]
    assert [(o.call, imported_name(o)) for o in origins] == [("Gemm", name or "y")] * 3
