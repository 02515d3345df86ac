"""Key-value caches, which may be left out."""

import numpy as np
import onnx
import pytest

import gradir as gr
from gradir.ir.caches import cache_inputs, without_caches
from gradir.onnx.importer import import_model
from tests.support.checks import assert_all_close, assert_close
from tests.support.decoders import DECODERS, decoder_feeds, fused, written_out
from tests.support.onnx_models import run_in_onnxruntime
from tests.support.single_nodes import run

each_decoder = pytest.mark.parametrize("decoder", DECODERS.values(), ids=DECODERS)


@each_decoder
@pytest.mark.parametrize("length", [1, 4])
def test_caches_that_are_left_out_are_empty(decoder, length, tmp_path):
    graph, (tokens, caches) = import_model(decoder()), decoder_feeds(length, past=0)
    assert cache_inputs(graph.inputs) == list(caches)
    expected = run_in_onnxruntime(decoder(), tokens | caches)
    assert_all_close(run(graph, tokens), expected)
    assert_all_close(run(graph, tokens | caches), expected)
    gr.save(graph, tmp_path / "saved.onnx")
    assert_all_close(run_in_onnxruntime(tmp_path / "saved.onnx", tokens | caches), expected)
    assert_all_close(run(gr.load(tmp_path / "saved.onnx"), tokens), expected)


@each_decoder
def test_caches_can_still_be_fed(decoder):
    tokens, caches = decoder_feeds(1, past=3)
    session = gr.compile(import_model(decoder()), device="cpu", threads=1)
    assert_all_close(session.run(tokens | caches), run_in_onnxruntime(decoder(), tokens | caches))
    with pytest.raises(gr.FeedError, match=r"'past_key_values.0.value' .* was not fed"):
        session.run(tokens | {"past_key_values.0.key": caches["past_key_values.0.key"]})


@each_decoder
def test_a_call_leaves_the_caches_out(decoder):
    graph, (tokens, caches) = import_model(decoder()), decoder_feeds(4, past=0)
    given = {name: gr.input(name, ("n", "t"), "int64") for name in tokens}
    called = gr.Graph(graph(given))
    assert list(called.inputs) == list(without_caches(graph).inputs) == list(tokens)
    assert_all_close(run(called, tokens), run_in_onnxruntime(decoder(), tokens | caches))


@pytest.mark.parametrize(
    ("decoder", "kernels"),
    [(written_out, "portable"), (fused, "generated")],
)
def test_a_step_without_caches_follows_onnxruntimes_slope(decoder, kernels):
    graph, (tokens, caches) = import_model(decoder()), decoder_feeds(4, past=0)
    loss = gr.Graph({"loss": gr.mean(gr.sin(graph.outputs["logits"]))})
    session = gr.compile(gr.training_step(loss, gr.optim.SGD(1.0)), device="cpu", kernels=kernels)
    session.run(tokens)
    gradient = graph.state["to_key"] - session.state["to_key"]

    def loss_at(shift):
        model = decoder()
        stored = next(tensor for tensor in model.graph.initializer if tensor.name == "to_key")
        stored.raw_data = (graph.state["to_key"] + shift * gradient).tobytes()
        return np.sin(run_in_onnxruntime(model, tokens | caches)["logits"], dtype=float).mean()

    assert_close((gradient**2).sum(), (loss_at(1e-3) - loss_at(-1e-3)) / 2e-3, 2e-3)


def test_an_input_is_no_cache_by_its_name_alone():
    text = """<ir_version: 10, opset_import: ["": 21]>
        g (float[n, t, 3] past_values, float[n, t, 3] past) => (y) { y = Add(past_values, past) }"""
    assert not cache_inputs(import_model(onnx.parser.parse_model(text)).inputs)
