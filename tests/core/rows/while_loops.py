import numpy as np

import gradir as gr
from tests.support.table import Row, integers, positive


def loop_in_python(condition, body, carry, max_steps=10**6):
    for _ in range(max_steps):
        if not condition(carry):
            break
        carry = body(carry)
    return carry


def both(name, function, *operands):
    """`function` takes a module and its loop: gradir's for the row, Python's for its reference."""
    return Row(
        name,
        lambda *xs: function(gr, gr.while_loop, *xs),
        *operands,
        reference=lambda *xs: function(np, loop_in_python, *xs),
    )


def growing(m, loop, x, w):
    """The number of steps depends on both operands."""
    return loop(lambda x: m.mean(x) < 6, lambda x: x * 1.5 + m.sin(x @ w) ** 2, x)


def counted(m, loop, steps, x, w):
    """It takes from 0 steps up to its limit. The gradient reaches `w` through two carries."""

    def body(carry):
        i, a, b = carry
        return i + 1, m.sin(b) + a, a * w

    return loop(lambda carry: carry[0] < steps, body, (0, x, x * 0), 3)[1]


def nested(m, loop, x, w):
    def halved(x):
        return loop(lambda x: m.sum(x * x) > 1, lambda x: x * m.sin(w) / 2, x)

    return loop(lambda x: m.sum(x) < 9, lambda x: x + 1 + halved(x) / 2, x)


ROWS = [
    both("while_loop", growing, positive("n", 3), (3, 3)),
    both("while_loop with a limit", counted, integers(2, 6), ("n", 3), (3,)),
    both("while_loop of no step or one", counted, integers(0, 2), ("n", 3), (3,)),
    both("while_loop nested", nested, positive(2), (2,)),
]
