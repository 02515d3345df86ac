"""The calls on which `nn` is compared with TensorFlow."""

import itertools
import os
from dataclasses import dataclass, field

import numpy as np
import pytest

from gradir import nn

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
tf = pytest.importorskip("tensorflow")

RNG = np.random.default_rng(0)
PADDINGS = ["SAME", "VALID"]


def normal(*shape):
    return RNG.normal(size=shape).astype("float32")


def uniform(*shape):
    return RNG.uniform(0.1, 1, shape).astype("float32")


def tied(*shape):
    return RNG.integers(-2, 2, shape).astype("float32")


def grid(**choices):
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]


def namesake(name):
    modules = [tf.nn, tf, tf.math, tf.compat.v1.nn, tf.image]
    return next(getattr(module, name) for module in modules if hasattr(module, name))


@dataclass
class Case:
    """`nn.<name>(*arrays, **options)`. A case with images is also run in NCHW."""

    name: str
    arrays: list
    options: dict = field(default_factory=dict)
    reference: object = None
    """Stands in where TensorFlow has no such function, or no CPU kernel for its gradient."""
    images: int = 0
    """How many of the leading arrays are images."""
    free: tuple = ()
    """The axes of the first array that stay dynamic, if it is no image."""
    differentiated: int | None = None
    """How many of the leading results TensorFlow has gradients for."""


def cases(name, arrays, options=({},), **rest):
    return [Case(name, arrays, chosen, **rest) for chosen in options]


def with_holes(w, dilations):
    """The plain filter that a dilated one equals."""
    for axis, rate in enumerate(np.broadcast_to(dilations, 2).tolist()):
        spread = np.eye((w.shape[axis] - 1) * rate + 1, dtype="float32")[:, ::rate]
        w = tf.einsum(["ah,hwio->awio", "bw,hwio->hbio"][axis], spread, w)
    return w


def conv_by_groups(x, w, strides, padding, dilations):
    count = x.shape[3] // w.shape[2]
    parts = zip(tf.split(x, count, 3), tf.split(with_holes(w, dilations), count, 3), strict=True)
    return tf.concat([tf.nn.conv2d(a, b, strides, padding) for a, b in parts], 3)


def convolutions():
    for length, width in itertools.product([8, 9], [1, 3, 4]):
        arrays = [normal(2, length, 4), normal(width, 4, 6)]
        yield from cases("conv1d", arrays, grid(stride=[1, 2, 3], padding=PADDINGS), images=1)
    explicit = [[0, 0], [2, 0], [1, 3], [0, 0]]
    for size, kernel in itertools.product([(8, 9), (7, 10)], [(3, 3), (2, 4), (1, 1)]):
        x, w = normal(2, *size, 4), normal(*kernel, 4, 6)
        plain = grid(strides=[1, 2, [1, 3, 2, 1]], padding=[*PADDINGS, explicit])
        yield from cases("conv2d", [x, w], plain, images=1)
        for filters in [w, w[:, :, :2]]:
            options = grid(strides=[1, [2, 3]], padding=PADDINGS, dilations=[[3, 2]])
            yield from cases("conv2d", [x, filters], options, images=1, reference=conv_by_groups)
        yield from cases("atrous_conv2d", [x, w], grid(rate=[1, 2], padding=PADDINGS), images=1)
        options = grid(strides=[[1, 1, 1, 1], [1, 2, 2, 1]], padding=[*PADDINGS, explicit])
        options += grid(strides=[[1, 1, 1, 1]], padding=PADDINGS, dilations=[[3, 2]])
        yield from cases("depthwise_conv2d", [x, w[..., :2]], options, images=1)
        for options in grid(strides=[1, 2, [3, 2]], padding=[*PADDINGS, explicit]):
            y = normal(*tf.nn.conv2d(x, w, **options).shape)
            yield Case("conv2d_transpose", [y, w], options | {"output_shape": x.shape}, images=1)
        y = normal(2, *size, 6)
        yield Case(
            "conv2d_transpose",
            [y, w],
            {"output_shape": x.shape, "strides": 1, "dilations": [3, 2]},
            lambda y, w, dilations, **rest: tf.nn.conv2d_transpose(
                y, with_holes(w, dilations), **rest
            ),
            images=1,
        )
    yield Case("bias_add", [normal(2, 3, 4, 5), normal(5)], images=1)
    yield Case("bias_add", [normal(2, 5), normal(5)])
    blocks = {"block_shape": [2, 3]}
    amounts = [[1, 0], [0, 2]]
    yield Case("space_to_batch", [normal(2, 5, 4, 3)], blocks | {"paddings": amounts}, free=(0,))
    yield Case("batch_to_space", [normal(12, 3, 2, 3)], blocks | {"crops": amounts}, free=(1, 2))


