"""Space-to-batch pairs in files converted from TensorFlow, written here as tf2onnx writes them."""

from collections import Counter

import numpy as np
import pytest

import gradir as gr
from gradir.onnx import import_model
from gradir.ops.convolution import Conv
from gradir.passes.atrous.recognition import recognize_blocks
from tests.support.checks import assert_all_close, run_exported
from tests.support.onnx_models import make_model, run_in_onnxruntime

rng = np.random.default_rng(0)

BY_DEPTH = """
    padded = Pad(x, pads)
    by_channel = Transpose<perm=[3, 0, 1, 2]>(padded)
    phases = SpaceToDepth<blocksize=2>(by_channel)
    blocked = Transpose<perm=[1, 0, 2, 3]>(phases)
    convolved = Conv(blocked, w)
    swapped = Transpose<perm=[1, 0, 2, 3]>(convolved)
    whole = DepthToSpace<blocksize=2, mode="MODE">(swapped)
    cropped = Slice(whole, starts, ends, depth_axes)
    shifted = Add(cropped, bias)
    active = Relu(shifted)
    y = Transpose<perm=[1, 2, 3, 0]>(active)
"""
BY_RESHAPES = """
    padded = Pad(x, pads)
    digits = Reshape(padded, split)
    phases = Transpose<perm=[2, 4, 0, 1, 3, 5]>(digits)
    images = Reshape(phases, merged)
    blocked = Transpose<perm=[0, 3, 1, 2]>(images)
    convolved = Conv(blocked, w)
    active = Relu(convolved)
    last = Transpose<perm=[0, 2, 3, 1]>(active)
    apart = Reshape(last, unmerged)
    woven = Transpose<perm=[2, 3, 0, 4, 1, 5]>(apart)
    whole = Reshape(woven, unsplit)
    y = Slice(whole, starts, ends, axes)
"""


def two_layers(layer, batch, rates=(2, 2)):
    """On images of 7 by 10, which need alignment padding."""
    (a, b), cells = rates, [-(-n // rate) for n, rate in zip((7, 10), rates, strict=True)]
    constants = {
        "pads": [0, a, b, 0, 0, cells[0] * a - 7 + a, cells[1] * b - 10 + b, 0],
        "split": [-1, cells[0] + 2, a, cells[1] + 2, b, 3],
        "merged": [-1, cells[0] + 2, cells[1] + 2, 3],
        "unmerged": [a, b, -1, *cells, 3],
        "unsplit": [-1, cells[0] * a, cells[1] * b, 3],
        "starts": [0, 0],
        "ends": [7, 10],
        "axes": [1, 2],
        "depth_axes": [2, 3],
        "bias": rng.normal(size=(3, 1, 1, 1)),
        "w": rng.normal(size=(3, 3, 3, 3)),
    }
    names = ", ".join(constants)
    text = f"""
        g (float[{batch}, 7, 10, 3] x) => (float[{batch}, 7, 10, 3] y) {{
            h = local.Layer(x, {names})
            y = local.Layer(h, {names})
        }}
        <domain: "local", opset_import: ["": 21]> Layer (x, {names}) => (y) {{ {layer} }}
    """
    return make_model(text, domains=', "local": 1', **constants)


@pytest.mark.parametrize("batch", ["n", 1])
@pytest.mark.parametrize(
    ("layer", "rates"), [(BY_DEPTH.replace("MODE", "DCR"), (2, 2)), (BY_RESHAPES, (2, 3))]
)
def test_pairs_are_folded_or_fused(layer, rates, batch):
    model = two_layers(layer, batch, rates)
    feeds = {"x": rng.normal(size=(1 if batch == 1 else 3, 7, 10, 3)).astype("float32")}
    expected, graph = run_in_onnxruntime(model, feeds), import_model(model)

    folded = gr.optimize(graph, atrous="dilated")
    assert [n.op.window.dilations for n in folded.nodes if isinstance(n.op, Conv)] == [rates] * 2
    assert not {"Pad", "Slice", "SpaceToBatch"} & {node.op.kind for node in folded.nodes}
    assert_all_close(run_exported(folded, feeds), expected)

    fused = gr.optimize(graph, atrous="space-to-batch")
    kinds = Counter(node.op.kind for node in fused.nodes)
    assert (kinds["SpaceToBatch"], kinds["BatchToSpace"]) == (1, 1)
    assert_all_close(run_exported(fused, feeds), expected)


def test_a_chain_with_another_order_of_digits_is_left_alone():
    model = two_layers(BY_DEPTH.replace("MODE", "CRD"), "n")
    feeds = {"x": rng.normal(size=(3, 7, 10, 3)).astype("float32")}
    graph = recognize_blocks(import_model(model))
    assert "BatchToSpace" not in {node.op.kind for node in graph.nodes}
    assert_all_close(run_exported(gr.optimize(graph), feeds), run_in_onnxruntime(model, feeds))
