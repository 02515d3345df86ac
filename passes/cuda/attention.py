"""Hands attention and its gradient to cuDNN, which never stores the scores."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradir import ops
from gradir.ir import FLOAT32, Constant, Graph, Node, Shape, Tensor, product, transform
from gradir.ops.attention import Attention, AttentionGradient, AttentionOp
from gradir.ops.elementwise import Cast, Where
from gradir.ops.reduction import sum_to
from gradir.ops.shape import Broadcast, Reshape, with_rank
from gradir.passes.cuda.ops import CudnnAttention, CudnnAttentionGradient, swap_heads
from gradir.passes.expansion import expand_composites
from gradir.passes.lowering.support import has_fixed_shapes
from gradir.passes.report import note_fallback

_MOST_FEATURES = 128


def attend_in_cudnn(graph: Graph) -> Graph:
    """Attention that cuDNN cannot run is expanded into products and a softmax."""

    def lower(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        if not isinstance(node.op, AttentionOp):
            return None
        if obstacle := _obstacle(node):
            note_fallback(node.op.kind, obstacle)
            return None
        if isinstance(node.op, Attention):
            return _forward(node.op, node.outputs[0].shape[:-2], *operands)
        return _backward(node.op, *operands)

    return expand_composites(transform(graph, lower), AttentionOp)


def _obstacle(node: Node) -> str | None:
    is_forward = isinstance(node.op, Attention)
    q, k, v = node.inputs[:3] if is_forward else node.inputs[1:4]
    out, log_sums = node.outputs if is_forward else node.inputs[4:6]
    if q.dtype.itemsize != 2:
        return f"cuDNN has no kernel for {q.dtype}"
    if not has_fixed_shapes(node):
        return "its sizes are not fixed, or it is empty"
    if any(x.shape[-1] % 8 or int(x.shape[-1]) > _MOST_FEATURES for x in (q, v)):
        return f"cuDNN needs a multiple of 8 features per head, up to {_MOST_FEATURES}"
    if 1 in (q.shape[-2], k.shape[-2]):
        return "it has only one query or key"
    if out.shape[:-1] != log_sums.shape[:-1]:
        return "its values have more leading axes than its scores"
    if isinstance(node.op, AttentionGradient) and node.op.bias_gradient:
        return "its bias needs a gradient"
    if not all(map(_is_mask, node.inputs[3 if is_forward else 6 :])):
        return "a bias as low as -1e9 would swamp the log-sum-exp that cuDNN's gradient starts from"
    return None


def _is_mask(bias: Tensor) -> bool:
    """Whether it holds only 0 and -inf."""
    while isinstance(bias.op, Cast | Broadcast | Reshape):
        bias = bias.inputs[0]
    if isinstance(bias.op, Constant):
        return bool(np.isin(bias.op.value.astype(FLOAT32), [0, -np.inf]).all())
    return isinstance(bias.op, Where) and all(map(_is_mask, bias.inputs[1:]))


def _forward(op: AttentionOp, leading: Shape, *operands: Tensor) -> list[Tensor]:
    inner = _operands(leading, *operands)
    out, log_sums = CudnnAttention(op.scale, op.causal).apply(*inner)
    return [_leave(out, leading), log_sums.reshape(*leading, *log_sums.shape[2:])]


def _backward(op: AttentionOp, g: Tensor, *others: Tensor) -> list[Tensor]:
    q, k, v, out, log_sums, *bias = others
    leading = out.shape[:-2]
    inner = _operands(leading, q, k, v, *bias)
    forward = _enter(out, leading), _by_head(log_sums, leading)
    gradient = CudnnAttentionGradient(op.scale, op.causal)
    parts = gradient.apply(_enter(g, leading), *inner[:3], *forward, *inner[3:])
    return [sum_to(_leave(dx, leading), x.shape) for dx, x in zip(parts, (q, k, v), strict=True)]


def _operands(leading: Shape, q: Tensor, k: Tensor, v: Tensor, *bias: Tensor) -> list[Tensor]:
    masks = [_bias(mask.astype(q.dtype), leading, (q.shape[-2], k.shape[-2])) for mask in bias]
    return [*(_enter(x, leading) for x in (q, k, v)), *masks]


def _bias(bias: Tensor, leading: Shape, scores: Shape) -> Tensor:
    """cuDNN can broadcast a bias along the whole batch, and along the heads."""
    own = with_rank(bias, len(leading) + 2).shape[:-2]
    if product(own[:-1]) != 1:
        own = (*leading[:-1], own[-1])
    return _by_head(ops.broadcast_to(bias, (*own, *scores)), own)


def _by_head(x: Tensor, leading: Shape) -> Tensor:
    """(batch, heads, length, features), where the last leading axis counts as the heads."""
    whole = ops.broadcast_to(x, (*leading, *x.shape[-2:]))
    heads = leading[-1] if len(leading) > 1 else 1
    return whole.reshape(product(leading) // heads, heads, *x.shape[-2:])


def _enter(x: Tensor, leading: Shape) -> Tensor:
    """Projections give the heads after the length, so this transposition usually cancels."""
    return swap_heads(_by_head(x, leading))


def _leave(x: Tensor, leading: Shape) -> Tensor:
    return swap_heads(x).reshape(*leading, x.shape[1], x.shape[3])
