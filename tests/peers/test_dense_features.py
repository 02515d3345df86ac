"""The example that dilates a pretrained ResNet. The export stays in pytest's cache."""

import importlib

import numpy as np
import onnx
import pytest

import gradir as gr
from examples.pretrained import prepare
from gradir.ops.blocking import Reblock
from tests.support.finetuning import assert_same, normal, run
from tests.support.onnx_models import run_in_onnxruntime
from tests.support.processes import ROOT

pytestmark = pytest.mark.filterwarnings("error:.*no longer fit")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("dense_features")


@pytest.fixture
def resnet(request):
    return prepare("resnet-18", request.config.cache.mkdir("pretrained"))


def test_the_dense_backbone_learns_to_find_digits(example, resnet, tmp_path):
    error, score = example.main([str(resnet), str(tmp_path / "segmenter.onnx")])
    assert error < 1e-4
    assert score > 0.5  # marking every pixel gives 0.3
    nodes = onnx.load(tmp_path / "segmenter.onnx").graph.node
    rates = {tuple(a.ints) for node in nodes for a in node.attribute if a.name == "dilations"}
    assert rates == {(1, 1), (2, 2), (4, 4)}
    segmenter = gr.load(tmp_path / "segmenter.onnx")
    feeds = {name: normal(3, 3, 64, 64) for name in segmenter.inputs}
    assert_same(run_in_onnxruntime(str(tmp_path / "segmenter.onnx"), feeds), run(segmenter, feeds))


def test_space_to_batch_trains_as_dilated_convolutions_do(example, resnet):
    model = example.segmenter(example.backbones(resnet)[1])
    step, (image,) = example.training_step(model), model.inputs
    blocked = gr.optimize(step, device="cpu", atrous="space-to-batch", sizes={"batch": 2})
    assert any(isinstance(node.op, Reblock) for node in blocked.nodes)
    masks = np.random.default_rng(0).integers(0, 2, (4, 1, 1)) * np.ones((64, 64), "int64")
    feeds = {image: normal(4, 3, 64, 64), "masks": masks}
    losses = []
    for atrous, kernels in (("space-to-batch", "auto"), ("dilated", "portable")):
        session = gr.compile(step, atrous=atrous, kernels=kernels)
        losses.append([session.run(feeds)["loss"] for _ in range(3)])
    np.testing.assert_allclose(*losses, rtol=1e-3)
    assert losses[0][-1] < losses[0][0]
