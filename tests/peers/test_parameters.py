"""An exported model has PyTorch's parameters, by their names, and trains as it does in PyTorch.

The exported files stay in pytest's cache.
"""

import hashlib
import inspect

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

import gradir as gr
from gradir.ir.naming import aliases, module_name, select_tensors
from tests.peers import architectures
from tests.support.checks import assert_close

pytestmark = pytest.mark.filterwarnings("ignore")

RATE = 0.3


@pytest.fixture(params=[False, True], ids=["script", "dynamo"])
def dynamo(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["trained", "fresh"])
def is_fresh(request):
    return request.param


def exported(architecture, dynamo, is_fresh, cache):
    """The model, its inputs, and the graph of its file."""
    model, inputs = architectures.build(architecture, is_fresh=is_fresh)
    sources = torch.__version__ + transformers.__version__ + inspect.getsource(architectures)
    folder = cache.mkdir(f"architectures_{hashlib.sha256(sources.encode()).hexdigest()[:12]}")
    exporter, state = "dynamo" if dynamo else "script", "fresh" if is_fresh else "trained"
    path = folder / f"{architecture.__name__}_{exporter}_{state}.onnx"
    if not path.exists():
        architectures.export(model, inputs, path, dynamo=dynamo)
    return model, inputs, gr.load(path)


def each_but(*left_out):
    cases = [case for case in architectures.ARCHITECTURES if case not in left_out]
    return pytest.mark.parametrize("architecture", cases, ids=lambda case: case.__name__)


@each_but(architectures.resnet)
def test_the_parameters_are_pytorchs(architecture, dynamo, is_fresh, cache):
    model, _, graph = exported(architecture, dynamo, is_fresh, cache)
    named = dict(model.named_parameters(remove_duplicate=False))
    found = [named[module_name(tensor)] for tensor in graph.parameters.values()]
    assert sorted(map(id, found)) == sorted(id(p) for p in model.parameters() if p.requires_grad)
    for tensor, parameter in zip(graph.parameters.values(), found, strict=True):
        assert all(named[alias] is parameter for alias in aliases(tensor) if alias in named)
        assert tensor.size == parameter.numel()
    if dynamo and architecture not in (architectures.whisper, architectures.spectrogram):
        assert not any(tensor.op.guess for tensor in graph.variables.values())


def test_a_convolution_that_took_in_its_norm_has_a_weight_and_a_bias(dynamo, is_fresh, cache):
    model, _, graph = exported(architectures.resnet, dynamo, is_fresh, cache)
    weights = {name for name, p in model.named_parameters() if p.ndim > 1}
    assert {module_name(w) for w in graph.parameters.values() if w.ndim > 1} == weights
    assert len(graph.parameters) == len(graph.variables) == 2 * len(weights)


# Exporters fold a norm into its convolution, and a temperature into its exponential.
# Those train in other coordinates.
@each_but(architectures.resnet, architectures.spectrogram)
def test_three_steps_match(architecture, dynamo, is_fresh, cache):
    model, inputs, graph = exported(architecture, dynamo, is_fresh, cache)
    start = model(*inputs).detach()
    target = start + torch.randn_like(start)
    optimizer = torch.optim.SGD(model.parameters(), RATE / start.square().mean().clamp(1).item())
    y = graph.outputs["y"]
    loss = gr.mean(gr.square(y - gr.input("target", y.shape)))
    step = gr.training_step(
        graph.replace(outputs={"y": y, "loss": loss}), gr.optim.SGD(optimizer.defaults["lr"])
    )
    session = gr.compile(step, device="cpu", threads=1, kernels="portable")
    feeds = {f"x{index}": x.numpy() for index, x in enumerate(inputs)} | {"target": target.numpy()}
    for _ in range(3):
        session.run(feeds)
        optimizer.zero_grad()
        (model(*inputs) - target).square().mean().backward()
        optimizer.step()
    change = (model(*inputs).detach() - start).numpy()
    assert_close(session.run(feeds)["y"] - start.numpy(), change, 2e-3)


@pytest.mark.parametrize("file", ["model.onnx", "model_quantized.onnx"])
def test_a_published_file_has_the_names_of_its_modules(file):
    graph = gr.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"))
    found = select_tensors("*.query.weight", graph.variables, "weight")
    expected = [f"encoder.layer.{index}.attention.self.query.weight" for index in range(6)]
    assert [module_name(graph.variables[name]) for name in found] == expected
    assert all(np.shape(graph.state[name]) == (384, 384) for name in found)
    assert not any(tensor.op.guess for tensor in graph.variables.values())
