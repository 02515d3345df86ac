"""Per-example gradients beside PyTorch's: those of the benchmark, and of an exported model."""

import numpy as np
import pytest
import torch

import gradir as gr
from benchmarks import per_example


@pytest.mark.parametrize("name", per_example.MODELS)
def test_the_gradients_agree_with_pytorch(name):
    calls = per_example.contenders(name, batch=3, threads=1)  # raises if they differ
    assert len(calls["generated"]()) == len(calls["torch"]())


class Tagger(torch.nn.Module):
    """A little of everything: a lookup, a convolution, norms, a pool, attention and an LSTM."""

    def __init__(self):
        super().__init__()
        self.table, self.conv = torch.nn.Embedding(11, 4), torch.nn.Conv1d(4, 6, 3, groups=2)
        self.norm, self.lstm = torch.nn.GroupNorm(2, 6), torch.nn.LSTM(6, 5, batch_first=True)
        self.query = torch.nn.Linear(5, 5)

    def forward(self, tokens):
        x = self.norm(self.conv(self.table(tokens).transpose(1, 2)))
        x, _ = self.lstm(torch.nn.functional.max_pool1d(x, 2).transpose(1, 2))
        return (self.query(x) @ x.transpose(1, 2)).softmax(-1) @ x


def test_an_exported_model_of_batch_size_one_has_per_example_gradients(tmp_path):
    torch.manual_seed(0)
    module, tokens, path = Tagger(), torch.randint(11, (3, 10)), tmp_path / "model.onnx"
    names = {"input_names": ["tokens"], "output_names": ["y"]}
    torch.onnx.export(module, tokens[:1], path, dynamo=False, do_constant_folding=False, **names)
    model, weights = gr.load(path), dict(module.named_parameters())

    def gradients(tokens):
        loss = gr.sin(model({"tokens": tokens[None]})["y"] * 3)
        return {f"d{name}": gr.gradients(loss, model.parameters[name]) for name in weights}

    graph = gr.Graph(gr.vmap(gradients)(gr.input("tokens", ("batch", 10), "int64")))
    found = gr.compile(graph, threads=1).run({"tokens": tokens.numpy()})
    for index, example in enumerate(tokens):
        loss = torch.sin(module(example[None]) * 3).sum()
        for name, dw in zip(weights, torch.autograd.grad(loss, [*weights.values()]), strict=True):
            np.testing.assert_allclose(found[f"d{name}"][index], dw, atol=1e-4, err_msg=name)
