"""Graphs that reach each path of the lowering for CUDA. They run emulated, and on a GPU."""

import numpy as np

import gradir as gr
from gradir import models, nn, optim
from gradir.ops.convolution import Conv
from gradir.ops.gather import ScatterAdd
from gradir.ops.products import MatMul
from gradir.ops.window import Window
from tests.support.checks import assert_close
from tests.support.table import (
    SIZES,
    Operand,
    Row,
    all_rows,
    bfloat16_rows,
    computed_in,
    integers,
    sized,
    value_graph,
)


def convolution(name, x, filters, kernel, stride=1, rate=1, pads=(0, 0), groups=1):
    axes = len(x) - 2
    window = Window((kernel,) * axes, (stride,) * axes, (rate,) * axes, (pads,) * axes)
    return Row(name, Conv(window, groups), x, (filters, x[1] // groups, *window.kernel))


def attention(name, q, k=None, **options):
    return Row(name, lambda *qkv: nn.attention(*qkv, **options), q, k or q, k or q)


def left_padding(batch, length):
    """The first keys are hidden: in the last sequence, more than one of cuDNN's tiles."""
    hidden = np.linspace(0, 0.6 * length, batch)[:, None]
    return (np.arange(length) >= hidden)[:, None, None]


LIBRARY_ROWS = [
    convolution("3x3", (2, 16, 9, 10), 24, 3, pads=(1, 1)),
    convolution("first layer", (2, 3, 18, 17), 16, 7, stride=2, pads=(3, 3)),
    convolution("odd channels, uneven pads", (2, 5, 10, 8), 7, 3, stride=2, pads=(0, 1)),
    convolution("unread padding", (2, 8, 10, 8), 8, 3, stride=2, pads=(1, 0)),
    convolution("cropping", (2, 8, 9, 10), 8, 2, pads=(-1, 3)),
    convolution("atrous", (2, 8, 11, 12), 16, 3, rate=4, pads=(4, 4)),
    convolution("strided and atrous", (2, 8, 11, 12), 8, 3, stride=2, rate=2, pads=(2, 2)),
    convolution("strided 1x1", (3, 16, 7, 8), 8, 1, stride=2),
    convolution("grouped", (2, 6, 7, 8), 4, 3, pads=(1, 1), groups=2),
    convolution("depthwise", (2, 16, 9, 10), 16, 3, stride=2, pads=(1, 1), groups=16),
    convolution("depth multiplier", (2, 3, 7, 8), 6, 3, rate=2, pads=(2, 2), groups=3),
    convolution("one axis", (2, 8, 13), 4, 3, stride=2, pads=(2, 0)),
    convolution("three axes", (2, 4, 5, 6, 4), 8, 3, pads=(1, 1)),
    attention("causal attention", (2, 3, 37, 16), causal=True),
    attention("attention without heads", (3, 7, 8), (3, 10, 8)),
    attention("shared keys", (2, 2, 3, 9, 8), (2, 1, 1, 12, 8)),
    attention("masked attention", (2, 2, 256, 16), mask=left_padding(2, 256)),
    attention("masked attention, odd keys", (3, 1, 9, 8), (3, 1, 13, 8), mask=left_padding(3, 13)),
    Row("transposed batches", MatMul(True, True), (3, 5, 4), (2, 1, 6, 5)),
    Row("embedding", lambda table, ids: table[ids], (50, 24), integers(-3, 8, 4, 90)),
    Row("gather", lambda x, i: gr.take(x, i, 1), (3, 9, 5), integers(0, 9, 40)),
    Row("scatter", ScatterAdd(1, 6), Operand((3, 70, 5)), integers(-6, 5, 3, 70, 5)),
]


def moments(x):
    """Sums down the columns, a total and a stored element, all from one pass."""
    y = gr.tanh(x)
    return y + y.sum(-2, keepdims=True) / 9 + (y * y).max(-2, keepdims=True) + y.mean()


SCHEDULE_ROWS = [
    Row("several vectors for each thread", lambda x, b: x * b, (2111, 800), (800,)),
    Row("vectors across odd rows", lambda x, b: x * b, (232, 21), (21,)),
    Row("an odd size", lambda x: x * x.mean(), (71, 73)),
    Row("tiled transposition", lambda x: gr.transpose(x, (2, 0, 1)) * 3, (3, 24, 70)),
    Row("tiled transposition in a batch", lambda x: gr.swapaxes(x, 1, 2) * x.max(), (2, 72, 33)),
    Row("unaligned vectors", lambda x: gr.pad(x[1:, 3:] * 2, [(2, 0), (4, 3)]), (70, 68)),
    Row("short rows", nn.log_softmax, (301, 24)),
    Row("rows of several warps", lambda x, g: nn.softmax(x) * g + x.mean(), (11, 776), (776,)),
    Row("long odd rows", nn.log_softmax, (3, 2503)),
    Row("layer norm", lambda x, g, b: nn.layer_norm(x, g, b), (70, 96), (96,), (96,)),
    Row("narrow columns", moments, (2803, 24)),
    Row("wide columns", moments, (45, 584)),
    Row("odd columns in groups", moments, (3, 250, 7)),
    Row("pooling", lambda x: nn.max_pool(x, 3, 2, "SAME"), (2, 23, 24, 16)),
]
"""Large enough for vectors, and with sizes that leave threads past the end."""

FLOATS = {"float32": 5e-5, "float16": 1e-2, "bfloat16": 6e-2}
"""With the tolerance of each. Portable kernels round to a half type in more places."""


def table_rows(dtype):
    return all_rows() if dtype == "float32" else bfloat16_rows()


def row_case(row, dtype):
    graph = value_graph(row) if dtype == "float32" else computed_in(dtype, row)
    return sized(graph, SIZES[1]), row.feeds("float32", SIZES[1], np.random.default_rng(0))


def run_portable(graph, feeds):
    """The outputs and the next state, on the CPU."""
    session = gr.compile(graph, device="cpu", kernels="portable", forms="direct", threads=1)
    return run_once(session, feeds)


def run_once(session, feeds):
    outputs, state = session.run(feeds), session.state
    return outputs | {f"{name}.next": state[name] for name in session.graph.updates}


def assert_portable_values(found, graph, feeds, dtype, label):
    for name, expected in run_portable(graph, feeds).items():
        assert_close(found[name], expected, FLOATS[dtype], f"{label}: {name}")


def _images(make, *shape):
    def build():
        x = gr.input("x", shape)
        y = make()(x, training=True)
        return gr.concatenate(y, -1) if isinstance(y, tuple) else y

    return build


def _encoder():
    tokens = gr.input("x", (4, 12), "int64")
    model = models.TransformerEncoder(layers=1, width=16, heads=2, vocabulary=9)
    return model(tokens, training=True, mask=tokens > 0)


MODELS = {
    "resnet": _images(lambda: models.ResNet(blocks=[1, 1], widths=[8, 16]), 4, 12, 12, 3),
    "revnet": _images(lambda: models.RevNet(units=[2], widths=[16]), 4, 8, 8, 3),
    "segnet": _images(lambda: models.SegNetBasic(width=4, kernel_size=3), 4, 32, 32, 3),
    "ssd": _images(
        lambda: models.SSD300(classes=3, width=2, size=32, box_sizes=(10, 18, 26, 34)), 2, 32, 32, 3
    ),
    "dilated": _images(lambda: models.DenseDilatedStack(channels=24, rates=[1, 4]), 2, 9, 10, 24),
    "deeplab": _images(
        lambda: models.DeepLabV3(depth=18, width=2, rates=[2], classes=3), 4, 33, 33, 3
    ),
    "mobilenet": _images(
        lambda: models.MobileNetV2(width_multiplier=0.05, classes=3), 4, 64, 64, 3
    ),
    "transformer": _encoder,
}


def model_case(name, dtype, memory="store"):
    """A step of plain SGD, whose change to the parameters is the gradient."""
    y, rng = MODELS[name](), np.random.default_rng(0)
    labels = rng.integers(int(y.shape[-1]), size=y.shape[:-1])
    loss = nn.sparse_softmax_cross_entropy_with_logits(labels, y).mean()
    scale = {"loss_scale": 256.0} if dtype == "float16" else {}
    step = gr.training_step(
        gr.Graph({"loss": loss}), optim.SGD(1), precision=dtype, memory=memory, **scale
    )
    x = step.inputs["x"]
    data = rng.normal(size=x.shape) if x.type.is_float else rng.integers(9, size=x.shape)
    return step, {"x": data.astype(x.dtype)}


def assert_trains_as_portable(found, name, dtype):
    """In a half type, the gradient is about as close to float32's as the portable path's is."""
    step, feeds = model_case(name, dtype)
    portable = run_portable(step, feeds)
    exact = portable if dtype == "float32" else run_portable(*model_case(name, "float32"))

    def gradient(results):
        return np.concatenate(
            [(step.state[k] - results[f"{k}.next"]).ravel() for k in step.parameters]
        )

    def error(results):
        return np.linalg.norm(gradient(results) - gradient(exact)) / np.linalg.norm(gradient(exact))

    if dtype == "float32":
        assert_close(found["loss"], exact["loss"], FLOATS[dtype])
        assert error(found) < 1e-3
    else:  # rounding flips a share of the gates, which moves the gradient by the root of that share
        assert_close(found["loss"], exact["loss"], 3 * FLOATS[dtype])
        assert error(found) < 1.5 * error(portable) + 2 * FLOATS[dtype] ** 0.5
