"""Ifs whose branches differ in rank, or fit different sizes."""

import numpy as np
import pytest

import gradir as gr
from gradir.ir.traversal import nested_nodes
from gradir.onnx.importer import import_model
from tests.support.checks import assert_all_close, assert_close, run_exported
from tests.support.onnx_models import run_in_onnxruntime
from tests.support.voice_detector import FRAMES, recordings, voice_detector


@pytest.mark.parametrize("rate", FRAMES)
def test_each_network_of_a_voice_detector_has_its_values_and_gradients(rate):
    model, feeds = voice_detector(), recordings(rate)
    graph = import_model(model)
    assert len(graph.parameters) == 8
    assert_all_close(gr.compile(graph).run(feeds), run_in_onnxruntime(model, feeds))
    assert gr.check_gradients(graph.outputs["output"], list(graph.parameters.values()), feeds)


def test_sizes_that_fit_one_branch_can_be_fixed_and_saved(tmp_path):
    model, feeds = voice_detector(), recordings(16000)
    graph = gr.optimize(import_model(model), sizes={"input_1": 12})
    gr.save(graph, tmp_path / "fixed.onnx")
    for each in (graph, gr.load(tmp_path / "fixed.onnx")):
        assert_all_close(run_exported(each, feeds), run_in_onnxruntime(model, feeds))
        assert not any(node.op.is_random for node in nested_nodes(each.nodes))
    with pytest.raises(Exception, match="cannot be reshaped"):
        run_exported(graph, feeds | {"rate": np.array(8000)})


def test_taking_a_branch_that_does_not_fit_is_an_error():
    session = gr.compile(import_model(voice_detector()))
    with pytest.raises(gr.FeedError, match="one branch does not fit these sizes: cannot reshape"):
        session.run(recordings(16000) | {"rate": np.array(8000)})
    with pytest.raises(gr.FeedError, match="cannot reshape"):
        session.run(recordings(16000) | {"input": np.ones((5, 24))})


def test_a_branch_may_be_guarded_by_a_test_of_its_sizes():
    x = gr.input("x", ("n",))
    y = gr.cond(gr.constant(x.shape[0]) > 3, lambda: x[3:4].sum(), x.sum)
    session = gr.compile(gr.Graph({"dx": gr.gradients(y, x)}))
    assert_close(session.run({"x": [1, 2]})["dx"], [1, 1])
    assert_close(session.run({"x": [1, 2, 3, 4]})["dx"], [0, 0, 0, 1])
