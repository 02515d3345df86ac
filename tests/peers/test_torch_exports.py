"""Files from both of PyTorch's exporters give PyTorch's gradients, at other sizes too."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import gradir as gr
from gradir.onnx import Opaque
from gradir.passes.attention import recognize_attention
from tests.support.checks import assert_close

pytestmark = pytest.mark.filterwarnings("ignore")


def convolution(inputs, outputs, kernel=3, stride=1, groups=1, activation=nn.ReLU):
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), activation())


class Residual(nn.Module):
    def __init__(self, *layers, shortcut=None):
        super().__init__()
        self.body, self.shortcut = nn.Sequential(*layers), shortcut or nn.Identity()

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


class Excite(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.mix = nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        return x * functional.hardsigmoid(self.mix(x.mean((2, 3), keepdim=True)))


def classifier(channels, *layers):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 5))


def resnet():
    def block(inputs, outputs, stride):
        shortcut = convolution(inputs, outputs, 1, stride, activation=nn.Identity)
        last = convolution(outputs, outputs, activation=nn.Identity)
        first = convolution(inputs, outputs, 3, stride)
        return Residual(first, last, shortcut=shortcut if stride > 1 else None), nn.ReLU()

    stem = convolution(3, 8, 7, 2), nn.MaxPool2d(3, 2, 1)
    return classifier(12, *stem, *block(8, 8, 1), *block(8, 12, 2))


def mobilenet():
    def inverted(inputs, outputs, stride, activation):
        return (
            convolution(inputs, 16, 1, activation=activation),
            convolution(16, 16, 3, stride, 16, activation),
            Excite(16),
            convolution(16, outputs, 1, activation=nn.Identity),
        )

    stem = convolution(3, 8, 3, 2, activation=nn.Hardswish)
    blocks = Residual(*inverted(8, 8, 1, nn.ReLU6)), *inverted(8, 12, 2, nn.Hardswish)
    return classifier(12, stem, *blocks, nn.Dropout(0.2))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([convolution(3, 4), convolution(4, 6), convolution(6, 8)])
        self.widen = nn.ConvTranspose2d(8, 6, 2, 2)
        self.up = nn.Sequential(nn.Conv2d(12, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU())
        self.head = nn.Conv2d(8, 2, 3, padding=1, padding_mode="reflect")

    def forward(self, x):
        first = self.down[0](x)
        second = self.down[1](functional.max_pool2d(first, 2))
        third = self.down[2](functional.avg_pool2d(second, 2))
        y = self.up(torch.cat([self.widen(third), second], 1))
        y = functional.interpolate(y, scale_factor=2, mode="bilinear")
        return self.head(torch.cat([y, first], 1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 5, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(10, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions = nn.Embedding(32, 12)
        layer = nn.TransformerEncoderLayer(12, 3, 20, activation="gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(12, 4)

    def forward(self, x):
        steps = torch.arange(x.shape[1])
        y = self.encoder(x + self.positions(steps), steps[:, None] < steps, is_causal=False)
        return self.head(y).log_softmax(-1)


MODELS = {
    "resnet": (resnet, (3, 20, 24)),
    "mobilenet": (mobilenet, (3, 14, 18)),
    "unet": (UNet, (3, 12, 16)),
    "lstm": (Recurrent, (7, 6)),
    "transformer": (Transformer, (7, 12)),
}


def randomized(model):
    """Fresh norms are all ones and zeros, which would hide a swapped operand."""
    with torch.no_grad():
        for name, value in model.state_dict().items():
            if value.is_floating_point():
                value += torch.rand_like(value) if "var" in name else torch.randn_like(value) * 0.1
    return model.eval()


@pytest.mark.parametrize("dynamo", [False, True], ids=["script", "dynamo"])
@pytest.mark.parametrize("name", MODELS)
def test_gradients_match(name, dynamo, tmp_path):
    torch.manual_seed(0)
    build, shape = MODELS[name]
    model, path = randomized(build()), tmp_path / "model.onnx"
    # Folding would merge batch norms into convolutions, and leave no weights to compare.
    if dynamo:
        options = {"dynamic_shapes": ({0: "batch"},), "optimize": False}
    else:
        options = {"dynamic_axes": {"x": {0: "batch"}}, "do_constant_folding": False}
    example = (torch.randn(2, *shape),)
    torch.onnx.export(model, example, path, input_names=["x"], dynamo=dynamo, **options)

    graph = gr.load(path)
    assert not any(isinstance(node.op, Opaque) for node in graph.nodes)
    assert graph.parameters.keys() == dict(model.named_parameters()).keys()
    graph = recognize_attention(graph)
    whole = [node.op.kind for node in graph.nodes].count("Attention")
    assert whole == (2 if name == "transformer" else 0)
    (y,), xs = graph.outputs.values(), {**graph.inputs, **graph.parameters}
    weights = gr.sin(gr.arange(y.size).astype("float32")).reshape(y.shape)
    found = gr.gradients(y, xs.values(), weights)
    outputs = {f"d {key}": dx for key, dx in zip(xs, found, strict=True)}
    session = gr.compile(gr.Graph({"y": y, "weights": weights, **outputs}))

    for batch in 1, 5:
        exact, x = copy.deepcopy(model).double(), torch.randn(batch, *shape)
        results = session.run({"x": x.numpy()})
        x = x.double().requires_grad_()
        expected = exact(x)
        expected.backward(torch.from_numpy(results["weights"]).double())
        assert_close(results["y"], expected.detach(), 1e-4)
        for key, tensor in {"x": x, **dict(exact.named_parameters())}.items():
            assert np.abs(tensor.grad.numpy()).max() > 1e-6, key
            assert_close(results[f"d {key}"], tensor.grad, 1e-4, key)
