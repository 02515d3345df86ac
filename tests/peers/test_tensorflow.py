"""Each `nn` function against real TensorFlow, in value and gradient, over a grid of attributes.

Ours runs twice: compiled for the fed shapes, and exported with dynamic batch and image sizes.
"""

import numpy as np
import pytest

import gradir as gr
from gradir import nn
from tests.peers.tensorflow_cases import CASES, grid, namesake, tf
from tests.support.checks import assert_all_close, run_exported

RUNS = [(case, nchw) for case in CASES for nchw in [False, True][: 2 if case.images else 1]]


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def cotangent(shape, index):
    return np.random.default_rng(index).normal(size=tuple(shape)).astype("float32")


def is_float(array):
    return isinstance(array, np.ndarray) and array.dtype.kind == "f"


def from_tensorflow(case):
    arguments = [tf.constant(a) if isinstance(a, np.ndarray) else a for a in case.arrays]
    watched = {f"dx{i}": arguments[i] for i, a in enumerate(case.arrays) if is_float(a)}
    with tf.GradientTape() as tape:
        tape.watch(watched)
        ys = as_list((case.reference or namesake(case.name))(*arguments, **case.options))
        floats = [y for y in ys[: case.differentiated] if y.dtype.is_floating]
        objective = [tf.reduce_sum(y * cotangent(y.shape, i)) for i, y in enumerate(floats)]
    found = tape.gradient(objective, watched, unconnected_gradients="zero") if watched else {}
    found |= {f"y{i}": y for i, y in enumerate(ys)}
    return {name: tf.convert_to_tensor(value).numpy() for name, value in found.items()}


def options_for_nchw(options, ndim):
    moved = dict(options, data_format={3: "NCW", 4: "NCHW", 5: "NCDHW"}[ndim])
    for key in ["strides", "ksize", "padding", "output_shape"]:
        if isinstance(value := options.get(key), list | tuple) and len(value) == 4:
            moved[key] = [value[axis] for axis in (0, 3, 1, 2)]
    return moved


def our_graph(case, nchw, expected):
    inputs, arguments = {}, []
    for i, array in enumerate(case.arrays):
        if isinstance(array, np.ndarray):
            free = range(array.ndim - 1) if i < case.images else case.free if i == 0 else ()
            shape = [f"size_{a}" if a in free else n for a, n in enumerate(array.shape)]
            array = inputs[f"x{i}"] = gr.input(f"x{i}", shape, array.dtype)
        arguments.append(gr.moveaxis(array, -1, 1) if nchw and i < case.images else array)
    options = options_for_nchw(case.options, case.arrays[0].ndim) if nchw else case.options
    ys = as_list(getattr(nn, case.name)(*arguments, **options))
    ys = [gr.moveaxis(y, 1, -1) if nchw and y.ndim > 1 else y for y in ys]
    outputs = {f"y{i}": y for i, y in enumerate(ys)}
    xs = {name: inputs[name[1:]] for name in expected if name.startswith("d")}
    if xs:
        floats = [y for y in ys[: case.differentiated] if y.type.is_float]
        weights = [cotangent(expected[f"y{i}"].shape, i).reshape(-1) for i in range(len(floats))]
        objective = sum(gr.sum(y.reshape(w.size) * w) for y, w in zip(floats, weights, strict=True))
        outputs |= zip(xs, gr.gradients(objective, xs.values(), unconnected="zero"), strict=True)
    return gr.Graph(outputs, inputs=inputs.values())


def label(run):
    case, nchw = run
    options = [f"{k}={v}" for k, v in case.options.items() if not isinstance(v, np.ndarray)]
    return " ".join([case.name, *options, "NCHW" * nchw]).strip()


@pytest.mark.parametrize("run", RUNS, ids=label)
def test_value_and_gradient(run):
    case, nchw = run
    expected = from_tensorflow(case)
    if case.name == "fused_batch_norm":  # TensorFlow gives the statistics no gradients
        expected = {k: v for k, v in expected.items() if k not in ("dx3", "dx4")}
    graph = our_graph(case, nchw, expected)
    feeds = {f"x{i}": a for i, a in enumerate(case.arrays) if isinstance(a, np.ndarray)}
    assert_all_close(gr.compile(graph, device="cpu", threads=1).run(feeds), expected, 2e-5)
    assert_all_close(run_exported(graph, feeds), expected, 2e-5)


@pytest.mark.parametrize(
    "options", grid(rate=[0.1, 0.6], noise_shape=[None, [None, 1, 50]]), ids=str
)
def test_dropout_has_the_same_distribution(options):
    x = np.ones((400, 3, 50), "float32")
    theirs = tf.nn.dropout(x, **options, seed=0).numpy()
    ours = gr.compile(gr.Graph({"y": nn.dropout(x, **options)})).run()["y"]
    np.testing.assert_allclose(np.unique(ours), np.unique(theirs), rtol=1e-6)
    assert abs(np.mean(ours == 0) - np.mean(theirs == 0)) < 0.025
    assert (ours[:, 0] == ours[:, 1]).all() == (theirs[:, 0] == theirs[:, 1]).all()


def test_every_function_is_compared():
    functions = {name for name in nn.__all__ if name.islower() and callable(getattr(nn, name))}
    without_counterpart = {"downsample"}
    assert functions - {case.name for case in CASES} - without_counterpart == {"dropout"}
