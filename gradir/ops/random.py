"""Random numbers as a pure function of saved state, so that any step can be replayed.

A draw is a hash of the graph's seed, its step counter, the draw's own stream, and the position.
Inside a loop, the number of the iteration joins them.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from numbers import Integral, Real
from weakref import WeakKeyDictionary

import numpy as np

from gradir.ir import (
    Array,
    Assign,
    Dim,
    DType,
    Emitter,
    Input,
    Node,
    Op,
    OptionError,
    Scalar,
    Shape,
    ShapeError,
    Tensor,
    TensorType,
    Variable,
    derived_from,
    product,
    upstream,
)
from gradir.ir.arrays import frozen_copy
from gradir.ir.leaves import NamedLeaf
from gradir.ir.origin import scoped_name
from gradir.ir.streams import RANDOM_ORIGIN, new_stream
from gradir.ir.types import broadcast_shapes, require_kind
from gradir.ops.creation import arange
from gradir.ops.effects import assign
from gradir.ops.elementwise import Elementwise
from gradir.ops.looping import loop_positions
from gradir.ops.slicing import split_by_sizes
from gradir.ops.statistics import wide_type

SEED = "random/seed"
"""The name of the state that selects all of a graph's noise. No step changes it."""
COUNTER = "random/counter"
"""The name of the state that counts a graph's runs."""

# Unrelated odd numbers, so that no nearby seeds, steps and positions meet in one sum.
_PER_SEED, _PER_STEP, _PER_CELL = 0xD1342543DE82EF95, 0xDA942042E4DD58B5, 0x9E3779B97F4A7C15


class Scramble(Elementwise):
    """The output function of SplitMix64 (Steele, Lea and Flood, 2014), on uint64."""

    kinds = "u"
    _ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, None))

    def evaluate(self, x: Array) -> Array:
        for shift, factor in self._ROUNDS:
            x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor or 1)
        return x

    def expression(self, x: Scalar) -> Scalar:
        for shift, factor in self._ROUNDS:
            x = (x ^ (x >> shift)) * (factor or 1)
        return x

    def to_onnx(self, emit: Emitter, x: str) -> str:
        for shift, factor in self._ROUNDS:
            high = emit.node("BitShift", x, emit.constant(shift, np.uint64), direction="RIGHT")
            x = emit.node("BitwiseXor", x, high)
            x = emit.node("Mul", x, emit.constant(factor, np.uint64)) if factor else x
        return x


_draws_by_leaf: WeakKeyDictionary[Op, Counter[str]] = WeakKeyDictionary()
_draws_without_leaf: Counter[str] = Counter()
_loaded_sizes: WeakKeyDictionary[Op, int] = WeakKeyDictionary()


@cache
def _shared_state() -> tuple[Tensor, Tensor]:
    """Nodes never change, so all graphs share these. Each session has its own copy of the state."""
    with derived_from(RANDOM_ORIGIN):
        zero = frozen_copy(np.int64(0))
        seed, counter = (
            Variable(n, zero, trainable=False, is_default=True)() for n in (SEED, COUNTER)
        )
        return seed, _counted(counter)


@cache
def _counted(counter: Tensor) -> Tensor:
    """The counter, with the effect that any run which reads it advances it."""
    with derived_from(RANDOM_ORIGIN):
        return assign(counter, counter + 1, carrier=counter)


@cache
def _key_of(seed: Tensor, count: Tensor) -> Tensor:
    with derived_from(RANDOM_ORIGIN):
        return seed.astype("uint64") * _PER_SEED + count.astype("uint64") * _PER_STEP


def reserve_streams(leaves: Iterable[Tensor], size: int) -> None:
    """Keep new masks of these leaves apart from those of their loaded graph of `size` nodes."""
    _loaded_sizes.update((leaf.op, size) for leaf in leaves)


def _step_key(nodes: Sequence[Node]) -> Tensor:
    """A graph that was loaded or given state has its own seed and counter: go on with those."""
    own = {node.op.name: node.outputs[0] for node in nodes if isinstance(node.op, Variable)}
    if SEED not in own or COUNTER not in own:
        return _key_of(*_shared_state())
    counts = [n for n in nodes if isinstance(n.op, Assign) and n.inputs[1] is own[COUNTER]]
    return _key_of(own[SEED], counts[0].outputs[0] if counts else _counted(own[COUNTER]))


