"""Recognises attention that is written out as products, masks and a softmax, and makes it whole.

It runs before differentiation, so that the gradient is whole too. The forms are those of ONNX's
Attention function and of PyTorch's exporters.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradir import ops
from gradir.ir import Array, Graph, GraphError, Node, Tensor, transform, upstream
from gradir.ir.evaluate import evaluate_tensors
from gradir.ir.rewrite import substitute_tensors
from gradir.ops.activation import Softmax
from gradir.ops.arithmetic import Add, Div, Mul
from gradir.ops.attention import Attention
from gradir.ops.elementwise import Cast, Equal, Identity, IsNaN, Where
from gradir.ops.products import MatMul
from gradir.ops.reduction import Max
from gradir.ops.shape import Broadcast, Reshape, Transpose, pick
from gradir.ops.statistics import wide_type
from gradir.passes.bodies import in_bodies

_MASKED = -1e4
"""A score this far down has a probability of exactly 0 beside any that is not masked."""
_MOST_STEPS = 8
"""How many ops may stand between the first product and the softmax."""


def recognize_attention(graph: Graph, keep: Iterable[str] = ()) -> Graph:
    """`graph` with `Attention` ops wherever nothing else reads the scores or the probabilities.

    The results and the tensors named in `keep` stay, and so does every gradient by them.
    """
    graph = in_bodies(graph, recognize_attention)
    if not any(isinstance(node.op, Softmax) for node in graph.nodes):
        return graph
    matcher = _Matcher(graph, {*graph.results, *map(graph.tensor, keep)})
    new: dict[Tensor, Tensor] = {}

    def make_whole(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        new.update(zip(node.inputs, operands, strict=True))
        whole = matcher.attention(node)
        return None if whole is None else substitute_tensors([whole], new)

    return transform(graph, make_whole)


@dataclass(frozen=True)
class _Scores:
    """scale * q @ k.T + bias, and the tensors of the scores' size that it was written with."""

    q: Tensor
    k: Tensor
    scale: float
    inner: tuple[Tensor, ...]
    bias: Tensor | None = None
    takes_bias: bool = True
    """False after a mask with a finite fill, which a later bias could tie with open scores."""

    def through(self, *tensors: Tensor) -> _Scores:
        return replace(self, inner=(*self.inner, *tensors))

    def masked(self, allowed: Tensor) -> _Scores:
        """With -inf where `allowed` is false."""
        bias = ops.constant(0, self.q.dtype) if self.bias is None else self.bias
        return replace(self, bias=ops.where(allowed, bias, -math.inf))

    def without_bias_in(self, rows: Tensor) -> _Scores:
        return self if self.bias is None else replace(self, bias=ops.where(rows, 0, self.bias))


