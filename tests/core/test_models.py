import numpy as np
import pytest

import gradir as gr
from gradir import models, nn, optim, passes
from gradir.ir import evaluate
from gradir.onnx import export
from gradir.ops.convolution import Convolution
from tests.support.checks import assert_all_close
from tests.support.cuda_kernels import KERNELS, kernels_needed

IMAGES = np.random.default_rng(0).normal(size=(6, 7, 6, 3))


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (models.ResNet18, 11_173_962),
        (models.ResNet20, 272_474),
        (models.TransformerEncoder, 4 * 789_760 + 512),
    ],
)
def test_parameter_counts(make, count):
    assert sum(tensor.size for tensor in make().parameters.values()) == count


def resnet():
    model = models.ResNet(blocks=[1, 1], widths=[4, 8], classes=3)
    return gr.input("x", ("n", 7, 6, 3)), model, IMAGES


def stack():
    model = models.DenseDilatedStack(channels=3, rates=[1, 2, 4])
    x = gr.input("x", ("n", 7, 6, 3))
    return x, lambda x, training: model(x, training=training).mean((1, 2)), IMAGES


def encoder():
    model, head = models.TransformerEncoder(layers=1, width=8, vocabulary=9), nn.Dense("head", 8, 3)
    x = gr.input("x", ("n", 5), "int64")
    tokens = np.random.default_rng(0).integers(0, 9, (6, 5))
    return x, lambda x, training: head(model(x, training=training, mask=x > 0).mean(1)), tokens


@pytest.mark.parametrize("make", [resnet, stack, encoder])
def test_a_model_learns_a_batch_by_heart_with_kernels_that_cuda_has(make):
    x, model, data = make()
    labels = np.arange(6) % 3
    loss = nn.cross_entropy(gr.input("labels", ("n",), "int64"), model(x, training=True))
    step = gr.training_step(gr.Graph({"loss": loss}), optim.Adam(0.03))
    session = gr.compile(step, threads=1)
    for _ in range(80):
        session.run({"x": data, "labels": labels})
    trained = gr.Graph({"logits": model(x, training=False)}).with_state(session.state)
    assert gr.compile(trained).run({"x": data})["logits"].argmax(1).tolist() == labels.tolist()
    for_cuda = gr.optimize(step, device="cuda", sizes={"n": 6})
    assert kernels_needed(export(for_cuda, gr.ir.CUDA).model) <= KERNELS


@pytest.mark.parametrize(("options", "unchanged"), [("causal", 3), ("mask", 3), ("neither", 0)])
def test_the_encoder_does_not_see_hidden_tokens(options, unchanged):
    x = gr.input("x", ("n", "length"), "int64")
    model = models.TransformerEncoder(layers=2, width=8, vocabulary=9)
    mask = x < 7 if options == "mask" else None
    y = model(x, training=False, mask=mask, causal=options == "causal")
    a, b = gr.compile(gr.Graph({"y": y})).run({"x": [[1, 2, 3, 7, 7], [1, 2, 3, 8, 8]]})["y"]
    assert np.isclose(a, b, atol=1e-5).all(1).tolist() == [i < unchanged for i in range(5)]


def stack_with_gradients(dtype, shape):
    x = gr.input("x", shape, dtype)
    model = models.DenseDilatedStack(channels=8, dtype=dtype)
    y, sources = model(x, training=True), {"x": x, **model.parameters}
    found = gr.gradients(gr.sin(y), sources.values())
    return gr.Graph({"y": y} | {f"d{name}": d for name, d in zip(sources, found, strict=True)})


FEATURES = {"x": np.random.default_rng(0).normal(size=(2, 5, 13, 8))}
"""No rate divides this size, so every fused layer has alignment padding to keep clear."""


def test_fusing_the_dense_stack_is_exact():
    graph = stack_with_gradients("float64", ("n", "h", "w", 8))
    fused = passes.fuse_atrous(passes.simplify(graph))
    windows = [node.op.window for node in fused.nodes if isinstance(node.op, Convolution)]
    assert len(windows) == 3 * 18 and not any(window.is_dilated for window in windows)
    assert_all_close(evaluate(fused, FEATURES), evaluate(graph, FEATURES), 1e-12)


def test_the_dense_stack_runs_the_same_with_atrous_fusion_forced_and_off():
    graph = stack_with_gradients("float32", ("n", "h", "w", 8))
    forced, off = (
        gr.compile(graph, device="cpu", atrous=mode, threads=1).run(FEATURES)
        for mode in ("space-to-batch", "dilated")
    )
    assert_all_close(forced, off, 1e-4)