def unpool(y, argmax, output_shape):
    offsets = np.arange(len(y)).reshape(-1, 1, 1, 1) * np.prod(output_shape[1:])
    flat = tf.scatter_nd((argmax + offsets)[..., None], y, [int(np.prod(output_shape))])
    return tf.reshape(flat, output_shape)


def pools():
    windows = grid(ksize=[2, 3, [1, 3, 2, 1], 1], strides=[1, 2, [3, 2]], padding=PADDINGS)
    for x in [normal(2, 7, 6, 3), tied(2, 8, 5, 3)]:
        yield from cases("max_pool", [x], windows, images=1)
        yield from cases("avg_pool", [x], windows, images=1)
        for batch in [False, True]:
            options = [window | {"include_batch_in_index": batch} for window in windows]
            yield from cases("max_pool_with_argmax", [x], options, images=1)
        for window in windows[:12:2]:
            y, argmax = (t.numpy() for t in tf.nn.max_pool_with_argmax(x, **window))
            yield Case("max_unpool", [y, argmax], {"output_shape": x.shape}, unpool, images=2)
    explicit = {"ksize": 3, "strides": 2, "padding": [[0, 0], [2, 0], [1, 1], [0, 0]]}
    yield Case("max_pool", [normal(2, 7, 6, 3) - 3], explicit, images=1)
    for data_format, x in [("NWC", normal(2, 8, 3)), ("NDHWC", normal(2, 5, 4, 6, 3))]:
        options = grid(ksize=[2, 3], strides=[2], padding=PADDINGS, data_format=[data_format])
        yield from cases("max_pool", [x], options, images=1)
        yield from cases("avg_pool", [x], options, images=1)


def resize_with_aligned_corners(x, size, method, align_corners):
    old = tf.compat.v1.image
    resize = old.resize_bilinear if method == "bilinear" else old.resize_nearest_neighbor
    return resize(x, size, align_corners=align_corners)


def resizes():
    x = normal(2, 6, 7, 3)
    sizes = [(12, 21), (9, 4), (1, 1), (6, 11), (4, 2), (15, 10)]
    options = grid(size=sizes, method=["bilinear", "nearest"])
    yield from cases("resize", [x], options, images=1)
    yield from cases("resize", [x], grid(size=sizes, antialias=[True]), images=1)
    aligned = [chosen | {"align_corners": True} for chosen in options]
    yield from cases("resize", [x], aligned, images=1, reference=resize_with_aligned_corners)
    yield from cases("resize", [x[0]], grid(size=sizes[:2], preserve_aspect_ratio=[False, True]))


def keras_layer(build):
    """A reference that applies a Keras layer with the given weights."""

    def apply(x, *weights, **options):
        layer = build(x, **options)
        layer.build(x.shape)
        return layer.stateless_call(list(weights), [], x)[0]

    return apply


