"""Atrous convolution, its space-to-batch form, and the way back."""

import itertools

import numpy as np
import pytest

import gradir as gr
from gradir import nn, ops
from gradir.ir import evaluate
from gradir.onnx import export
from gradir.ops.blocking import Reblock
from gradir.ops.convolution import Convolution
from gradir.ops.normalization import batch_norm, layer_norm
from gradir.passes import fold_atrous, fuse_atrous, simplify
from tests.support.checks import (
    assert_all_close,
    assert_close,
    assert_gradients_match_differences,
    run_exported,
    with_gradients,
)


def kinds(graph):
    return [node.op.kind for node in graph.nodes]


def dilated(graph):
    return [n for n in graph.nodes if isinstance(n.op, Convolution) and n.op.window.is_dilated]


def exported_dilations(graph):
    nodes = [n for n in export(graph).model.graph.node if n.op_type.startswith("Conv")]
    return {d for n in nodes for a in n.attribute if a.name == "dilations" for d in a.ints}


def by_definition(x, w, padding):
    """A plain convolution in loops, with none of the product's geometry."""
    kh, kw = w.shape[:2]
    if padding == "SAME":
        x = np.pad(x, [(0, 0), ((kh - 1) // 2, kh // 2), ((kw - 1) // 2, kw // 2), (0, 0)])
    height, width = x.shape[1] - kh + 1, x.shape[2] - kw + 1
    return sum(x[:, i : i + height, j : j + width] @ w[i, j] for i, j in np.ndindex(kh, kw))


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("rate", [1, 2, 3])
@pytest.mark.parametrize("kernel", [(1, 2), (2, 3), (3, 4), (4, 1), (3, 3)])
def test_atrous_is_convolution_with_a_zero_stuffed_filter(kernel, rate, padding):
    rng = np.random.default_rng(0)
    for size in [(11, 12), (12, 13)]:
        feeds = {"x": rng.normal(size=(2, *size, 2)), "w": rng.normal(size=(*kernel, 2, 3))}
        stuffed = np.zeros((*((k - 1) * rate + 1 for k in kernel), 2, 3))
        stuffed[::rate, ::rate] = feeds["w"]
        expected = by_definition(feeds["x"], stuffed, padding)

        def build(dtype, feeds=feeds):
            x, w = (gr.input(name, value.shape, dtype) for name, value in feeds.items())
            y = nn.atrous_conv2d(x, w, rate, padding)
            return with_gradients(y, [x, w], np.random.default_rng(1))

        exact = build("float64")
        assert_close(evaluate(exact, feeds)["y"], expected, 1e-12)
        assert_gradients_match_differences(exact, feeds, rng)
        assert_all_close(evaluate(fuse_atrous(exact), feeds), evaluate(exact, feeds), 1e-12)
    single = {name: value.astype("float32") for name, value in feeds.items()}
    assert_close(run_exported(build("float32"), single)["y"], expected)


@pytest.mark.parametrize(
    ("row", "taps", "layers", "expected"),
    [([1, 2, 3], 3, 2, [8, 2, 8]), ([1, 2, 3, 4], 2, 1, [2, 4, 6, 3])],
)
def test_borders_that_a_naive_rewrite_gets_wrong(row, taps, layers, expected):
    y = x = gr.input("x", (1, 1, len(row), 1))
    for _ in range(layers):
        y = nn.atrous_conv2d(y, np.ones((1, taps, 1, 1)), 2, "SAME")
    fused = fuse_atrous(gr.Graph({"y": y}))
    assert not dilated(fused)
    found = run_exported(fused, {"x": np.float32(row).reshape(x.shape)})["y"]
    assert found.ravel().tolist() == expected


def residual_chain(shape, rates, channels=4):
    rng = np.random.default_rng(0)
    y = gr.input("x", (*shape, channels))
    for index, rate in enumerate(rates):
        w = gr.parameter(f"w{index}", rng.normal(size=(3, 3, channels, channels)) / 6)
        z = nn.atrous_conv2d(y, w, rate, "SAME") + rng.normal(size=channels)
        z = nn.relu(batch_norm(z, (0, 1, 2), None, None, 1e-3)[0])
        y = y + nn.conv2d(z, rng.normal(size=(1, 1, channels, channels)), 1, "SAME")
    return y


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("shape", [(2, 8, 12), (2, 9, 7), ("n", "h", "w")])
def test_a_chain_is_entered_and_left_once(shape, device):
    graph = gr.Graph({"y": residual_chain(shape, [2, 2, 4, 4])})
    fused = gr.optimize(graph, device=device, atrous="space-to-batch")
    assert [kinds(fused).count(kind) for kind in ("SpaceToBatch", "BatchToSpace")] == [1, 1]
    assert exported_dilations(fused) <= {1}
    assert str(gr.optimize(fused, device=device, atrous="space-to-batch")) == str(fused)


def test_the_backward_chain_is_fused_too():
    y = residual_chain((2, 8, 12), [2, 2, 2])
    step = gr.training_step(gr.Graph({"loss": gr.mean(y * y)}), gr.optim.SGD(0.1))
    fused = fuse_atrous(simplify(step))
    assert not dilated(fused)
    assert [node.op.kind for node in fused.nodes if isinstance(node.op, Reblock)] == [
        "SpaceToBatch"
    ]


def random_chain(rng, dtype):
    """A graph of values and gradients, with feeds for it."""
    channels, actual = 3, (int(rng.integers(1, 3)), *map(int, rng.integers(9, 15, 2)))
    shape = [name if rng.random() < 0.3 else n for name, n in zip("nhw", actual, strict=True)]
    feeds = {"x": rng.normal(size=(*actual, channels))}
    y = x = gr.input("x", (*shape, channels), dtype)
    xs, outside, rates = [x], [], rng.integers(1, 5, 2)

    def weight(*shape):
        name = f"w{len(xs)}"
        feeds[name] = rng.normal(size=shape) / np.sqrt(np.prod(shape[:-1]))
        xs.append(gr.input(name, shape, dtype))
        return xs[-1]

    between = [
        lambda z: z + weight(channels),
        lambda z: ops.sigmoid(z) * 2,
        lambda z: nn.relu(z) + 0.1 * z,
        lambda z: gr.log(z * z + gr.exp(z)) / 2,
        lambda z: batch_norm(z, (0, 1, 2), weight(channels), weight(channels), 1e-3)[0],
        lambda z: layer_norm(z, [3], weight(channels), None, 0.1),
        lambda z: z - z.mean((1, 2), keepdims=True) / 2,
        lambda z: nn.softmax(z) + z,
        lambda z: gr.concatenate([z[..., 1:], z[..., :1]], 3),
        lambda z: nn.conv2d(z, weight(1, 1, channels, channels), 1, "VALID") + z,
    ]
    for layer in range(rng.integers(2, 4)):
        rates = rates if rng.random() < 0.6 else rng.integers(1, 5, 1).repeat(2)
        is_valid = layer == 0 and rng.random() < 0.3
        kernel = rng.integers(1, 4 if is_valid else 5, 2) if rng.random() < 0.5 else (3, 3)
        w = weight(*map(int, kernel), channels, channels)
        z = nn.conv2d(y, w, 1, "VALID" if is_valid else "SAME", dilations=rates.tolist())
        for index in rng.integers(len(between), size=rng.integers(3)):
            z = between[index](z)
        y = y + z if not is_valid and rng.random() < 0.5 else z
        if rng.random() < 0.3:
            outside.append(gr.tanh(y[:, :1]).mean())
    graph = with_gradients(y + sum(outside), xs, rng)
    return graph, {name: value.astype(dtype) for name, value in feeds.items()}


@pytest.mark.parametrize("seed", range(16))
def test_random_chains_keep_their_values_and_gradients(seed):
    graph, feeds = random_chain(np.random.default_rng(seed), "float32")
    fused = gr.optimize(graph, device="cpu", atrous="space-to-batch")
    assert exported_dilations(fused) <= {1}
    found, expected = run_exported(fused, feeds), run_exported(graph, feeds)
    # A bias before a normalisation has a gradient of 0, of which only rounding is left.
    floor = max(np.abs(value).max() for name, value in expected.items() if name.startswith("d"))
    for name, value in expected.items():
        scale = np.abs(value).max() if name in ("y", "dx") else floor
        np.testing.assert_allclose(found[name], value, rtol=0, atol=1e-4 * scale, err_msg=name)


@pytest.mark.parametrize("seed", range(100, 112))
def test_folding_undoes_fusion(seed):
    graph, feeds = random_chain(np.random.default_rng(seed), "float64")
    fused = fuse_atrous(simplify(graph))
    folded = fold_atrous(fused)
    assert not [node for node in folded.nodes if isinstance(node.op, Reblock)]
    expected = evaluate(graph, feeds)
    for found in evaluate(fused, feeds), evaluate(folded, feeds):
        for name, value in expected.items():
            np.testing.assert_allclose(found[name], value, rtol=1e-9, atol=1e-9, err_msg=name)


@pytest.mark.parametrize("shape", [(2, 6, 4, 3), ("n", "h", "w", 3)], ids=str)
def test_a_pointwise_convolution_keeps_the_shift_of_an_even_kernels_input(shape):
    rng = np.random.default_rng(0)
    x = gr.input("x", shape, "float64")
    y = nn.conv2d(gr.sin(x), rng.normal(size=(1, 1, 3, 3)), 1, "VALID")
    ys = [nn.atrous_conv2d(z, rng.normal(size=(2, 2, 3, 3)), 2, "SAME") for z in (x, y, gr.cos(y))]
    graph, feeds = with_gradients(sum(ys), [x], rng), {"x": rng.normal(size=(2, 6, 4, 3))}
    assert_all_close(evaluate(fuse_atrous(simplify(graph)), feeds), evaluate(graph, feeds), 1e-12)


def test_a_batch_of_one_pixel_can_be_fused():
    x, w = gr.input("x", (1, 1, 1, 2)), np.ones((3, 3, 2, 2))
    y = nn.atrous_conv2d(nn.relu(nn.atrous_conv2d(x, w, 2, "SAME")), w, 2, "SAME")
    session = gr.compile(gr.Graph({"y": y}), device="cpu", atrous="space-to-batch")
    assert_close(session.run({"x": [[[[1, 2]]]]})["y"].ravel(), [6, 6])


def test_a_fused_graph_can_be_differentiated():
    rng = np.random.default_rng(0)
    x, w = gr.input("x", (1, 7, 5, 2), "float64"), rng.normal(size=(3, 3, 2, 2))
    # In the alignment padding this takes the logarithm of 0.
    y = nn.atrous_conv2d(gr.log(nn.atrous_conv2d(x, w, 2, "SAME") ** 2), w, 2, "SAME")
    fused = fuse_atrous(gr.Graph({"y": y}))
    graph = with_gradients(fused.outputs["y"], [fused.inputs["x"]], rng)
    assert_gradients_match_differences(graph, {"x": rng.normal(size=x.shape)}, rng)


def converted_from_tensorflow(size, layers):
    """Each layer is space-to-batch, a VALID convolution, a bias, and batch-to-space."""
    rng = np.random.default_rng(0)
    y = gr.input("x", (2, *size, 3))
    for _ in range(layers):
        spare = [-n % 2 for n in size]
        z = nn.space_to_batch(y, [2, 2], [[2, 2 + n] for n in spare])
        z = nn.conv2d(z, rng.normal(size=(3, 3, 3, 3)) / 4, 1, "VALID") + rng.normal(size=3)
        y = nn.relu(nn.batch_to_space(z, [2, 2], [[0, n] for n in spare]))
    return gr.Graph({"y": y}), {"x": rng.normal(size=(2, *size, 3)).astype("float32")}


@pytest.mark.parametrize("size", [(8, 6), (7, 10)])
def test_explicit_pairs_are_folded_or_fused(size):
    graph, feeds = converted_from_tensorflow(size, 3)
    folded = gr.optimize(graph, device="cpu", atrous="dilated")
    assert len(dilated(folded)) == 3
    assert not {"Pad", "Slice", "SpaceToBatch", "BatchToSpace"} & set(kinds(folded))
    fused = gr.optimize(graph, device="cpu", atrous="space-to-batch")
    assert [kinds(fused).count(kind) for kind in ("SpaceToBatch", "BatchToSpace")] == [1, 1]
    for rewritten in folded, fused:
        assert_all_close(run_exported(rewritten, feeds), run_exported(graph, feeds))


def test_blocked_images_that_are_an_output_stay_blocked():
    x = gr.input("x", (1, 4, 6, 2))
    z = nn.conv2d(nn.space_to_batch(x, [2, 2], [[0, 0]] * 2), np.ones((3, 3, 2, 2)), 1, "SAME")
    report = gr.Report()
    graph = gr.Graph({"z": z, "y": nn.batch_to_space(z, [2, 2], [[0, 0]] * 2)})
    assert not dilated(gr.optimize(graph, device="cpu", atrous="dilated", report=report))
    assert "an output reads its blocked images" in str(report)


def test_the_report_says_what_was_fused_and_why_the_rest_was_not():
    x = gr.input("x", (8, 32, 32, 128))
    w = gr.parameter("w", np.zeros((3, 3, 128, 128)))
    with gr.scope("context"):
        y = nn.atrous_conv2d(nn.relu(nn.atrous_conv2d(x, w, 2, "SAME")), w, 2, "SAME")
    y = nn.atrous_conv2d(y, gr.parameter("depthwise", np.zeros((3, 3, 1, 128))), 2, "SAME")
    y = nn.conv2d(y, w, 2, "SAME", dilations=2)
    report = gr.Report()
    assert len(dilated(gr.optimize(gr.Graph({"y": y}), device="cpu", report=report))) == 2
    for phrase in [
        "space-to-batch 2x2 #1: 2 convolution op(s)",
        "in context",
        "because the other forms need all channels in one group",
        "because it is both strided and dilated",
    ]:
        assert phrase in str(report)
    assert len(dilated(gr.optimize(gr.Graph({"y": y}), device="cuda"))) == 4


def test_convolutions_in_a_branch_are_fused():
    rng = np.random.default_rng(0)
    x, w = gr.input("x", (1, 5, 6, 2)), rng.normal(size=(3, 3, 2, 2))
    y = gr.cond(ops.sum(x) > 0, lambda: nn.atrous_conv2d(x, w, 2, "SAME"), lambda: x)
    graph = gr.Graph({"y": y})
    fused = fuse_atrous(graph)
    bodies = list(itertools.chain(*(node.op.bodies for node in fused.nodes)))
    assert bodies
    assert not any(map(dilated, bodies))
    feeds = {"x": np.abs(rng.normal(size=x.shape)).astype("float32")}
    assert_all_close(run_exported(fused, feeds), run_exported(graph, feeds))


def test_optimising_again_keeps_the_blocking_that_was_asked_for():
    y = nn.atrous_conv2d(gr.input("x", (2, 21, 19, 4)), np.ones((3, 3, 4, 4)), 2, "SAME")
    blocked = gr.optimize(gr.Graph({"y": y}), device="cuda", atrous="space-to-batch")
    assert not dilated(gr.optimize(blocked, device="cuda"))
    assert dilated(gr.optimize(blocked, device="cuda", atrous="dilated"))
