"""What a comparison says of two models."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

import gradir as gr
from gradir import mapping, nn, optim
from tests.support.viewed import chain, layered_step, save_nodes

EQUAL, FORM = "No differences.", "They differ only in form"
MEANING, UNSURE = "They differ in meaning", "They differ, perhaps in meaning"


def verdict(old, new):
    return gr.view(old, diff=new)._remarks[-1]


def of_x(function, shape=("n", 4), name="y"):
    return gr.Graph({name: function(gr.input("x", shape))})


def step(rate):
    loss = gr.sum(gr.tanh(gr.input("x", (3,)) * gr.parameter("w", [1.0, 2, 3])))
    return gr.training_step(gr.Graph({"loss": loss}), optim.SGD(rate))


def dropped(rate):
    return of_x(lambda x: nn.dropout(x, rate=rate), (8, 8))


def swapped(is_swapped):
    x = gr.input("x", (3,))
    return gr.Graph(dict(zip("ba" if is_swapped else "ab", [x * 2, x * 3], strict=True)))


GRAPHS = {
    "rebuilt": (lambda: layered_step(1), lambda: layered_step(1), EQUAL),
    "named": (lambda: of_x(gr.sin), lambda: of_x(lambda x: gr.sin(x).named("wave")), FORM),
    "renamed": (lambda: of_x(gr.sin), lambda: of_x(gr.sin, name="z"), FORM),
    "rewritten": (lambda: of_x(lambda x: x + x), lambda: of_x(lambda x: x * 2), FORM),
    "fixed size": (lambda: of_x(gr.sin), lambda: of_x(gr.sin, (5, 4)), FORM),
    "optimised step": (lambda: layered_step(1), lambda: gr.optimize(layered_step(1)), FORM),
    "other op": (lambda: of_x(gr.sin), lambda: of_x(gr.tanh), MEANING),
    "other shape": (lambda: of_x(gr.sin), lambda: of_x(gr.sin, ("n", 5)), MEANING),
    "clipped": (lambda: of_x(nn.relu), lambda: of_x(nn.relu6), MEANING),
    "weights": (lambda: chain([gr.sin]), lambda: chain([gr.sin], factor=3), MEANING),
    "learning rate": (lambda: step(1e-3), lambda: step(2e-3), MEANING),
    "dropout": (lambda: dropped(0.5), lambda: dropped(0.1), MEANING),
    "swapped": (lambda: swapped(False), lambda: swapped(True), MEANING),
    "far limit": (
        lambda: of_x(lambda x: gr.minimum(x, 100)),
        lambda: of_x(lambda x: gr.minimum(x, 200)),
        UNSURE,
    ),
    "no finite result": (
        lambda: of_x(lambda x: gr.log(-1 - x * x)),
        lambda: of_x(lambda x: gr.sqrt(-1 - x * x)),
        UNSURE,
    ),
}


@pytest.mark.parametrize("case", GRAPHS)
def test_graphs(case):
    old, new, expected = GRAPHS[case]
    assert verdict(old(), new()).startswith(expected)


def test_files_that_differ_only_in_their_notes_are_not_called_equal(tmp_path):
    old = save_nodes(tmp_path / "a.onnx", [make_node("Sin", "x", "y")])
    model = onnx.load(old)
    model.doc_string = "a sine"
    onnx.save(model, tmp_path / "b.onnx")
    assert verdict(old, tmp_path / "b.onnx").startswith(FORM)
    assert verdict(old, old) == EQUAL


def test_the_state_beside_a_step_counts(tmp_path):
    for name, graph in [("a", step(0.1)), ("b", step(0.1).with_state({"w": [0.1, 0.2, 0.3]}))]:
        gr.save(graph, tmp_path / f"{name}.onnx")
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()
    assert verdict(tmp_path / "a.onnx", tmp_path / "b.onnx").startswith(MEANING)


def test_external_weights_count(tmp_path):
    for name, factor in [("a", 1), ("b", 1), ("c", 2)]:
        (tmp_path / name).mkdir()
        nodes = [make_node("Mul", "xw", "y")]
        path = save_nodes(tmp_path / name / "m.onnx", nodes, w=np.full(2, factor))
        onnx.save(onnx.load(path), path, save_as_external_data=True, location="w", size_threshold=0)
    assert verdict(tmp_path / "a/m.onnx", tmp_path / "b/m.onnx") == EQUAL
    assert verdict(tmp_path / "a/m.onnx", tmp_path / "c/m.onnx").startswith(MEANING)


def test_a_ratio_is_the_same_as_an_attribute_and_as_an_operand(tmp_path):
    def with_attribute(ratio):
        node = make_node("Dropout", "x", "y", ratio=ratio)
        return save_nodes(tmp_path / f"{ratio}.onnx", [node], opset=10)

    as_operand = save_nodes(tmp_path / "new.onnx", [make_node("Dropout", "xr", "y")], r=0.1)
    assert verdict(with_attribute(0.1), as_operand).startswith(FORM)
    assert verdict(with_attribute(0.1), with_attribute(0.5)).startswith(MEANING)


def two_dropouts(path, first, second):
    nodes = [make_node("Identity", "r", "q"), make_node("Dropout", "xq", "d")]
    return save_nodes(path, [*nodes, make_node("Dropout", "ds", "y")], r=first, s=second)


def test_each_setting_that_only_training_uses_counts(tmp_path):
    a, b = tmp_path / "a.onnx", tmp_path / "b.onnx"
    swapped = verdict(two_dropouts(a, 0.3, 0.1), two_dropouts(b, 0.1, 0.3))
    assert swapped.startswith(f"{MEANING}: a Dropout's ratio was 0.3 and is 0.1")
    dropped = verdict(a, save_nodes(b, [make_node("Identity", "x", "y")]))
    assert dropped.startswith(FORM) and dropped.endswith("Dropout nodes was 2 and is 0.")

    for path, half in [(a, 0.1), (b, 0.2)]:
        save_nodes(path, [make_node("Add", "rr", "q"), make_node("Dropout", "xq", "y")], r=half)
    assert "ratio is computed" in verdict(a, b)

    for path, momentum in [(a, {}), (b, {"momentum": 0.5})]:
        node = make_node("BatchNormalization", "xsbmv", "y", **momentum)
        save_nodes(path, [node], **dict.fromkeys("sbmv", (1, 2)))
    assert verdict(a, b).startswith(f"{MEANING}: a BatchNormalization's momentum was 0.9")


def test_a_row_that_the_test_does_not_reach_is_no_matter_of_form():
    def lookup(last_row, double):
        table = gr.parameter("table", [[1.0], [2], [last_row]])
        return gr.Graph({"y": double(gr.take(table, gr.input("ids", (3,), "int64"), axis=0))})

    said = verdict(lookup(3, lambda y: y * 2), lookup(9, lambda y: y + y))
    assert said.startswith(f"{UNSURE}: the values of 'table' differ")


def test_one_number_counts_in_a_file_whose_weights_are_read_lazily(tmp_path, monkeypatch):
    monkeypatch.setattr(mapping, "LEAST_MAPPED_BYTES", 1)
    weights, nodes = np.ones((2, 5000)), [make_node("MatMul", "xw", "y")]
    old = save_nodes(tmp_path / "a.onnx", nodes, w=weights)
    weights[-1, -1] += 1e-6
    view = gr.view(old, diff=save_nodes(tmp_path / "b.onnx", nodes, w=weights))
    assert view._remarks[-1].startswith(UNSURE) and view._steps[1].changes == {"changed": 1}


def test_a_model_that_takes_only_the_length_from_a_mask_agrees_on_padded_rows():
    x, mask = gr.input("x", (32,)), gr.input("attention_mask", (32,), "int64")
    masked = gr.Graph({"y": x * mask.astype("float32")})
    cut = gr.Graph({"y": gr.where(gr.constant(np.arange(32)) < gr.sum(mask), x, 0)})
    said = verdict(masked, cut)
    assert said.startswith(FORM) and "only if the zeros of 'attention_mask' come last" in said
    assert verdict(masked, gr.Graph({"y": x + mask.astype("float32")})).startswith(MEANING)


def test_a_loop_that_might_not_end_is_not_run(tmp_path):
    def growth(factor, limit):
        x = gr.input("x", ())
        graph = gr.Graph({"y": gr.while_loop(lambda y: y < 9, lambda y: y * factor, x, limit)})
        gr.save(graph, path := tmp_path / f"{factor}.onnx")
        return path

    assert verdict(growth(2, 20), growth(3, 20)).startswith(MEANING)
    assert "might never end" in verdict(growth(2, None), growth(3, None))


def test_a_size_may_be_named_in_one_model_only():
    named, fixed = of_x(gr.sin), of_x(gr.sin, (5, 4))
    for old, new in [(named, fixed), (fixed, named)]:
        said = gr.view(old, diff=new, sizes={"n": 5})._remarks[-1]
        assert said.startswith(FORM) and said.endswith("That is for n=5.")
    with pytest.raises(gr.OptionError, match="'m'"):
        gr.view(named, diff=fixed, sizes={"m": 5})


def test_a_removed_node_may_have_read_a_result_that_is_gone(tmp_path):
    nodes = [make_node("Split", "x", "ab", axis=1, num_outputs=2), make_node("Mul", "ab", "y")]
    old = save_nodes(tmp_path / "a.onnx", nodes)
    new = save_nodes(tmp_path / "b.onnx", [make_node("Split", "x", "y", axis=1, num_outputs=1)])
    assert MEANING in gr.view(old, diff=new).html


def test_nothing_is_claimed_of_a_file_that_cannot_be_imported(tmp_path):
    old = save_nodes(tmp_path / "a.onnx", [make_node("Add", "xx", "y")])
    new = save_nodes(tmp_path / "b.onnx", [make_node("Add", ["x", "ghost"], "y")])
    assert verdict(old, new).startswith(UNSURE)
