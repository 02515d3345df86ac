"""onnxruntime's attention ops and its rotary embedding.

Here queries, keys and values are (batch, heads, length, features), as the caches are.
"""

from __future__ import annotations

import math
from functools import reduce

from gradir import ops
from gradir.ir import FLOAT32, INT64, Dim, Tensor
from gradir.ir.dims import max_dim
from gradir.onnx.importer.converters.quantized import to_floats
from gradir.onnx.importer.matching import assume_sizes, stretch_like
from gradir.onnx.importer.node import OnnxNode
from gradir.onnx.importer.table import MICROSOFT, UntranslatableError, imports_from
from gradir.ops.activation import Softmax
from gradir.ops.attention import Attention
from gradir.ops.slicing import slice_axis, split_by_sizes
from gradir.ops.statistics import logsumexp

_COMMON = {"num_heads": None, "scale": 0.0, "mask_filter_value": -10000.0, "unidirectional": 0}
_OF_ATTENTION = {"do_rotary": 0, "past_present_share_buffer": 0, **_COMMON}


@imports_from(
    MICROSOFT, "Attention", qkv_hidden_sizes=None, rotary_embedding_dim=None, **_OF_ATTENTION
)
def _attention(
    node: OnnxNode,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    added: Tensor | None = None,
) -> tuple[Tensor, ...]:
    node.require(do_rotary=0, past_present_share_buffer=0)
    joined = node.standard("MatMul", x, weights)
    sizes = node.get("qkv_hidden_sizes") or [weights.shape[1] // 3] * 3
    if sum(sizes) != weights.shape[1]:
        raise ValueError(f"its weights {weights.type} do not split into {sizes}")
    parts = split_by_sizes(joined if bias is None else joined + bias, sizes, 2)
    q, k, v = (_split_heads(part, node["num_heads"]) for part in parts)
    past_k, past_v = (None, None) if past is None else (past[0], past[1])
    y, k, v = _attend_with_mask(node, q, k, v, mask, added, past_k, past_v)
    return (y, ops.stack([k, v])) if node.wants(1) else (y,)


@imports_from(MICROSOFT, "QAttention", **_OF_ATTENTION)
def _quantized_attention(
    node: OnnxNode,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weights_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weights_zero: Tensor | None = None,
    past: Tensor | None = None,
) -> tuple[Tensor, ...]:
    x, weights = to_floats(x, x_scale, x_zero), to_floats(weights, weights_scale, weights_zero)
    return _attention(node, x, weights, bias, mask, past)


@imports_from(MICROSOFT, "MultiHeadAttention", **_COMMON)
def _multi_head_attention(
    node: OnnxNode,
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    added: Tensor | None = None,
    past_k: Tensor | None = None,
    past_v: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    if k is None:
        q, k, v = _unpack_heads(q)
    elif v is None:
        k, v = _unpack_heads(k)
    assert v is not None
    parts = [q, k, v]
    if bias is not None:  # keys and values that come in heads have had theirs added
        width = q.shape[2]
        biases = split_by_sizes(bias, [width, width, bias.shape[0] - 2 * width], 0)
        parts = [x + b if x.ndim == 3 else x for x, b in zip(parts, biases, strict=True)]
    q, k, v = (_split_heads(x, node["num_heads"]) if x.ndim == 3 else x for x in parts)
    return _attend_with_mask(node, q, k, v, mask, added, past_k, past_v)


@imports_from(
    MICROSOFT,
    "GroupQueryAttention",
    **dict.fromkeys(["num_heads", "kv_num_heads", "k_quant_type", "v_quant_type", "qk_output"]),
    **dict.fromkeys(["do_rotary", "rotary_interleaved", "smooth_softmax"], 0),
    **dict.fromkeys(["sliding_window_cache", "kv_cache_bit_width"], 0),
    qk_norm_epsilon=None,  # of inputs that are not taken here
    causal=1,
    local_window_size=-1,
    scale=0.0,
    softcap=0.0,
)
def _group_query_attention(
    node: OnnxNode,
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    past_k: Tensor | None = None,
    past_v: Tensor | None = None,
    last: Tensor | None = None,
    total: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    added: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """`last` has each example's last position. Only a prompt without a past may be padded."""
    node.require(k_quant_type="NONE", v_quant_type="NONE", qk_output=0)
    node.require(sliding_window_cache=0, kv_cache_bit_width=0)
    if last is None or total is None:
        raise ValueError("it lacks seqlens_k or total_sequence_length")
    heads, groups, (batch, length, width) = node["num_heads"], node["kv_num_heads"], q.shape
    if k is None or v is None:
        size = width // (heads + 2 * groups)
        q, k, v = split_by_sizes(q, [heads * size, groups * size, groups * size], 2)
    k, v = (_split_heads(assume_sizes(x, {0: batch, 1: length}), groups) for x in (k, v))
    q = _split_heads(q, heads)
    if k.shape[2] != length:
        raise UntranslatableError("it has more or fewer new keys than queries")

    ends = last.reshape(batch, 1).astype(INT64) + 1
    cached = ops.maximum(ends - length, 0)
    own = cached + ops.arange(length)
    if node["do_rotary"]:
        if cos is None or sin is None:
            raise ValueError("it lacks cos_cache or sin_cache")
        turns = own if positions is None else _given_positions(positions, total, batch, length)
        q, k = (_rotate(x, turns, cos, sin, node["rotary_interleaved"]) for x in (q, k))
    k, v = _after(past_k, k), _after(past_v, v)

    # A cache may have room beyond its contents, so a key's slot need not be its position.
    room, slots = k.shape[2] - length, ops.arange(k.shape[2])
    places = ops.where(slots < room, slots, slots - room + cached)
    keys, queries = places[:, None, None, :], own[:, None, :, None]
    visible = keys <= queries if node["causal"] else keys < ends[:, :, None, None]
    if room != 0:
        visible &= ((slots < cached) | (slots >= room))[:, None, None, :]
    if node["local_window_size"] > 0:
        visible &= keys > queries - node["local_window_size"]
    bias = _hiding(visible, -math.inf)
    if added is not None:
        added = stretch_like(added, (batch, heads, length, added.shape[3]))
        columns = ops.minimum(keys, added.shape[3] - 1)
        bias = bias + ops.take_along_axis(added, columns, 3).astype(FLOAT32)
    if sinks is None and node["smooth_softmax"] == 1:
        sinks = ops.zeros((heads,), q.dtype)
    y = _attend(node, q, _repeat_heads(k, heads), _repeat_heads(v, heads), [bias], sinks=sinks)
    if not (node.wants(1) or node.wants(2)):
        return (y,)
    return y, *(_next_cache(node, x, cached, total, room) for x in (k, v))


@imports_from(
    MICROSOFT,
    "RotaryEmbedding",
    **dict.fromkeys(["interleaved", "is_packed_batching", "num_heads", "rotary_embedding_dim"], 0),
    scale=1.0,
)
def _rotary_embedding(
    node: OnnxNode, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor
) -> Tensor:
    node.require(is_packed_batching=0, scale=1.0)
    rotated = 2 * cos.shape[1]
    heads = x if x.ndim == 4 else _split_heads(x, node["num_heads"] or x.shape[2] // rotated)
    if (node["rotary_embedding_dim"] or heads.shape[3]) != rotated:
        raise UntranslatableError("its tables do not have one column for each pair that it rotates")
    batch, _, length, _ = heads.shape
    if positions.ndim < 2:  # that of the first token
        positions = positions.reshape(1, 1) + ops.arange(length)
    y = _rotate(heads, stretch_like(positions, (batch, length)), cos, sin, node["interleaved"])
    return y if x.ndim == 4 else _join_heads(y)


def _attend_with_mask(
    node: OnnxNode,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    added: Tensor | None,
    past_k: Tensor | None,
    past_v: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and the keys and values with their past."""
    batch, heads, queries, size = q.shape
    k = assume_sizes(k, {0: batch, 1: heads, 3: size})
    v, new = assume_sizes(v, dict(enumerate(k.shape[:3]))), k.shape[2]
    k, v = _after(past_k, k), _after(past_v, v)
    keys, terms = k.shape[2], []
    v = assume_sizes(v, {2: keys})
    if mask is not None:
        terms.append(_hiding(_unmasked(mask, batch, queries, keys), node["mask_filter_value"]))
    if added is not None:
        terms.append(stretch_like(added, (batch, heads, queries, keys)).astype(FLOAT32))
    is_plainly_causal = bool(node["unidirectional"]) and keys == queries
    if node["unidirectional"] and not is_plainly_causal:
        rows = ops.arange(queries)[:, None]
        is_last = ops.equal(rows, queries - 1)  # it sees all, even if there are more new keys
        terms.append(_hiding((ops.arange(keys) <= rows + (keys - new)) | is_last, -math.inf))
    return _attend(node, q, k, v, terms, is_plainly_causal), k, v


def _attend(
    node: OnnxNode,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    terms: list[Tensor],
    causal: bool = False,
    sinks: Tensor | None = None,
) -> Tensor:
    """(batch, queries, hidden). A head's sink is the score of one more key, whose value is 0."""
    scale, size = node["scale"], q.shape[3]
    if not scale and not isinstance(size, int):
        q, scale = q / ops.sqrt(ops.constant(size, q.dtype)), 1.0
    op = Attention(scale or 1 / math.sqrt(size), causal)
    bias = [reduce(ops.add, terms)] if terms else []
    if (cap := node.get("softcap", 0)) > 0:
        capped = ops.tanh(op.scores(q, k) / cap) * cap
        scores = reduce(ops.add, [term.astype(capped.dtype) for term in bias], capped)
        y, log_sums = Softmax(3)(scores).astype(v.dtype) @ v, logsumexp(scores, -1, keepdims=True)
    else:
        y, log_sums = op.apply(q, k, v, *bias)
    if sinks is not None:
        y = y * ops.sigmoid(log_sums - sinks.astype(log_sums.dtype)[:, None, None]).astype(y.dtype)
    return _join_heads(y)


def _unmasked(mask: Tensor, batch: Dim, queries: Dim, keys: Dim) -> Tensor:
    """Whether a query may see a key, in a shape that broadcasts to the scores'."""
    if mask.ndim == 2:
        return stretch_like(mask, (batch, keys))[:, None, None, :] > 0
    if mask.ndim == 3:
        return stretch_like(mask, (batch, queries, keys))[:, None] > 0
    if mask.ndim != 1:
        raise UntranslatableError(f"its mask has rank {mask.ndim}")
    # It has each example's end, and after those perhaps each one's start.
    count = mask.shape[0]
    if isinstance(count, int) and isinstance(batch, int) and count not in (batch, 2 * batch):
        raise UntranslatableError("its mask has more than an end and a start for each example")
    limits = mask.astype(INT64).reshape(count // batch, batch, 1, 1, 1)
    visible = ops.arange(keys) < limits[0]
    if count == batch:
        return visible
    starts = limits.sum(0) - limits[0]
    return visible & (ops.arange(keys) >= starts)


def _hiding(visible: Tensor, score: float) -> Tensor:
    """What to add to the scores."""
    return ops.where(visible, ops.constant(0, FLOAT32), score)


def _after(past: Tensor | None, new: Tensor) -> Tensor:
    if past is None:
        return new
    return ops.concatenate([assume_sizes(past, {a: new.shape[a] for a in (0, 1, 3)}), new], 2)


def _next_cache(node: OnnxNode, joined: Tensor, cached: Tensor, total: Tensor, room: Dim) -> Tensor:
    """Each example's new entries right after its `cached` ones, and then zeros."""
    slots = joined.shape[2]
    if node.tracked(total) is not None:
        size = max_dim(node.dims(total, "total_sequence_length")[0], room)
    else:
        size, fits = slots, ops.equal(total.reshape(()).astype(INT64), ops.constant(slots, INT64))
        cause = "total_sequence_length must be the length of the cache plus that of the query"
        joined = ops.check(fits, cause, carrier=joined)
    places = ops.arange(size)
    sources = ops.where(places < cached, places, places - cached + room)[:, None, :, None]
    entries = ops.take_along_axis(joined, ops.minimum(sources, slots - 1), 2)
    return ops.where(sources < slots, entries, 0)


def _given_positions(positions: Tensor, total: Tensor, batch: Dim, length: Dim) -> Tensor:
    """Without a past, all examples count on from the very first position."""
    is_prompt = ops.equal(total.reshape(()).astype(INT64), ops.constant(length, INT64))
    counted = positions[:1, :1] + ops.arange(length)
    return ops.where(is_prompt, counted, stretch_like(positions, (batch, length)))


def _rotate(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Turns pairs of the first features, each by the angle in its column of the tables."""
    cos, sin = (ops.take(table, positions, 0)[:, None].astype(x.dtype) for table in (cos, sin))
    *leading, size = x.shape
    pairs = cos.shape[3]
    turning = slice_axis(x, 3, 0, 2 * pairs)
    if interleaved:
        a, b = turning[..., 0::2], turning[..., 1::2]
        y = ops.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(*leading, 2 * pairs)
    else:
        a, b = split_by_sizes(turning, [pairs, pairs], 3)
        y = ops.concatenate([a * cos - b * sin, b * cos + a * sin], 3)
    rest = size - 2 * pairs
    return y if rest == 0 else ops.concatenate([y, slice_axis(x, 3, 2 * pairs, rest)], 3)


def _split_heads(x: Tensor, heads: Dim) -> Tensor:
    batch, length, width = x.shape
    return ops.swapaxes(x.reshape(batch, length, heads, width // heads), 1, 2)


def _join_heads(x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return ops.swapaxes(x, 1, 2).reshape(batch, length, heads * size)


def _unpack_heads(packed: Tensor) -> list[Tensor]:
    """The parts of (batch, length, heads, parts, features), as (batch, length, hidden)."""
    batch, length, heads, parts, size = packed.shape
    return [packed[:, :, :, n].reshape(batch, length, heads * size) for n in range(int(parts))]


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    batch, groups, *rest = x.shape
    repeated = ops.broadcast_to(x[:, :, None], (batch, groups, heads // groups, *rest))
    return repeated.reshape(batch, heads, *rest)
