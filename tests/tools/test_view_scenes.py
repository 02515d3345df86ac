"""Grouping, comparison and measurement, without a browser."""

import random

import numpy as np
import pytest

import gradir as gr
from gradir import nn, optim
from gradir.ir import Role
from gradir.tools.viewer.blocks import first_opened
from gradir.tools.viewer.diff import compare
from gradir.tools.viewer.drawing import draw
from gradir.tools.viewer.from_graph import scene_of_graph
from gradir.tools.viewer.grouping import build_blocks
from gradir.tools.viewer.layout import lay_out
from gradir.tools.viewer.measuring import summarize
from gradir.tools.viewer.scene import Kind
from tests.support.viewed import chain, dilated_pair, layered_step


def changes(before, after):
    scene = compare(scene_of_graph(before), scene_of_graph(after), same_sites=False)
    return sorted((str(v.change), v.name or v.op) for v in scene.vertices if v.change)


def test_a_flat_graph_is_cut_into_parts_that_keep_gradients_with_their_nodes():
    y = gr.input("x", (2, 3))
    for number in range(150):
        y = y + gr.tanh(y * gr.parameter(f"w{number}", np.ones(3)))
    scene = scene_of_graph(gr.training_step(gr.Graph({"loss": gr.mean(y)}), optim.SGD(0.1)))
    root = build_blocks(scene)

    drawn = [i for i, vertex in enumerate(scene.vertices) if vertex.kind is not Kind.CONSTANT]
    assert sorted(root.vertices()) == drawn
    assert max(len(block.children) for block in root.blocks()) <= 48
    parts = {}
    for block in root.blocks():
        for vertex in (scene.vertices[c] for c in block.children if isinstance(c, int)):
            if vertex.kind is Kind.OP and vertex.role is not Role.UPDATE:
                parts.setdefault(vertex.site, set()).add(block)
    assert all(len(blocks) == 1 for blocks in parts.values())


def test_the_overview_opens_the_model_and_folds_the_loss():
    x, labels = gr.input("x", ("batch", 8, 8, 3)), gr.input("labels", ("batch",), "int64")
    loss = nn.cross_entropy(labels, gr.models.ResNet20("net")(x, training=True))
    root = build_blocks(scene_of_graph(gr.training_step(gr.Graph({"loss": loss}), optim.SGD(1))))
    assert "loss ops" in [block.label for block in root.blocks()]
    assert [block.label for block in first_opened(root, 24)][:2] == ["", "net"]


def test_a_region_is_one_block_with_the_layers_that_it_spans():
    scene = scene_of_graph(gr.optimize(dilated_pair(), atrous="space-to-batch", device="cpu"))
    root = build_blocks(scene)
    (region,) = [block for block in root.blocks() if block.label.startswith("space-to-batch")]
    inside = {scene.vertices[index].name for index in region.vertices()}
    assert {"first/kernel", "second/kernel", "second/kernel.next"} <= inside
    assert [block.label for block in root.blocks()].count("second") == 1


def test_a_winograd_convolution_is_a_block_within_its_space_to_batch_region():
    y = gr.input("x", (16, 16, 16, 64))
    for name in ("first", "second"):
        y = gr.tanh(gr.nn.Conv2d(name, 64, 64, 3, rate=2)(y))
    step = gr.training_step(gr.Graph({"loss": gr.mean(y)}), optim.SGD(1))
    scene = scene_of_graph(gr.optimize(step, atrous="space-to-batch", device="cpu"))
    (region,) = [b for b in build_blocks(scene).blocks() if b.label.startswith("space-to-batch")]
    forms = [block for block in region.blocks() if "Winograd" in block.label]
    assert len(forms) == 2
    for form in forms:
        assert {"TransformWindows", "MatMul"} <= {scene.vertices[i].op for i in form.vertices()}


def test_like_blocks_share_one_layout():
    assert len(draw(scene_of_graph(layered_step(9)))["layouts"]) == len(
        draw(scene_of_graph(layered_step(5)))["layouts"]
    )


def test_a_graph_without_edges_can_be_laid_out():
    assert lay_out((), ())["boxes"] == []


def test_a_body_is_a_block():
    x = gr.input("x", (3,))
    y = gr.cond(x.sum() > 0, lambda: gr.sin(gr.exp(x)), lambda: gr.cos(-x))
    scene = scene_of_graph(gr.Graph({"y": y}))
    bodies = {
        block.label: {scene.vertices[index].op for index in block.vertices()}
        for block in build_blocks(scene).blocks()
    }
    assert {"Sin", "Exp"} <= bodies["Cond body 1"] and "Cos" in bodies["Cond body 2"]


def test_equal_programs_have_no_differences():
    assert changes(layered_step(), layered_step()) == []


@pytest.mark.parametrize("seed", range(5))
def test_one_insertion_into_a_repetitive_chain_is_one_addition(seed):
    generator = random.Random(seed)
    ops = generator.choices([gr.sin, gr.cos], k=30)
    place = generator.randrange(30)
    longer = [*ops[:place], gr.exp, *ops[place:]]
    reader = ("changed", ops[place].__name__.capitalize())
    assert changes(chain(ops), chain(longer)) == [("added", "Exp"), reader]
    assert changes(chain(longer), chain(ops)) == [reader, ("removed", "Exp")]


def test_attributes_constants_and_wiring_count_as_changes():
    x = gr.input("x", (3, 3))
    a = gr.sin(x)
    b = gr.sin(a)

    def changed(before, after):
        return [name for _, name in changes(gr.Graph({"y": before}), gr.Graph({"y": after}))]

    assert changed(nn.softmax(x, 0), nn.softmax(x, 1)) == ["Softmax"]
    assert "Mul" in changed(x * 2, x * 3)
    assert changed(a - b, b - a) == ["Sub"]


def test_summaries_count_exactly_and_leave_out_what_is_not_finite():
    summary = summarize(np.array([0, 1, 1, 4, np.nan, -np.inf], np.float32))
    assert [summary[key] for key in ("size", "zeros", "nan", "inf")] == [6, 1, 1, 1]
    assert (summary["min"], summary["max"], summary["mean"]) == (0, 4, 1.5)
    assert {i: n for i, n in enumerate(summary["counts"]) if n} == {0: 1, 6: 2, 23: 1}

    large = np.zeros(100_000)
    large[[7, 9]] = np.nan, 5
    assert (summarize(large)["nan"], summarize(large)["max"]) == (1, 5)


@pytest.mark.parametrize("values", [[True], [7, 7], [-1e308, 1e308], [5e-324], [2**63 - 1, 0]])
def test_summaries_of_extreme_values_are_finite(values):
    summary = summarize(np.array(values))
    assert sum(summary.pop("counts")) == len(values)
    assert np.isfinite(list(summary.values())).all()
