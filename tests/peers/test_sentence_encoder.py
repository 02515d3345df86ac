"""MiniLM as it is published, and as onnxruntime's tools rewrite it, tuned by the example."""

import importlib
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.optimizer import optimize_model
from tokenizers import Tokenizer

import gradir as gr
from tests.support.checks import assert_close
from tests.support.onnx_models import run_in_onnxruntime

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
EXAMPLES = Path(__file__).parents[2] / "examples"
PAIRS = EXAMPLES / "help_desk.tsv"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("contrastive")


@pytest.fixture
def tokenizer():
    return hf_hub_download(REPOSITORY, "tokenizer.json")


@pytest.fixture
def data(example, tokenizer):
    return example.read_pairs(PAIRS, Tokenizer.from_file(tokenizer))


def variant(name, folder):
    if name in ("plain", "int8"):
        return hf_hub_download(REPOSITORY, f"onnx/model{'_quantized' * (name == 'int8')}.onnx")
    plain, path = variant("plain", folder), str(folder / f"{name}.onnx")
    if name == "optimised":
        optimize_model(plain, "bert", num_heads=12, hidden_size=384).save_model_to_file(path)
    elif name == "float16":
        onnx.save(convert_float_to_float16(onnx.load(plain), keep_io_types=True), path)
    else:
        quantizer = MatMulNBitsQuantizer(onnx.load(plain), block_size=32)
        quantizer.process()
        quantizer.model.save_model_to_file(path)
    return path


def loss_in_onnxruntime(path, data, temperature):
    vectors = []
    for side in ("question", "answer"):
        ids, mask = data[f"{side}_ids"], data[f"{side}_mask"]
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        total = (run_in_onnxruntime(path, feeds)["last_hidden_state"] * mask[..., None]).sum(1)
        vectors.append(total / np.linalg.norm(total, axis=1, keepdims=True))
    scores = vectors[0] @ vectors[1].T / temperature
    return np.mean(np.log(np.exp(scores).sum(1)) - scores.diagonal())


@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("plain", "", 1e-3),
        ("optimised", "", 1e-3),
        ("float16", "", 1e-2),
        ("int8", "--lora 4 --lr 1e-3", 5e-2),  # a code that rounds the other way changes the rest
        ("4-bit", "--lora 4 --lr 1e-3", 1e-3),
    ],
)
def test_the_example_lowers_the_loss_that_onnxruntime_measures(
    name, options, tolerance, example, tokenizer, data, tmp_path, monkeypatch, capsys
):
    assert data["question_ids"].shape[1] < data["answer_ids"].shape[1]
    path, tuned = variant(name, tmp_path), str(tmp_path / "tuned.onnx")
    arguments = [path, tokenizer, str(PAIRS), "-o", tuned, *options.split()]
    monkeypatch.setattr(sys, "argv", ["contrastive.py", *arguments])
    with warnings.catch_warnings(record=True, action="default") as said:
        example.main()
    assert any("straight-through" in str(w.message) for w in said) == (name == "int8")
    before, after = (loss_in_onnxruntime(p, data, example.TEMPERATURE) for p in (path, tuned))
    first = re.search(r"loss (\S+)", "".join(capsys.readouterr()))[1]
    assert float(first) == pytest.approx(before, rel=tolerance)
    assert after < before / 2


def test_the_optimised_file_has_the_plain_ones_gradients(example, data, tmp_path):
    def gradients(name):
        encoder = gr.load(variant(name, tmp_path))
        found = gr.gradients(example.contrastive_loss(encoder), list(encoder.parameters.values()))
        graph = gr.Graph(dict(zip([f"d {k}" for k in encoder.parameters], found, strict=True)))
        values = gr.compile(graph, kernels="portable").run({k: x[:6] for k, x in data.items()})
        return [(encoder.state[k], values[f"d {k}"]) for k in encoder.parameters]

    plain = {value.tobytes(): gradient for value, gradient in gradients("plain")}
    largest = max(np.abs(gradient).max() for gradient in plain.values())
    for value, gradient in gradients("optimised"):
        parts = 1 if value.tobytes() in plain else 3  # queries, keys and values are packed
        for part, found in zip(
            np.split(value, parts, -1), np.split(gradient, parts, -1), strict=True
        ):
            expected = plain.pop(part.tobytes())
            if np.abs(expected).max() > 1e-5 * largest:  # a key's bias has only rounding errors
                assert_close(found, expected, 1e-4)
    assert not plain
