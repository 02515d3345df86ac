"""Random programs that run on tensors and on arrays alike, for property tests."""

import numpy as np

import gradir as gr


def _axis(rng, x):
    return int(rng.integers(-x.ndim, x.ndim))


def _bound(rng):
    return None if rng.random() < 0.4 else int(rng.integers(-3, 4))


def _slice(m, rng, x, other):
    return x[
        tuple(
            slice(_bound(rng), _bound(rng), rng.choice([1, 1, 2, -1, -2]))
            if rng.random() < 0.4
            else slice(None)
            for _ in x.shape
        )
    ]


def _combine(m, rng, x, other):
    other = other if other.shape == x.shape else m.sum(other)
    return rng.choice([m.add, m.subtract, m.multiply])(*[x, other][:: rng.choice([1, -1])])


def _product(m, rng, x, other):
    x = m.expand_dims(x, 0) if x.ndim == 1 else x
    return m.sin(x @ m.swapaxes(x, -1, -2) if rng.random() < 0.5 else m.swapaxes(x, -1, -2) @ x)


def _cut_and_join(m, rng, x, other):
    axis = _axis(rng, x)
    return m.split(m.concatenate([x, -x], axis), 2, axis)[rng.integers(2)]


STEPS = [
    _slice,
    _combine,
    _combine,
    _product,
    _cut_and_join,
    lambda m, rng, x, _: -x,
    lambda m, rng, x, _: m.sin(x),
    lambda m, rng, x, _: 1 / (2 + x * x),
    lambda m, rng, x, _: x * float(rng.choice([1, -1, 0.5, 2])),
    lambda m, rng, x, _: float(rng.choice([0, 1])) - x,
    lambda m, rng, x, _: m.where(~(x < 0.3), x, 0.5 * x),
    lambda m, rng, x, _: m.ones_like(x) * m.sum(x, _axis(rng, x), keepdims=True),
    lambda m, rng, x, _: m.transpose(x, [int(axis) for axis in rng.permutation(x.ndim)]),
    lambda m, rng, x, _: m.flip(x, _axis(rng, x)),
    lambda m, rng, x, _: m.pad(x, rng.integers(0, 2, (x.ndim, 2)).tolist()),
    lambda m, rng, x, _: m.reshape(x, x.shape[::-1]),
    lambda m, rng, x, _: m.sum(x, _axis(rng, x), keepdims=bool(x.ndim == 1 or rng.integers(2))),
    lambda m, rng, x, _: m.expand_dims(x, _axis(rng, x)) if x.ndim < 4 else x,
    lambda m, rng, x, _: m.broadcast_to(x, (2, *x.shape)) if x.ndim < 4 else x,
]


def random_program(seed, x, length=8):
    """The same seed gives the same function, of a tensor or of an array."""
    rng, module = np.random.default_rng(seed), gr if isinstance(x, gr.Tensor) else np
    values = [x]
    for _ in range(length):
        step = STEPS[rng.integers(len(STEPS))]
        values.append(step(module, rng, values[-1], values[rng.integers(len(values))]))
    return values[-1]
