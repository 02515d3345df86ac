import numpy as np

import gradir as gr
from tests.support.table import Row, integers


def recurrence(reverse):
    def build(xs, h, w):
        last, ys = gr.scan(lambda h, x: (gr.tanh(h @ w.T + x), h * x), h, xs, reverse=reverse)
        return ys + last

    def reference(xs, h, w):
        ys = np.empty_like(xs)
        for t in range(len(xs))[:: -1 if reverse else 1]:
            h, ys[t] = np.tanh(h @ w.T + xs[t]), h * xs[t]
        return ys + h

    name = "scan-reverse" if reverse else "scan"
    return Row(name, build, ("h", "n", 2), ("n", 2), (2, 2), reference=reference)


def swapping_carry(a, b, w):
    """The gradient reaches `w` only through a chain of carries, beside an integer one."""

    def step(carry, _):
        a, b, c, count = carry
        return (b * count.astype(b.dtype), gr.sin(c), a * w, count + 1), None

    return gr.scan(step, (a, b, gr.ones_like(a), 1), length=4)[0][0]


def nested(xs, w):
    def row(total, x):
        def element(value, item):
            return gr.cond(item > 0, lambda: gr.sin(value * w + item), lambda: value - item), None

        return gr.scan(element, total, x)[0], total

    return gr.scan(row, w, xs)[1]


def branches(flag, x, w):
    a, b = gr.cond(flag > 0, lambda: (gr.sin(x @ w), x), lambda: (gr.exp(x[:, :2]), x * x))
    return a * b[:, 1:]


ROWS = [
    recurrence(reverse=False),
    recurrence(reverse=True),
    Row("scan-chain-of-carries", swapping_carry, (3,), (3,), (3,)),
    Row("scan-nested-with-cond", nested, ("n", 3), (2,)),
    Row(
        "scan-as-map",
        lambda xs, w: gr.scan(lambda _, x: (None, x * w), None, xs)[1],
        ("n", 2),
        (2,),
        reference=np.multiply,
    ),
    Row(
        "scan-possibly-empty",
        lambda xs: gr.scan(lambda c, x: (gr.sin(c) * x, None), xs[0], xs[1:])[0],
        ("n", 2),
    ),
    Row("cond-true", branches, integers(1, 2), ("n", 3), (3, 2)),
    Row("cond-false", branches, integers(0, 1), ("n", 3), (3, 2)),
]
