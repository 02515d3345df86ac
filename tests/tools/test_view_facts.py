"""The page's figures and captions hold for quantised, adapted, branching and older models."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

import gradir as gr
from gradir import finetune, nn
from gradir.onnx import conventions
from gradir.passes.flops import count_flops
from gradir.tools.viewer.captions import short_type
from tests.support.browser import shared_tab, tab  # noqa: F401
from tests.support.viewed import save_nodes, segmenter

# ruff: noqa: F811 - the tests name the imported fixtures


def with_stored(path, **arrays):
    model = onnx.load(path)
    model.graph.initializer.extend(numpy_helper.from_array(a, k) for k, a in arrays.items())
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, path)
    return path


def vertices_of(model):
    return gr.view(model, passes=False)._steps[0].scene.vertices


def test_a_quantised_product_is_counted_once_and_its_weights_are_shown(tab, tmp_path):
    nodes = [
        make_node("DynamicQuantizeLinear", "x", "qsz", "/quantize/a"),
        make_node("MatMulInteger", "qwz", "p", "/dense/product"),
        make_node("Cast", "p", "c", "/dense/cast", to=TensorProto.FLOAT),
        make_node("Mul", "st", "u", "/dense/scales"),
        make_node("Mul", "cu", "y", "/dense/rescale"),
    ]
    path = save_nodes(tmp_path / "m.onnx", nodes, (16, 64), t=0.1)
    with_stored(path, w=np.ones((64, 32), np.int8))
    flops = {vertex.node_name: vertex.flops for vertex in vertices_of(path)}
    assert flops["/dense/product"] > 2 * 16 * 64 * 32 > 10 * flops["/dense/rescale"]
    assert sum(flops.values()) == pytest.approx(count_flops(gr.load(path).nodes), rel=0.1)

    tab.show(gr.view(path, passes=False))
    assert tab.fact("Other state") == "2 KiB"
    assert "u8[16, 64] +2" in tab.page.locator(".arrow text").all_text_contents()


def test_packed_weights_make_a_layer_whatever_their_blocks(tmp_path):
    sizes = {"K": 24, "N": 4, "block_size": 16}
    node = make_node("MatMulNBits", "xws", "y", domain="com.microsoft", **sizes)
    path = save_nodes(tmp_path / "m.onnx", [node], (1, 24), s=np.ones(8))
    with_stored(path, w=np.ones((4, 2, 8), np.uint8))
    assert [vertex.layer for vertex in vertices_of(path) if vertex.layer] == ["Dense 24 to 4"]


def test_an_adapted_layer_says_so_and_its_frozen_weights_are_no_results(tab):
    y = gr.input("x", (1, 16))
    for name in ("first", "second", "third"):
        y = nn.Dense(name, 16, 16, use_bias=False)(y)
    tab.show(gr.view(finetune.add_lora(gr.Graph({"y": y}), "first*", rank=1), passes=False))
    assert tab.caption("first") == ["Dense 16 to 16", "with add_lora"]
    assert tab.caption("second") == ["Dense 16 to 16", "1KiB of state"]
    assert (tab.fact("Parameters"), tab.fact("Other state")) == ("128 B", "3 KiB")


def test_the_layers_in_a_branch_have_captions(tab, tmp_path):
    generator = np.random.default_rng(0)

    def branch(filters):
        nodes = [
            make_node("Conv", "xw", "c", pads=[1, 1]),
            make_node("ReduceSum", "c", "r", keepdims=0),
        ]
        result = helper.make_tensor_value_info("r", TensorProto.FLOAT, [])
        weight = numpy_helper.from_array(generator.random((filters, 2, 3), "f"), "w")
        return helper.make_graph(nodes, "branch", [], [result], [weight])

    nodes = [
        make_node("ReduceMax", "x", "m", keepdims=0),
        make_node("Less", "mz", "t"),
        make_node("If", "t", "y", then_branch=branch(4), else_branch=branch(6)),
    ]
    tab.show(gr.view(save_nodes(tmp_path / "m.onnx", nodes, (1, 2, 8), z=0), passes=False))
    assert tab.caption("If then_branch")[0] == "Conv width 3, 2 to 4"
    assert tab.caption("If else_branch")[0] == "Conv width 3, 2 to 6"
    assert "the costlier one" in tab.text() and "Parameters240 B" in tab.text()


def test_a_long_formula_for_a_size_is_left_out_whole():
    formula = "max(height, 1) + 4*floor((height - 1) / 2) - 3"
    assert short_type(f"f32[{formula}, 2*n, {formula}] +1") == "f32[…, 2*n, …] +1"


def test_a_while_loop_says_how_it_was_counted():
    y = gr.while_loop(lambda y: y > 1, lambda y: y / 2, gr.input("x", ()))
    assert "those of one step" in gr.view(gr.Graph({"y": y}), passes=False).html


@pytest.mark.parametrize("raw", [False, True])
def test_an_older_file_does_not_pass_off_the_pieces_of_a_form_as_layers(tmp_path, raw):
    graph = gr.optimize(segmenter(training=False), atrous="space-to-batch", device="cpu")
    gr.save(graph, path := tmp_path / "m.onnx")
    model = onnx.load(path)
    for entry in (entry for node in model.graph.node for entry in node.metadata_props):
        if entry.key in (conventions.CALL_KEY, conventions.LAYER_KEY):
            entry.key = "unknown " + entry.key
    onnx.save(model, path)
    vertices = gr.view(path, passes=False, raw=raw)._steps[0].scene.vertices
    rewritten = [vertex for vertex in vertices if vertex.region and vertex.op == "Conv"]
    assert rewritten and not any(vertex.layer for vertex in rewritten)
