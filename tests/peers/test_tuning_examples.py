"""The examples that fine-tune pretrained models. The exports stay in pytest's cache."""

import csv
import json
import shlex
import subprocess

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from onnx import helper
from peft import PeftModel
from PIL import Image
from transformers import AutoModelForCausalLM, AutoTokenizer, ConvNextImageProcessorPil

import gradir as gr
from examples.pretrained import DIGIT_SIDE, REPOSITORIES, prepare
from gradir.tools.commands import main
from gradir.tools.datasets.texts import Texts
from tests.support.onnx_files import run_file
from tests.support.processes import ROOT, run_python

EXAMPLES = ROOT / "examples"


@pytest.fixture
def export(request, tmp_path, monkeypatch):
    """Enters a folder that has the examples' data, and gives a function that adds a model."""
    done = run_python(EXAMPLES / "tuning_data.py", tmp_path, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    monkeypatch.chdir(tmp_path)

    def add(name):
        file = prepare(name, request.config.cache.mkdir("pretrained"))
        (tmp_path / name).symlink_to(file.parent)
        return f"{name}/{file.name}"

    return add


def run_script(name, *arguments):
    """The shell only lists the one command, which then runs in this process."""
    listing = f'gradir() {{ echo "$*"; }}; . {shlex.quote(str(EXAMPLES / name))}'
    (line,) = subprocess.check_output(
        ["sh", "-c", listing, "sh", ".", *arguments], text=True
    ).splitlines()
    assert main(line.split()) == 0


def read_history(path):
    with open(path) as file:
        return [{name: float(value) for name, value in row.items()} for row in csv.DictReader(file)]


def test_a_resnet_gets_a_new_head_from_a_folder_of_digits(export, tmp_path):
    assert gr.load(export("resnet-18")).inputs["pixel_values"].shape[0] == 1
    run_script("new_head.sh")
    names = json.loads(
        ort.InferenceSession("digits.onnx").get_modelmeta().custom_metadata_map["class_names"]
    )
    processor = ConvNextImageProcessorPil.from_pretrained(
        "resnet-18", size={"shortest_edge": DIGIT_SIDE}
    )
    paths = sorted(tmp_path.glob("digits/val/*/*.png"))
    images = [Image.open(path).convert("RGB") for path in paths]
    pixels = processor(images, return_tensors="np")["pixel_values"]
    parts = [run_file("digits.onnx", pixel_values=part) for part in np.split(pixels, [1, 8, 100])]
    predicted = np.concatenate([logits for part in parts for logits in part.values()]).argmax(1)
    accuracy = np.mean(np.array(names)[predicted] == [path.parent.name for path in paths])
    assert len(paths) == 400 and accuracy >= 0.9
    assert read_history("digits.csv")[-1]["validation_accuracy"] == pytest.approx(
        accuracy, abs=0.003
    )


def dequantized_weights(file):
    """Each 4-bit matrix by its module, as onnxruntime's own kernel applies it to the identity."""
    model, weights = onnx.load(file), {}
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    plain = onnx.load(file.replace("_q4", ""), load_external_data=False)
    origins = {
        node.output[0]: {e.key: e.value for e in node.metadata_props} for node in plain.graph.node
    }
    for node in (node for node in model.graph.node if node.op_type == "MatMulNBits"):
        x, y = (
            helper.make_tensor_value_info(name, 1, None) for name in (node.input[0], node.output[0])
        )
        graph = helper.make_graph(
            [node], "one", [x], [y], [stored[name] for name in node.input[1:]]
        )
        alone = helper.make_model(
            graph, opset_imports=model.opset_import, ir_version=model.ir_version
        )
        size = helper.get_node_attr_value(node, "K")
        (matrix,) = ort.InferenceSession(alone.SerializeToString()).run(
            None, {x.name: np.eye(size, dtype="f")}
        )
        module = json.loads(origins[y.name]["pkg.torch.onnx.name_scopes"].replace("'", '"'))[-2]
        weights[f"{module}.weight"] = torch.from_numpy(matrix.T.copy())
    return weights


def load_base(name, file):
    model = AutoModelForCausalLM.from_pretrained(REPOSITORIES[name], dtype=torch.float32)
    if "_q4" in file:
        weights = dequantized_weights(file)
        assert (
            len(weights) == 210 and not model.load_state_dict(weights, strict=False).unexpected_keys
        )
    return model


def tokenize(tokenizer, lines):
    batch = tokenizer(lines, padding=True, return_tensors="pt")
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


@pytest.mark.parametrize("name, targets", [("distilgpt2", "*c_attn*"), ("smollm2", "*[qv]_proj*")])
def test_lora_follows_pytorch_and_peft_loads_the_adapter(
    export, tmp_path, monkeypatch, name, targets
):
    file, taken, take = export(name), [], Texts.take
    monkeypatch.setattr(Texts, "take", lambda *call: taken.append(call) or take(*call))
    run_script("lora.sh", file, targets)
    history = read_history("history.csv")

    gr.finetune.save_adapter(gr.finetune.add_lora(gr.load(file), [targets], rank=8), "start")
    model = PeftModel.from_pretrained(load_base(name, file), "start", is_trainable=True).eval()
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], 1e-3)
    tokenizer = AutoTokenizer.from_pretrained(REPOSITORIES[name])
    tokenizer.pad_token = tokenizer.eos_token
    lines, held_out = (
        (tmp_path / f).read_text("utf-8").split("\n") for f in ("train.txt", "val.txt")
    )
    held_out = tokenize(tokenizer, held_out)
    for epoch, means in enumerate(history):
        losses, counts = [], []
        for rows in (rows for data, rows, e in taken if e == epoch and len(data) == len(lines)):
            batch = tokenize(tokenizer, [lines[row] for row in rows])
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            counts.append(batch["attention_mask"][:, 1:].sum().item())
        assert len(losses) == 6
        assert means["loss"] == pytest.approx(np.average(losses, weights=counts), rel=1e-4)
        with torch.no_grad():
            expected = model(**held_out).loss.item()
        assert means["validation_loss"] == pytest.approx(expected, rel=1e-4)
    assert len(history) == 2 and history[1]["validation_loss"] < history[0]["validation_loss"]

    with torch.no_grad():
        tuned = PeftModel.from_pretrained(model.unload(), "adapter").eval()(**held_out)
    assert tuned.loss.item() == pytest.approx(history[-1]["validation_loss"], rel=1e-4)
    feeds = {name: held_out[name].numpy() for name in ("input_ids", "attention_mask")}
    is_token = feeds["attention_mask"] == 1
    logits = run_file("tuned.onnx", **feeds)["logits"][is_token]
    np.testing.assert_allclose(logits, tuned.logits.numpy()[is_token], atol=5e-3)