def normalizations():
    layers = tf.keras.layers
    x, vectors = normal(2, 5, 3, 4) * 2 + 1, [normal(4), normal(4), normal(4), uniform(4)]
    options = grid(epsilon=[1e-3, 0.1], is_training=[True, False], exponential_avg_factor=[1, 0.3])
    yield from cases("fused_batch_norm", [x, *vectors], options, images=1, differentiated=1)
    yield Case("fused_batch_norm", [x, *vectors[:2]], images=1, differentiated=1)
    operands = [x, *vectors[2:], *vectors[:2]]
    options = grid(variance_epsilon=[1e-3], scale_after_normalization=[True, False])
    yield from cases("batch_norm_with_global_normalization", operands, options, images=1)
    yield Case("batch_normalization", operands, {"variance_epsilon": 0.01}, free=(0, 1))
    yield from cases("moments", [x], grid(axes=[[0, 1, 2], [-1]], keepdims=[False, True]))
    yield from cases("l2_normalize", [x], grid(axis=[None, -1, [1, 2]], epsilon=[1e-12, 20.0]))
    options = grid(depth_radius=[0, 1, 5], bias=[1, 2.5], alpha=[1, 0.1], beta=[0.5, 0.75])
    yield from cases("local_response_normalization", [normal(2, 3, 4, 7)], options, images=1)

    layer_norm = keras_layer(lambda x, **options: layers.LayerNormalization(**options))
    for axis, shape in [(-1, (4,)), ([1, 2, 3], (5, 3, 4)), (1, (5,))]:
        options = {"axis": axis, "epsilon": 0.01}
        yield Case(
            "layer_norm", [x, normal(*shape), normal(*shape)], options, layer_norm, free=(0,)
        )
    group_norm = keras_layer(lambda x, groups=4: layers.GroupNormalization(groups, epsilon=1e-5))
    yield Case("instance_norm", [x, *vectors[:2]], {}, group_norm, images=1)
    for groups in [1, 2, 4]:
        options = {"groups": groups, "scale": vectors[0], "offset": vectors[1]}
        yield Case(
            "group_norm",
            [x],
            options,
            lambda x, groups, scale, offset: group_norm(x, scale, offset, groups=groups),
            images=1,
        )


def activations():
    x = np.concatenate([normal(3, 5) * 3, [[0, 6, -30, 30, 1e-3]]], dtype="float32")
    for name in ["relu", "relu6", "elu", "selu", "softplus", "sigmoid", "tanh", "l2_loss"]:
        yield Case(name, [x], free=(0, 1))
    yield from cases("leaky_relu", [x], [{}, *grid(alpha=[0.0, 0.01, 1.5])])
    yield from cases("gelu", [x], grid(approximate=[False, True]))
    yield from cases("silu", [x], grid(beta=[1.0, 1.7]))
    for name in ["softmax", "log_softmax"]:
        yield from cases(name, [normal(2, 3, 4) * 3], grid(axis=[None, 0, 1, -1]), free=(0, 1))


def keras_attention(q, k, v, mask=None, causal=False, scale=None):
    q, k, v = (tf.transpose(t, [0, 2, 1, 3]) for t in (q, k, v))
    y = tf.keras.ops.dot_product_attention(q, k, v, mask=mask, is_causal=causal, scale=scale)
    return tf.transpose(y, [0, 2, 1, 3])


