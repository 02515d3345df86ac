"""Scatters that imported models use, and the indices of batched pools."""

import numpy as np

import gradir as gr
from gradir.ops.gather import IndexInExample
from gradir.ops.scatter import scatter_max
from tests.support.table import Row, integers


def raised(x, indices, updates):
    result = x.copy()
    np.maximum.at(result, (np.arange(len(x))[:, None], indices), updates)
    return result


ROWS = [
    Row(
        "scatter-max",
        lambda x, indices, updates: scatter_max(x, indices, updates, 1),
        *[("n", 4), integers(0, 4, "n", 5), ("n", 5)],
        reference=raised,
    ),
    Row(
        "index in example",
        lambda i: IndexInExample(5)(i + gr.arange(i.shape[0])[:, None] * 5),
        integers(0, 5, "n", 2),
        reference=np.asarray,
    ),
]