def _new_stream(nodes: Sequence[Node], key: Tensor, seed: int | None) -> int:
    """A number that no other mask in the graph has, and that a rebuilt model gets again.

    Masks are numbered by the first input that they depend on, which is new in each build.
    """
    ordered = sorted(nodes, key=lambda node: (not isinstance(node.op, Input), node.origin.site))
    leaves = (node.op for node in ordered if isinstance(node.op, NamedLeaf))
    leaf = next((op for op in leaves if op.name not in (SEED, COUNTER)), None)
    draws = _draws_without_leaf if leaf is None else _draws_by_leaf.setdefault(leaf, Counter())
    place = scoped_name("")
    draws[place] += 1
    # A loaded graph starts counting again, so new masks are told from its own by their depth.
    depth = len(nodes)
    if key is _key_of(*_shared_state()):
        depth = 0 if leaf is None else _loaded_sizes.get(leaf, 0)
    return _stream_named(f"{leaf and leaf.name}|{place}|{draws[place]}|{depth}|{seed}")


def _stream_named(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest())


def _for_this_iteration(key: Tensor) -> Tensor:
    for position in loop_positions():
        key = Scramble()(key) + position.astype("uint64") * _PER_STEP
    return key


def _hashes(count: Dim, stream: int, key: Tensor) -> Tensor:
    return Scramble()(arange(count).astype("uint64") * _PER_CELL + stream + key)


def _random_bits(shape: Shape, stream: int, key: Tensor) -> Tensor:
    """uint32 values whose high bits are uniform.

    Hashing takes a dozen passes, so only the leading and the trailing axes are hashed. An element
    is the wrapping product of its two odd hashes, as in multiply-shift hashing: a single pass.
    """
    cut = (len(shape) + 1) // 2
    leading, trailing = shape[:cut], shape[cut:]
    counts = [product(trailing), product(leading)]
    odd = _hashes(sum(counts), stream, key).astype("uint32") * 2 + 1
    columns, rows = split_by_sizes(odd, counts, 0)
    return rows.reshape(*leading, *[1] * len(trailing)) * columns.reshape(*[1] * cut, *trailing)


def checked_rate(rate: float) -> float:
    if not isinstance(rate, Real) or not 0 <= float(rate) < 1:
        raise OptionError(f"the dropout rate must be a number in [0, 1), not {rate!r}")
    return float(rate)


def keep_mask(
    x: Tensor, rate: float, shape: Shape | None = None, seed: int | None = None
) -> Tensor:
    """Booleans of `shape`, or that of `x`, each of which is false with probability `rate`."""
    shape = x.shape if shape is None else shape
    if broadcast_shapes("drop out", x.type, x.type.with_shape(shape)) != x.shape:
        raise ShapeError(f"a mask of shape {shape} does not broadcast to {x.type}")
    nodes = upstream([x])
    key = _step_key(nodes)
    stream = _new_stream(nodes, key, seed)
    return _random_bits(shape, stream, _for_this_iteration(key)) > int(checked_rate(rate) * 2**32)


def uniform(type: TensorType, stream: str) -> Tensor:
    """Independent floats between 0 and 1, never either. Draws of one name give the same numbers."""
    key = _for_this_iteration(_key_of(*_shared_state()))
    hashes = _hashes(type.size, _stream_named(stream), key)
    values = fractions(hashes, np.finfo(type.dtype).nmant, wide_type(type).dtype)
    return values.astype(type.dtype).reshape(type.shape)


def draw(shape: Shape, seed: int | None = None) -> Tensor:
    """Independent uniform uint64 values, from a new stream."""
    if seed is not None and not isinstance(seed, Integral):
        raise OptionError(f"seed must be an integer, not {seed!r:.60}")
    key = Scramble()(_for_this_iteration(_key_of(*_shared_state())))
    key = Scramble()(key + new_stream() * _PER_CELL)
    return _hashes(product(shape), _stream_named(f"{seed}"), key).reshape(shape)


def fractions(hashes: Tensor, bits: int, dtype: DType) -> Tensor:
    """The highest `bits` of each hash, as the middle of one of 2**bits steps from 0 to 1."""
    steps: Tensor = hashes // 2 ** (64 - bits)
    middles: Tensor = (steps.astype(dtype) + 0.5) * 2.0**-bits
    return middles


def dropout(x: Tensor, rate: float, shape: Shape | None = None, seed: int | None = None) -> Tensor:
    """`x` with a share `rate` of its elements zeroed, and the others scaled to keep the mean."""
    require_kind("drop out", x.type, "f")
    if checked_rate(rate) == 0:
        return x
    return x * (keep_mask(x, rate, shape, seed).astype(x.dtype) * (1 / (1 - rate)))
