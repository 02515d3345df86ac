"""Ops that only imported models use."""

import numpy as np

from gradir.ops import trigonometry
from gradir.ops.determinant import Det
from gradir.ops.remainder import Remainder
from tests.support.table import Operand, Row, positive

WITHIN_ONE = Operand(("n", 4), lambda rng, shape: rng.uniform(-0.8, 0.8, shape))
ABOVE_ONE = Operand(("n", 4), lambda rng, shape: rng.uniform(1.2, 3, shape))

ROWS = [
    *[
        Row(name, getattr(trigonometry, name)(), WITHIN_ONE, on_cuda=False)
        for name in ["Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Atanh"]
    ],
    Row("Acosh", trigonometry.Acosh(), ABOVE_ONE, on_cuda=False),
    Row("determinant", Det(), ("n", 3, 3), reference=np.linalg.det, on_cuda=False),
    Row("remainder", Remainder(), ("n", 4), positive(4), reference=np.fmod),
]
