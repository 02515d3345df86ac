"""The `nn` functions that add arithmetic of their own to the ops."""

import numpy as np

from gradir import nn
from tests.support.table import Row, booleans, integers, positive

IMAGES = ("n", "h", "w", 4)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def pool_and_unpool(x):
    y, argmax = nn.max_pool_with_argmax(x, 3, 2, "SAME", "NCHW")
    from_pool, from_elsewhere = (
        nn.max_unpool(y, indices, x.shape, data_format="NCHW") for indices in (argmax, argmax + 0)
    )
    return from_pool * from_elsewhere


def batch_norm_with_statistics(x, scale, offset):
    y, mean, variance = nn.fused_batch_norm(x, scale, offset)
    return y + mean * variance


def attend(q, k, v, mask):
    allowed = mask & np.tri(*mask.shape[1:], dtype=bool)
    weights = np.exp(q @ k.mT / 2) * allowed
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-30) @ v


def smoothed_cross_entropy(labels, logits, weights):
    targets = np.eye(4)[labels] * 0.9 + 0.1 / 4
    weights = weights * np.array([1, 2, 3, 4])[labels] * (labels != -1)
    return -(weights * (targets * np.log(softmax(logits))).sum(-1)).sum() / weights.sum()


def group_norm(x, scale, offset):
    rows = x.reshape(len(x), -1, 2, 2)
    unit = (rows - rows.mean((1, 3), keepdims=True)) / rows.std((1, 3), keepdims=True)
    return unit.reshape(x.shape) * scale + offset


ROWS = [
    Row("selu and silu", lambda x: nn.selu(x) + nn.silu(x, 1.5) + nn.relu6(x * 4), ("n", 5)),
    Row("bias_add", lambda x, b: nn.bias_add(x, b, "NCHW"), ("n", 3, "h", "w"), (3,)),
    Row(
        "depthwise_conv2d",
        lambda x, w: nn.depthwise_conv2d(x, w, (2, 1), "SAME", dilations=(1, 2)),
        *[IMAGES, (3, 2, 4, 2)],
    ),
    Row(
        "conv2d_transpose",
        lambda x, w: nn.conv2d_transpose(x, w, (-1, 2 * x.shape[1] - 1, 2 * x.shape[2], 6), 2),
        *[IMAGES, (3, 2, 3, 4)],
    ),
    Row("max_unpool", pool_and_unpool, ("n", 2, "h", "w")),
    Row("resize nearest", lambda x: nn.resize(x, (4, 11), "nearest"), IMAGES),
    Row("resize antialiased", lambda x: nn.resize(x, (4, 11), antialias=True), IMAGES),
    Row("fused_batch_norm", batch_norm_with_statistics, IMAGES, (4,), (4,)),
    Row(
        "batch_norm_with_global_normalization",
        lambda *operands: nn.batch_norm_with_global_normalization(*operands, 0.1, True),
        *[IMAGES, (4,), positive(4), (4,), (4,)],
        reference=lambda x, m, v, beta, gamma: (x - m) / np.sqrt(v + 0.1) * gamma + beta,
    ),
    Row(
        "group_norm",
        lambda x, scale, offset: nn.group_norm(x, 2, scale, offset, epsilon=0),
        *[IMAGES, (4,), (4,)],
        reference=group_norm,
    ),
    Row("instance_norm", lambda x: nn.instance_norm(x, data_format="NCHW"), ("n", 2, "h", "w")),
    Row("l2_normalize", lambda x: nn.l2_normalize(x, 1), ("n", "h", 2)),
    Row("dropout", lambda x: nn.dropout(x, rate=0.3), IMAGES),
    Row(
        "embedding_lookup",
        lambda table, ids: nn.embedding_lookup(table, ids, max_norm=1.5),
        *[(4, 3), integers(0, 4, "n", "h")],
    ),
    Row(
        "attention",
        lambda q, k, v, mask: nn.attention(q, k, v, mask=mask, causal=True),
        *[("n", "h", 4), ("n", "w", 4), ("n", "w", 3), booleans("n", "h", "w")],
        reference=attend,
    ),
    Row(
        "softmax_cross_entropy_with_logits",
        nn.softmax_cross_entropy_with_logits,
        *[positive("n", 4), ("n", 4)],
        reference=lambda labels, logits: -(labels * np.log(softmax(logits))).sum(-1),
    ),
    Row(
        "sparse_softmax_cross_entropy_with_logits",
        lambda labels, logits: nn.sparse_softmax_cross_entropy_with_logits(labels, logits, axis=1),
        *[integers(0, 4, "n", "h"), ("n", 4, "h")],
    ),
    Row(
        "cross_entropy",
        lambda labels, logits, weights: nn.cross_entropy(
            labels,
            logits,
            weights=weights,
            class_weights=[1, 2, 3, 4],
            ignore_label=-1,
            label_smoothing=0.1,
        ),
        *[integers(-1, 4, "n", "h"), ("n", "h", 4), positive("h")],
        reference=smoothed_cross_entropy,
    ),
    Row(
        "binary_cross_entropy",
        lambda labels, logits: nn.binary_cross_entropy(labels, logits, pos_weight=2),
        *[positive("n", 4), ("n", 4)],
    ),
    Row(
        "regression losses",
        lambda a, b: nn.huber_loss(a, b) + nn.mean_absolute_error(a, b) * nn.l2_loss(b),
        *[("n", 4), ("n", 4)],
    ),
    Row("squared_difference", nn.squared_difference, ("n", 1, 3), ("h", 1)),
]
