"""Graphs for the viewer's tests."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import gradir as gr
from gradir import nn, optim

AWKWARD_NAMES = [
    "<img src=x onerror=alert(1)>",
    "</script><!--<script>",
    "say \"a\" or 'b'",
    "back\\N\\slash\\",
    "&lt;b&gt; $title",
    "重み שכבה 🙂",
]


def layered_step(layers=3):
    y = gr.input("x", ("batch", 4))
    for number in range(layers):
        with gr.scope(f"layer{number}"):
            y = nn.Dense("dense", 4, 4)(y)
            y = gr.tanh(nn.BatchNorm("norm", 4)(y, training=True))
    return gr.training_step(gr.Graph({"loss": gr.mean(y * y)}), optim.Adam())


def dilated_pair():
    y = gr.input("x", (1, 8, 8, 2))
    for name in ("first", "second"):
        y = nn.relu(nn.Conv2d(name, 2, 2, 3, rate=2)(y))
    return gr.training_step(gr.Graph({"loss": gr.mean(y)}), optim.SGD(0.1))


def segmenter(*, training):
    """The demo's network, but narrower."""
    y, features = gr.input("images", ("batch", 8, 8, 1)), []
    for i, rate in enumerate([1, 2, 2, 4, 4, 4]):
        y = nn.Conv2d(f"conv_{i}", 4 if i else 1, 4, 3, rate=rate, use_bias=False)(y)
        features.append(y := nn.relu(nn.BatchNorm(f"norm_{i}", 4)(y, training=training)))
    logits = nn.Dense("head", 4, 3)(y) + nn.Dense("detail", 4, 3)(features[0])
    if not training:
        return gr.Graph({"logits": logits})
    loss = nn.cross_entropy(gr.input("labels", ("batch", 8, 8), "int64"), logits)
    return gr.training_step(gr.Graph({"loss": loss}), optim.SGD(0.1))


def save_nodes(path, nodes, shape=("n", 2), outputs="y", opset=21, **weights):
    """A file as another program writes it, with the input x."""
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
    ys = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    stored = [numpy_helper.from_array(np.asarray(a, "f"), name) for name, a in weights.items()]
    graph = helper.make_graph(nodes, "g", [x], ys, stored)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), path)
    return path


def save_residual_network(path, blocks=16, shape=("n", 3, "height", "width")):
    """As in the older model zoos: no scopes, and only the weights have telling names."""
    nodes, weights, generator = [], {}, np.random.default_rng(0)

    def add(op, *inputs, **attributes):
        number = len(nodes)
        nodes.append(helper.make_node(op, inputs, [f"r{number}"], f"n{number}", **attributes))
        return f"r{number}"

    def weight(name, *shape):
        weights[name] = generator.uniform(0.1, 0.3, shape)
        return name

    def convolve(name, x, channels, size, **attributes):
        y = add("Conv", x, weight(f"{name}_w", 4, channels, size, size), **attributes)
        statistics = [weight(f"{name}_bn_{role}", 4) for role in ("s", "b", "mean", "var")]
        return add("BatchNormalization", y, *statistics)

    y = add("Relu", convolve("stem", "x", 3, 7, strides=[2, 2]))
    for number in range(blocks):
        inner = add("Relu", convolve(f"res{number}_a", y, 4, 3, pads=[2] * 4, dilations=[2, 2]))
        y = add("Relu", add("Add", y, convolve(f"res{number}_b", inner, 4, 1)))
    y = add("Flatten", add("GlobalAveragePool", y))
    add("Gemm", y, weight("fc_w", 100, 4), weight("fc_b", 100), transB=1)
    nodes[-1].output[0] = "y"
    return save_nodes(path, nodes, shape, **weights)


def awkward_graph():
    """Each name is that of an input, and without its slashes that of a scope."""
    outputs = {}
    for number, name in enumerate(AWKWARD_NAMES):
        x = gr.input(name, (2,))
        with gr.scope(name.replace("/", "")):
            outputs[f"y{number}"] = gr.sin(gr.cos(x))
    return gr.Graph(outputs)


def chain(ops, factor=2.0):
    y = gr.input("x", (3,)) * gr.parameter("w", np.full(3, factor))
    for op in ops:
        y = op(y)
    return gr.Graph({"y": y})
