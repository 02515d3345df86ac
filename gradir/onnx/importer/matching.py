"""Reconciles sizes that ONNX compares only at run time, and gradir when a node is built."""

from __future__ import annotations

import random
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, reduce

from gradir.ir import Dim, Shape, Symbolic, Tensor
from gradir.ir.dims import max_dim, min_dim, names_in, substitute
from gradir.ops.shape import Broadcast, Reshape, with_rank

_SAMPLE_SIZES = (3, 9, 40, 300, 5000, 1 << 20) * 6


def simplest(dims: Iterable[Dim]) -> Dim:
    """Of sizes that must be equal, the one to go on with."""
    return min(dims, key=lambda dim: len(str(dim)) if isinstance(dim, Symbolic) else 0)


def assume_sizes(x: Tensor, sizes: Mapping[int, Dim]) -> Tensor:
    """`x`, whose axes must have these sizes. If they turn out not to, the run fails."""
    shape = list(x.shape)
    for axis, dim in sizes.items():
        if isinstance(dim, Symbolic) or isinstance(shape[axis], Symbolic):
            shape[axis] = dim
    return x if tuple(shape) == x.shape else Reshape(tuple(shape))(x)


def equate_axes(a: Tensor, a_axis: int, b: Tensor, b_axis: int) -> tuple[Tensor, Tensor]:
    size = simplest([a.shape[a_axis], b.shape[b_axis]])
    return assume_sizes(a, {a_axis: size}), assume_sizes(b, {b_axis: size})


def broadcastable(*operands: Tensor, ignore_last: int = 0) -> Sequence[Tensor]:
    """The operands, stretched wherever a size that is not a literal 1 may yet turn out to be 1."""
    if all(x.type.is_static for x in operands):
        return operands
    shapes = [x.shape[: x.ndim - ignore_last] for x in operands]
    common = reduce(broadcast_shape, shapes)
    pairs = zip(operands, shapes, strict=True)
    return [stretch_like(x, common + x.shape[len(shape) :]) for x, shape in pairs]


def stretch_like(x: Tensor, shape: Shape) -> Tensor:
    """`x`, such that only its literal 1s are left to broadcast against `shape`."""
    pairs = zip(x.shape, shape[len(shape) - x.ndim :], strict=True)
    return stretch(x, tuple(1 if old == 1 else new for old, new in pairs))


def broadcast_shape(a: Shape, b: Shape) -> Shape:
    ndim = max(len(a), len(b))
    return tuple(map(_broadcast_dim, (1,) * (ndim - len(a)) + a, (1,) * (ndim - len(b)) + b))


def stretch(x: Tensor, shape: Shape) -> Tensor:
    """`x` broadcast to `shape`, rightly whether its unknown sizes prove to be 1 or the target's."""
    x = with_rank(x, len(shape))
    pairs = enumerate(zip(x.shape, shape, strict=True))
    x = assume_sizes(x, {axis: new for axis, (old, new) in pairs if not _may_stretch(old, new)})
    uncertain = any(old not in (1, new) for old, new in zip(x.shape, shape, strict=True))
    return x if x.shape == shape else Broadcast(shape, uncertain)(x)


def always_agree(a: Dim, b: Dim) -> bool:
    """Whether two expressions are equal at many sizes, small and large."""
    return a == b or all(left == right for left, right in _samples(a, b))


def fixed_value(dim: Dim) -> int | None:
    """The one value that `dim` has at many sizes, if it has no other."""
    values = {value for value, _ in _samples(dim, 0)}
    return values.pop() if len(values) == 1 else None


def _may_stretch(old: Dim, new: Dim) -> bool:
    """Whether `old` can be 1 where `new` is not.

    Between formulas in the same names this is judged by samples. That is no proof, but
    `assume_sizes` checks it at run time, and it keeps formulas from piling up.
    """
    if old == new or isinstance(old, int):
        return old == 1
    return names_in([old]) != names_in([new]) or any(a == 1 < b for a, b in _samples(old, new))


@lru_cache(maxsize=1024)
def _samples(a: Dim, b: Dim) -> list[tuple[int, int]]:
    rng, names = random.Random(0), sorted(names_in([a, b]), key=str)
    samples = [{name.text: size for name in names} for size in range(1, 65)]
    samples += [{name.text: rng.randint(1, top) for name in names} for top in _SAMPLE_SIZES]
    return [(int(substitute(a, sizes)), int(substitute(b, sizes))) for sizes in samples]


def _broadcast_dim(a: Dim, b: Dim) -> Dim:
    if a == 1 or b == 1:
        return a * b
    if fixed := [old for old, other in [(a, b), (b, a)] if not _may_stretch(old, other)]:
        return simplest(fixed)
    may_be_empty = [dim for dim in (a, b) if any(name.least == 0 for name in names_in([dim]))]
    return reduce(lambda size, dim: size * min_dim(dim, 1), may_be_empty, max_dim(a, b))
