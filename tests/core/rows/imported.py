"""Ops that only imported models use."""

import numpy as np

from gradir.ops.determinant import Det
from gradir.ops.remainder import Remainder
from tests.support.table import Row, positive

ROWS = [
    Row("determinant", Det(), ("n", 3, 3), reference=np.linalg.det, on_cuda=False),
    Row("remainder", Remainder(), ("n", 4), positive(4), reference=np.fmod),
]
