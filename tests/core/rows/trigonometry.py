import numpy as np

import gradir as gr
from tests.support.table import Operand, Row

WITHIN_ONE = Operand(("n", 4), lambda rng, shape: rng.uniform(-0.8, 0.8, shape))
ABOVE_ONE = Operand(("n", 4), lambda rng, shape: rng.uniform(1.2, 3, shape))


def like_numpy(name, *operands):
    return Row(name, getattr(gr, name), *operands, reference=getattr(np, name), on_cuda=False)


ROWS = [
    *[like_numpy(name, WITHIN_ONE) for name in ["tan", "arcsin", "arccos", "arctanh"]],
    *[like_numpy(name, ("n", 4)) for name in ["arctan", "sinh", "cosh", "arcsinh"]],
    like_numpy("arccosh", ABOVE_ONE),
    like_numpy("arctan2", ("n", 4), (2, 1, 4)),
]
