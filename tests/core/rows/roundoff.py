import numpy as np

import gradir as gr
from gradir.ops.roundoff import ClearRoundoff, TakeCleared
from tests.support.table import Row, booleans


def take_from_either_copy(x, keep):
    """Both tables point to equal rows, as they do in exact arithmetic."""
    rows = gr.constant([2, 0, 2, 1])
    return TakeCleared()(gr.concatenate([x, x]), keep, rows, rows + 3)


ROWS = [
    Row(
        "clear_roundoff",
        lambda x: ClearRoundoff()(x, gr.ones((x.shape[0], 1), x.dtype)),
        ("n", 3),
        reference=np.asarray,
    ),
    Row(
        "take_cleared",
        take_from_either_copy,
        (3, "n"),
        booleans(4),
        reference=lambda x, keep: x[[2, 0, 2, 1]],
    ),
]
