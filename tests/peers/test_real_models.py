"""The onnx wheel's light models, with random weights, and a downloaded sentence encoder."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnx import numpy_helper

import gradir as gr
from gradir.tools.commands import main
from tests.support.checks import assert_all_close
from tests.support.onnx_models import run_in_onnxruntime

LIGHT = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
NAMES = "squeezenet shufflenet inception_v1 inception_v2 resnet50 densenet121 bvlc_alexnet"
SCALE_INPUTS = {"BatchNormalization": (1, 4), "Mul": (1,)}


def with_random_weights(model, rng):
    """The files hold each weight as a ConstantOfShape. The new ones keep the signal near 1."""
    graph = model.graph
    shapes = {tensor.name: tensor for tensor in graph.initializer}
    scales = {n.input[i] for n in graph.node for i in SCALE_INPUTS.get(n.op_type, ())}
    scales |= {n.input[0] for n in graph.node if n.op_type == "Unsqueeze" and n.output[0] in scales}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape, name = numpy_helper.to_array(shapes[node.input[0]]), node.output[0]
        value = rng.standard_normal(shape, "float32")
        if name in scales:
            value = np.exp(value * 0.1) * 0.9
        else:
            fan_in = value.size // next(n for n in [*shape, 1] if n > 1)
            value *= np.sqrt(1.5 / fan_in) if fan_in > 1 else 0.1
        graph.initializer.append(numpy_helper.from_array(value, name))
        graph.node.remove(node)
    if graph.node[-1].op_type == "Softmax":  # it may saturate, and then hide every error
        logits = graph.output.add()
        logits.CopyFrom(graph.output[0])
        logits.name = graph.node[-1].input[0]
    model.ir_version = 7  # from 4 on, an initializer need not be listed as an input
    return model


def reproduces_onnxruntime_and_passes_check(path, feeds, folder):
    expected = run_in_onnxruntime(str(path), feeds)
    assert all(np.isfinite(y).all() and y.std() > 0 for y in expected.values())
    assert_all_close(gr.compile(gr.load(path)).run(feeds), expected, 1e-4)
    np.savez(folder / "feeds.npz", **feeds)
    assert main(["check", str(path), "--data", str(folder / "feeds.npz")]) == 0


@pytest.mark.parametrize("name", [*NAMES.split(), "zfnet512", "vgg19"])
def test_light_model(name, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "model.onnx"
    onnx.save(with_random_weights(onnx.load(LIGHT / f"light_{name}.onnx"), rng), path)
    (image,) = gr.load(path).inputs.values()
    feeds = {image.name: rng.standard_normal(image.shape, "float32")}
    reproduces_onnxruntime_and_passes_check(path, feeds, tmp_path)
    path.unlink()


def test_minilm(tmp_path):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 20000, (3, 7))
    mask = (np.arange(7) < np.array([[7], [4], [6]])).astype("int64")
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    reproduces_onnxruntime_and_passes_check(path, feeds, tmp_path)
    assert sum(value.size for value in gr.load(path).state.values()) == 22_565_376
    assert main(["grad", path, "-o", str(tmp_path / "grad.onnx"), "--wrt", "embeddings.*"]) == 0
    gradients = run_in_onnxruntime(str(tmp_path / "grad.onnx"), feeds)
    rows = np.flatnonzero(gradients["embeddings.word_embeddings.weight_grad"].any(1))
    assert set(rows) == set(ids.ravel())
