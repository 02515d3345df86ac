"""Grouping, comparison and measurement, without a browser."""

import random

import numpy as np
import pytest

import gradir as gr
from gradir import nn, optim
from gradir.ir import Role
from gradir.tools.viewer import from_graph
from gradir.tools.viewer.captions import caption_of
from gradir.tools.viewer.diff import compare
from gradir.tools.viewer.drawing import draw
from gradir.tools.viewer.grouping import build_blocks
from gradir.tools.viewer.layout import lay_out
from gradir.tools.viewer.measuring import summarize
from gradir.tools.viewer.scene import Kind
from tests.support.viewed import chain, layered_step


def scene_of_graph(graph):
    return from_graph.scene_of_graph(graph, {"batch": 1})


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


def overview(graph):
    scene = scene_of_graph(graph)
    captions = [caption_of(scene, child) for child in build_blocks(scene).children]
    return {caption.title: caption for caption in captions}


def test_a_scope_around_the_whole_model_gives_way_to_its_layers():
    x, labels = gr.input("x", ("batch", 8, 8, 3)), gr.input("labels", ("batch",), "int64")
    loss = nn.cross_entropy(labels, gr.models.ResNet20("net")(x, training=True))
    titles = overview(gr.training_step(gr.Graph({"loss": loss}), optim.SGD(1)))
    assert "cross_entropy" in titles and "net" not in titles
    assert sum(title.startswith("net/") for title in titles) > 3


def test_a_winograd_convolution_keeps_its_caption_and_gets_a_badge():
    y = gr.input("x", (16, 16, 16, 64))
    for name in ("first", "second"):
        y = gr.tanh(gr.nn.Conv2d(name, 64, 64, 3, rate=2)(y))
    step = gr.training_step(gr.Graph({"loss": gr.mean(y)}), optim.SGD(1))
    captions = overview(gr.optimize(step, atrous="space-to-batch", device="cpu"))
    for name in ("first", "second"):
        assert captions[name].lines[0] == "Conv 3x3, rate 2, 64 to 64"
        assert captions[name].badge == "space-to-batch, Winograd"


def test_each_kind_of_layer_says_what_it_is():
    words = nn.Embedding("words", 50, 6)(gr.input("ids", ("batch", 8, 8), "int64"))
    y = nn.Conv2d("depthwise", 6, 6, (3, 1), strides=2, groups=6)(words)
    y = nn.Conv2dTranspose("up", 6, 4, 2, strides=2, groups=2)(y)
    with gr.scope("pool"):
        y = nn.max_pool(y, 3, 2, "SAME")
    captions = overview(gr.Graph({"y": nn.Dense("head", 4, 2)(y)}))
    assert [captions[name].lines[0] for name in ("words", "depthwise", "up", "pool", "head")] == [
        "Embedding 50 x 6",
        "Conv 3x1, stride 2, depthwise, 6 to 6",
        "ConvTranspose 2x2, stride 2, 2 groups, 6 to 4",
        "MaxPool 3x3, stride 2",
        "Dense 4 to 2",
    ]


@pytest.mark.parametrize("seed", range(6))
def test_any_tangle_is_grouped_into_blocks_of_a_readable_size(seed):
    generator, scopes = random.Random(seed), ["", "", "a", "b", "a/b"][: 1 + seed]
    tensors = [gr.input(f"x{number}", (2, 2)) for number in range(1 + 5 * (seed % 3))]
    for number in range(150):
        a, b = (generator.choice(tensors[-generator.choice([1, 4, 200]) :]) for _ in range(2))
        with gr.scope(generator.choice(scopes)):
            w = gr.parameter(f"w{number}", np.ones((2, 2)))
            tensors.append(generator.choice([a + b, gr.tanh(a @ w), a * b.mean()]))
    loss = gr.stack(tensors).sum()
    scene = scene_of_graph(gr.training_step(gr.Graph({"loss": loss}), optim.SGD(1, clip_norm=1)))
    root = build_blocks(scene)
    drawn = [i for i, vertex in enumerate(scene.vertices) if vertex.kind is not Kind.CONSTANT]
    assert sorted(root.vertices()) == drawn
    assert max(len(block.children) for block in root.blocks()) <= 48
    assert len({block.key for block in root.blocks()}) == len(list(root.blocks()))


def test_like_blocks_share_one_layout():
    assert len(draw(scene_of_graph(layered_step(7)))["layouts"]) == len(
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
