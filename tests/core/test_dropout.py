import numpy as np
import pytest

import gradir as gr
from gradir import nn
from gradir.ops.random import COUNTER, SEED
from tests.support.checks import assert_close, run_exported

ONES = {"x": np.ones((200, 300), "float32")}


def two_masks(rate=0.5, **options):
    x = gr.input("x", ("n", 300))
    return gr.Graph({name: nn.dropout(x, rate=rate, **options) for name in "ab"})


def correlation(a, b):
    return np.corrcoef(a.ravel(), b.ravel())[0, 1]


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_cells_are_dropped_at_the_rate_and_independently(rate):
    y = gr.compile(two_masks(rate)).run(ONES)["a"]
    assert_close(np.unique(y), [0, 1 / (1 - rate)])
    dropped = ((y == 0) - rate) / np.sqrt(rate * (1 - rate))  # mean 0 and variance 1, if fair
    # Masks come from a product of row and column hashes, whose structure would show in these.
    rectangles = dropped[::2, ::2] * dropped[1::2, ::2] * dropped[::2, 1::2] * dropped[1::2, 1::2]
    for sample in (dropped, rectangles):
        assert abs(sample.mean()) * np.sqrt(sample.size) < 4
    for lines in (dropped, dropped.T):
        assert 0.8 < np.std(lines.mean(1) * np.sqrt(lines.shape[1])) < 1.2
        pairs = (lines @ lines.T)[np.triu_indices(len(lines), 1)] / np.sqrt(lines.shape[1])
        assert 0.95 < pairs.std() < 1.05 and abs(pairs).max() < 7


def test_each_call_step_and_seed_has_its_own_mask():
    graph = two_masks(seed=7)
    session = gr.compile(graph)
    masks = [*session.run(ONES).values(), *session.run(ONES).values()]
    masks += gr.compile(graph.with_state({SEED: 1})).run(ONES).values()
    masks += gr.compile(two_masks(seed=8)).run(ONES).values()
    assert max(abs(correlation(a, b)) for i, a in enumerate(masks) for b in masks[:i]) < 0.02
    assert session.state[COUNTER] == 2


def test_the_gradient_uses_the_mask_of_its_step():
    x = gr.input("x", ("n", 300))
    y = nn.dropout(x, rate=0.3)
    session = gr.compile(gr.Graph({"y": y, "dx": gr.gradients(y, x)}))
    for _ in range(2):
        np.testing.assert_array_equal(*session.run(ONES).values())


def test_saved_state_replays_the_masks_in_a_rebuilt_model_and_in_a_file():
    session = gr.compile(two_masks())
    session.run(ONES)
    resumed = two_masks().with_state(session.state)
    expected = session.run(ONES)
    for found in (gr.compile(resumed).run(ONES), run_exported(resumed, ONES)):
        np.testing.assert_array_equal([found["a"], found["b"]], [expected["a"], expected["b"]])


@pytest.mark.parametrize("how", ["with_state", "load"])
def test_a_restored_graph_can_be_given_more_dropout(how, tmp_path):
    graph = two_masks().with_state({SEED: 3, COUNTER: 5})
    if how == "load":
        gr.save(graph, tmp_path / "model.onnx")
        graph = gr.load(tmp_path / "model.onnx")
    session = gr.compile(gr.Graph({"y": nn.dropout(graph.outputs["a"], rate=0.5)}))
    assert np.mean(session.run(ONES)["y"] > 0) == pytest.approx(0.25, abs=0.01)
    assert session.state == {SEED: 3, COUNTER: 6}


@pytest.mark.parametrize("how", ["with_state", "load"])
def test_new_dropout_beside_a_restored_one_shares_its_state_but_no_mask(how, tmp_path):
    graph = two_masks(seed=None).with_state({SEED: 3, COUNTER: 5})
    if how == "load":
        gr.save(graph, tmp_path / "model.onnx")
        graph = gr.load(tmp_path / "model.onnx")
    new = nn.dropout(graph.inputs["x"], rate=0.5)
    for joined in (
        gr.Graph({**graph.outputs, "c": new}),
        graph.replace(outputs={**graph.outputs, "c": new}),
    ):
        session = gr.compile(joined)
        masks = [*session.run(ONES).values(), *session.run(ONES).values()]
        assert max(abs(correlation(a, b)) for i, a in enumerate(masks) for b in masks[:i]) < 0.02
        assert session.state == {SEED: 3, COUNTER: 7}


def test_a_graph_built_on_loaded_dropout_goes_on_counting(tmp_path):
    gr.save(two_masks(), tmp_path / "model.onnx")
    session = gr.compile(gr.Graph({"y": gr.load(tmp_path / "model.onnx").outputs["a"] * 2}))
    assert abs(correlation(session.run(ONES)["y"], session.run(ONES)["y"])) < 0.02


def test_the_noise_shape_shares_the_mask():
    y = gr.compile(two_masks(noise_shape=[None, 1])).run(ONES)["a"]
    assert (y == y[:, :1]).all() and 0 < y.mean() < 2


def test_inference_and_a_rate_of_zero_have_no_random_state():
    x = gr.input("x", (3,))
    assert nn.Dropout("dropout", 0.5)(x, training=False) is x
    assert nn.dropout(x, rate=0) is x