class _Matcher:
    def __init__(self, graph: Graph, kept: set[Tensor]) -> None:
        self._consumers, self._kept = graph.consumers, kept

    def attention(self, node: Node) -> Tensor | None:
        """The result of `node` by an `Attention` op, if `node` is the last product of one."""
        if node.op != MatMul() or not (found := self._probabilities(node.inputs[0])):
            return None
        (scores, blank), v = found, node.inputs[1]
        q, k, bias = scores.q, scores.k, scores.bias
        readers = {node, *(tensor.node for tensor in scores.inner)}
        is_private = v not in scores.inner and all(
            tensor not in self._kept and readers.issuperset(self._consumers[tensor])
            for tensor in scores.inner
        )
        dtypes = {tensor.dtype for tensor in scores.inner if tensor.type.is_float}
        if not (is_private and 2 < q.ndim == k.ndim == v.ndim and q.dtype == v.dtype):
            return None
        if not dtypes <= {q.dtype, wide_type(q.type).dtype}:
            return None
        causal = bias is not None and self._is_causal(bias, q, k)
        biases = [] if bias is None or causal else [bias]
        out, _ = Attention(scores.scale, causal).apply(q, k, v, *biases)
        if blank is None or ((rows := self._constant(blank)) is not None and not rows.any()):
            return out
        return ops.where(blank, 0, out)

    def _probabilities(self, p: Tensor) -> tuple[_Scores, Tensor | None] | None:
        """The scores that `p` is the softmax of, and the rows in which it is set to 0."""
        p, steps = _skip_conversions(p)
        match p:
            case Tensor(Softmax()):
                scores = self._softmax_of(p, p.inputs[0])
                return (scores.through(*steps), None) if scores else None
            case Tensor(Where(), [condition, zero, guarded]) if self._scalar(zero) == 0:
                guarded, more = _skip_conversions(guarded)
                found = self._without_nan(condition, guarded) or self._blanked(condition, guarded)
                return found and (found[0].through(p, *steps, *more), found[1])
        return None

    def _blanked(self, rows: Tensor, p: Tensor) -> tuple[_Scores, Tensor] | None:
        """For ONNX's form, which names the rows to blank."""
        x = self._guarded_scores(rows, p)
        scores = None if x is None else self._softmax_of(p, x)
        return (scores.without_bias_in(rows).through(p.inputs[0]), rows) if scores else None

    def _without_nan(self, is_nan: Tensor, p: Tensor) -> tuple[_Scores, Tensor | None] | None:
        """For PyTorch's form, which blanks the NaN that a row of -inf gives, as it is imported."""
        match is_nan, p:
            case (
                Tensor(IsNaN(), [tested]),
                Tensor(Where(), [Tensor(Equal(), [peak, lowest]) as rows, nan, softmax]),
            ) if tested is p and self._scalar(lowest) == -math.inf and self._is_nan(nan):
                x = self._guarded_scores(rows, softmax)
            case _:
                return None
        if x is None or (peak.op, peak.inputs) != (Max((x.ndim - 1,)), (x,)):
            return None
        if not (scores := self._softmax_of(softmax, x)):
            return None
        scores = scores.through(is_nan, p, rows, peak, softmax.inputs[0])
        if scores.bias is None:
            return scores, None
        blank = ops.all(ops.equal(scores.bias, -math.inf), -1, keepdims=True)
        return scores.without_bias_in(blank), blank

    def _guarded_scores(self, rows: Tensor, p: Tensor) -> Tensor | None:
        """x, if `p` is softmax(where(rows, 0, x)), and `rows` selects whole rows."""
        match p:
            case Tensor(Softmax(), [Tensor(Where(), [condition, fill, x])]) if condition is rows:
                return x if rows.shape[-1:] == (1,) and self._scalar(fill) == 0 else None
        return None

    def _softmax_of(self, p: Tensor, x: Tensor) -> _Scores | None:
        is_over_keys = p.op == Softmax(p.ndim - 1) and x.shape == p.shape
        scores = self._scores(x, _MOST_STEPS) if is_over_keys else None
        return scores and scores.through(p)

    def _scores(self, x: Tensor, steps: int) -> _Scores | None:
        if isinstance(x.op, MatMul):
            return self._product(x, x.op)
        if not steps or not (isinstance(x.op, Add | Mul | Div | Where) or _is_conversion(x)):
            return None
        for index, operand in enumerate(x.inputs):
            is_candidate = operand.shape == x.shape and operand.type.is_float
            if is_candidate and (before := self._scores(operand, steps - 1)):
                after = self._step(x, index, before)
                return after and after.through(x)
        return None

    def _step(self, x: Tensor, index: int, scores: _Scores) -> _Scores | None:
        """The scores after the op of `x`, whose operand `index` they are."""
        if _is_conversion(x):
            return scores
        other = x.inputs[3 - index if isinstance(x.op, Where) else 1 - index]
        if other in scores.inner:
            return None
        if isinstance(x.op, Where):
            return self._filled(scores, self._unrepeated(x.inputs[0]), index == 1, other)
        if isinstance(x.op, Add):
            bias = self._unrepeated(other)
            bias = bias if scores.bias is None else scores.bias.astype(x.dtype) + bias
            return replace(scores, bias=bias) if scores.takes_bias and bias.ndim else None
        factor = self._factor(x, index)
        if factor is None or scores.bias is not None:
            return None
        return replace(scores, scale=scores.scale * factor)

    def _filled(self, scores: _Scores, mask: Tensor, opens: bool, fill: Tensor) -> _Scores | None:
        """The scores where `mask` equals `opens`, and elsewhere the scalar `fill`."""
        value = self._scalar(fill)
        if value is None or not value <= _MASKED or not mask.ndim:
            return None
        allowed = mask if opens else ~mask
        if value == -math.inf:
            return scores.masked(allowed)
        if scores.bias is not None:
            return None
        # A row that is filled throughout is even, and does not depend on its query.
        seeing = ops.any(allowed, -1, keepdims=True)
        if (rows := self._constant(seeing)) is None or not rows.all():
            scores, allowed = replace(scores, q=ops.where(seeing, scores.q, 0)), allowed | ~seeing
        return replace(scores.masked(allowed), takes_bias=False)

    def _product(self, x: Tensor, op: MatMul) -> _Scores | None:
        if op.transpose_a or not x.type.is_float:
            return None
        (q, q_scale), (k, k_scale) = map(self._unscaled, x.inputs)
        k, more = self._unscaled(k if op.transpose_b else self._transposed(k))
        return _Scores(q, k, q_scale * k_scale * more, (x,))

    def _unscaled(self, x: Tensor) -> tuple[Tensor, float]:
        """A tensor and a number whose product is `x`."""
        if isinstance(x.op, Mul | Div) and x not in self._kept:
            for index, operand in enumerate(x.inputs):
                if operand.shape == x.shape and (factor := self._factor(x, index)):
                    return operand, factor
        return x, 1.0

    def _factor(self, x: Tensor, index: int) -> float | None:
        """The positive number that the product or quotient `x` is its operand `index` times."""
        value = self._scalar(x.inputs[1 - index])
        if value is None or not 0 < value < math.inf or (isinstance(x.op, Div) and index):
            return None
        return 1 / value if isinstance(x.op, Div) else value

    def _transposed(self, x: Tensor) -> Tensor:
        """`x` with its last two axes swapped, undoing the swap that made it if there was one."""
        match x:
            case Tensor(Transpose(order), [k]) if x not in self._kept:
                return ops.transpose(k, pick(order, _swap_order(x)))
            case Tensor(Reshape(), [Tensor(Transpose(order), [k]) as flat]) if (
                order == _swap_order(flat)
                and flat.shape[-2:] == x.shape[-2:]
                and self._kept.isdisjoint([x, flat])
            ):
                return k.reshape(pick(x.shape, _swap_order(x)))
        return ops.transpose(x, _swap_order(x))

    def _unrepeated(self, x: Tensor) -> Tensor:
        """The small tensor that `x` is a broadcast of."""

        def repeats(x: Tensor) -> bool:
            is_repeated = isinstance(x.op, Broadcast) and not x.op.uncertain
            return (is_repeated or isinstance(x.op, Identity)) and x not in self._kept

        return _skip(x, repeats)[0]

    def _is_causal(self, bias: Tensor, q: Tensor, k: Tensor) -> bool:
        values = self._constant(bias)
        if values is None or values.shape[-2:] != (q.shape[-2], k.shape[-2]):
            return False
        visible = np.tril(np.ones(values.shape[-2:], bool))
        return bool(np.where(visible, values == 0, values <= _MASKED).all())

    def _scalar(self, x: Tensor) -> float | None:
        small = self._unrepeated(x)
        value = self._constant(small) if small.size == 1 else None
        return None if value is None else float(value.item())

    def _is_nan(self, x: Tensor) -> bool:
        return math.isnan(self._scalar(x) or 0)

    def _constant(self, x: Tensor) -> Array | None:
        """The value of `x`, if constants alone decide it."""
        is_constant = all(
            node.op.foldable and not node.op.size_names and self._kept.isdisjoint(node.outputs)
            for node in upstream([x])
        )
        try:
            return evaluate_tensors([x], {})[0] if is_constant else None
        except (GraphError, IndexError):  # no evaluation, or one that a run will refuse
            return None


def _is_conversion(x: Tensor) -> bool:
    return isinstance(x.op, Cast | Identity) and x.type.is_float and x.inputs[0].type.is_float


def _skip_conversions(x: Tensor) -> tuple[Tensor, list[Tensor]]:
    return _skip(x, _is_conversion)


def _skip(x: Tensor, test: Callable[[Tensor], bool]) -> tuple[Tensor, list[Tensor]]:
    """The first tensor back from `x` that fails `test`, and those that were passed."""
    passed = []
    while test(x):
        passed.append(x)
        x = x.inputs[0]
    return x, passed


def _swap_order(x: Tensor) -> tuple[int, ...]:
    return (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
