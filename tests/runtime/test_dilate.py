"""Strides that become atrous rates: the original's features lie among the denser ones."""

import numpy as np
import pytest

import gradir as gr
from gradir import models
from gradir.finetune import dilate
from gradir.ir import evaluate
from tests.support.finetuning import assert_same, normal, op_types, saved, tuned, written_back

pytestmark = pytest.mark.filterwarnings("error:.*no longer fit")
STAGES = {
    "residual": """a = Conv<strides=[2,2], pads=[1,1,1,1]>(h, w3, b) r = Relu(a)
        c = Conv<pads=[1,1,1,1]>(r, w3) s = Conv<strides=[2,2]>(h, w1) g = Add(c, s)""",
    "max pool": "g = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(h)",
    "average pool": "g = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(h)",
    "tiles": "g = MaxPool<kernel_shape=[2,2], strides=[2,2]>(h)",
    "same": 'g = Conv<strides=[2,2], auto_pad="SAME_UPPER">(h, w3)',
    "padded apart": "p = Pad(h, pads) g = Conv<strides=[2,2]>(p, w3)",
}


def network(folder, stage, size):
    text = f"""g (float[n,3,{size}] x) => (float[n,3,?,?] features, float[n,4] y) {{
        h = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w3)  {STAGES[stage]}
        d = Conv<strides=[2,2], pads=[1,1,1,1]>(g, w3) t = Tanh(d)
        features = Conv<pads=[1,1,1,1], group=3>(t, depthwise)
        pooled = GlobalAveragePool(features) flat = Flatten(pooled) y = MatMul(flat, v) }}"""
    weights = {"w3": normal(3, 3, 3, 3, scale=0.2), "w1": normal(3, 3, 1, 1), "b": normal(3)}
    weights |= {
        "depthwise": normal(3, 1, 3, 3),
        "v": normal(3, 4),
        "pads": [0, 0, 0, 0, 0, 0, 1, 1],
    }
    return saved(folder, text, **weights)


@pytest.mark.parametrize("size", ["32,40", "30,37", "h,w"])
@pytest.mark.parametrize("stage", STAGES)
def test_every_fourth_pixel_is_the_originals(stage, size, tmp_path):
    path = network(tmp_path, stage, size)
    model, feeds = gr.load(path), {"x": normal(2, 3, *((32, 40) if size == "32,40" else (30, 37)))}
    dense = dilate(model, output_stride=2)
    before, after = evaluate(model, feeds), evaluate(dense, feeds)
    np.testing.assert_allclose(after["features"][..., ::4, ::4], before["features"], atol=1e-4)
    assert_same({"y": after["y"]}, {"y": after["features"].mean((2, 3)) @ model.state["v"]})
    if (stage, size) == ("same", "h,w"):  # the padding depends on the size, and no attribute can
        with pytest.warns(UserWarning, match="written in other ops"):
            written_back(path, tuned(dense), feeds)
    elif size != "30,37":
        written = written_back(path, tuned(dense), feeds)
        assert op_types(written) == op_types(path)


def test_a_pool_over_the_whole_map_stays_global(tmp_path):
    text = """g (float[1,3,8,8] x) => (float[1,3] y) { h = Conv<strides=[2,2]>(x, w)
        d = Conv<strides=[2,2]>(h, w) p = AveragePool<kernel_shape=[2,2]>(d) y = Reshape(p, s) }"""
    path, feeds = saved(tmp_path, text, w=normal(3, 3, 1, 1), s=[1, 3]), {"x": normal(1, 3, 8, 8)}
    dense = dilate(gr.load(path), 2)
    found = evaluate(gr.Graph({"d": dense.tensor("d"), **dense.outputs}), feeds)
    assert found["d"].shape == (1, 3, 4, 4)
    np.testing.assert_allclose(found["y"], found["d"].mean((2, 3)), atol=1e-5)
    assert op_types(written_back(path, dense, feeds)) == op_types(path)


def test_a_built_model_with_channels_last():
    x = gr.input("x", (1, 16, 16, 3))
    network = models.ResNet18(width=4)
    for layer in (network.stem, *network.blocks):
        x = layer(x, training=False)
    model = gr.Graph({"features": x})
    feeds = {"x": normal(1, 16, 16, 3)}
    before, after = (evaluate(g, feeds)["features"] for g in (model, dilate(model, 2)))
    assert after.shape[1:3] == (8, 8)
    assert_same({"y": after[:, ::4, ::4]}, {"y": before})


def test_what_cannot_be_dilated_is_said(tmp_path):
    model = gr.load(network(tmp_path, "tiles", "32,40"))
    with pytest.raises(gr.OptionError, match="goes from 4 to 8"):
        dilate(model, 6)
    with pytest.warns(UserWarning, match="output stride is 8 already"):
        dilate(model, 8)
    flat = model.tensor("features").reshape(-1, 60) @ gr.parameter("dense", normal(60, 2))
    with pytest.raises(gr.GraphError, match="cannot take denser feature maps"):
        dilate(gr.Graph({"y": flat}), 4)
