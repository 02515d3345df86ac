"""Loops that torch.jit.script wrote give PyTorch's values and gradients."""

import pytest
import torch

import gradir as gr
from tests.peers.scripted_loops import COUNTED, STOPPING
from tests.support.checks import assert_close

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("kind", COUNTED + STOPPING)
def test_values_and_gradients(kind, is_dynamic, tmp_path):
    torch.manual_seed(0)
    model, path = kind(), tmp_path / "loop.onnx"
    axes = {"x": {0: "batch", 1: "time"} if is_dynamic else {}}
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": axes}
    torch.onnx.export(torch.jit.script(model), (torch.randn(2, 5, 3),), path, dynamo=False, **names)

    graph = gr.load(path)
    assert ("While" in {node.op.kind for node in graph.nodes}) == (kind in STOPPING)
    y, wrt = graph.outputs["y"], [graph.inputs["x"], graph.parameters["recur.bias"]]
    dx, db = gr.gradients(gr.sin(y), wrt)
    session = gr.compile(gr.Graph({"y": y, "dx": dx, "db": db}))
    for shape in [(3, 8, 3), (1, 2, 3)] if is_dynamic else [(2, 5, 3)]:
        x = torch.randn(shape, requires_grad=True)
        expected = [y := model(x), *torch.autograd.grad(y.sin().sum(), [x, model.recur.bias])]
        for found, wanted in zip(session.run({"x": x.detach()}).values(), expected, strict=True):
            assert_close(found, wanted.detach(), 1e-4)