def tensors():
    x = normal(3, 4, 5)
    options = grid(axis=[None, 1, [0, -1]], keepdims=[False, True])
    for name in [name for name in nn.__all__ if name.startswith("reduce_")]:
        data = {"reduce_all": x > -1, "reduce_any": x > 1, "reduce_max": tied(3, 4, 5)}.get(name, x)
        yield from cases(name, [data], options, free=(0,))
    yield from cases("reduce_prod", [tied(3, 4, 5)], options[2:], free=(0, 1))
    flags = [False, True]
    yield from cases("cumsum", [x], grid(axis=[0, -1], exclusive=flags, reverse=flags), free=(0,))
    for data in [x, tied(3, 4, 5)]:
        yield from cases("top_k", [data], grid(k=[1, 3, 5]), free=(0, 2))
    ids = RNG.integers(0, 3, (2, 6))
    yield from cases("embedding_lookup", [x, ids], grid(max_norm=[None, 4.5]), free=(0,))
    options = grid(depth=[2], axis=[None, 1], on_value=[None, 0.9])
    yield from cases("one_hot", [ids - 1], options, free=(0,))
    mask = (RNG.random((2, 1, 4, 6)) < 0.6) | (np.arange(6) == 0)
    options = grid(mask=[None, mask], causal=flags, scale=[None, 0.3])
    operands = [normal(2, 3, 4, 5), normal(2, 3, 6, 5), normal(2, 3, 6, 5)]
    yield from cases("attention", operands, options, reference=keras_attention)
    for equation, *shapes in [
        ("ij,jk->ik", (2, 3), (3, 4)),
        ("bhqd,bhkd->bhqk", (2, 3, 4, 5), (2, 3, 6, 5)),
        ("...ij,...jk->...ik", (2, 1, 3, 4), (5, 4, 6)),
        ("ab,cd->dbca", (2, 3), (4, 5)),
        ("ab,bc,cd,d->a", (2, 3), (3, 4), (4, 5), (5,)),
        ("abc->ca", (2, 3, 4)),
        ("ba", (2, 3)),
        ("i,i->", (4,), (4,)),
    ]:
        yield Case("einsum", [equation, *(normal(*shape) for shape in shapes)])


def keras_loss(name):
    def apply(labels, x, weights=None, reduction="mean", **options):
        how = {"mean": "mean_with_sample_weight", "sum": "sum", "none": None}[reduction]
        if "entropy" in name:
            options["from_logits"] = True
        if "Sparse" in name:
            options["ignore_class"] = options.pop("ignore_label", None)
        else:  # Keras averages over the last axis first
            labels, x = labels[..., None], x[..., None]
        return getattr(tf.keras.losses, name)(reduction=how, **options)(labels, x, weights)

    return apply


def losses():
    logits, classes = normal(3, 4, 5) * 3, RNG.integers(0, 5, (3, 4))
    for axis in [-1, 1]:
        labels = tf.nn.softmax(normal(3, 4, 5), axis).numpy()
        yield Case("softmax_cross_entropy_with_logits", [labels, logits], {"axis": axis})
    yield Case("sparse_softmax_cross_entropy_with_logits", [classes, logits])
    yield Case("sigmoid_cross_entropy_with_logits", [labels, logits])
    options = grid(pos_weight=[2.5, uniform(5)])
    yield from cases("weighted_cross_entropy_with_logits", [labels, logits], options)
    yield Case("squared_difference", [normal(3, 1, 5), normal(4, 1)], free=(0,))
    options = grid(weights=[None, uniform(3, 4)], reduction=["mean", "sum", "none"])
    sparse = keras_loss("SparseCategoricalCrossentropy")
    yield from cases("cross_entropy", [classes, logits], options, reference=sparse)
    ignoring = [chosen | {"ignore_label": 2} for chosen in options if chosen["reduction"] != "mean"]
    yield from cases("cross_entropy", [classes, logits], ignoring, reference=sparse)
    pair = [uniform(3, 4), normal(3, 4) * 2]
    for name, theirs in [
        ("binary_cross_entropy", "BinaryCrossentropy"),
        ("mean_squared_error", "MeanSquaredError"),
        ("mean_absolute_error", "MeanAbsoluteError"),
        ("huber_loss", "Huber"),
    ]:
        yield from cases(name, pair, options, reference=keras_loss(theirs))
    yield Case("huber_loss", pair, {"delta": 0.4}, keras_loss("Huber"))


FAMILIES = [convolutions, pools, resizes, normalizations, activations, tensors, losses]
CASES = [case for family in FAMILIES for case in family()]
