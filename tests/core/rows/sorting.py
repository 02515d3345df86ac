"""Sorting, and adding at indices."""

import numpy as np

import gradir as gr
from tests.support.table import Row, integers

CUBE = ("n", "h", 4)


def added_at(x, index, updates):
    np.add.at(x := x.copy(), index, updates)
    return x


ROWS = [
    Row("sort", lambda x: gr.sort(x, 1), CUBE, reference=lambda x: np.sort(x, 1)),
    Row(
        "sort all, descending",
        lambda x: gr.sort(x, None, descending=True),
        ("n", 4),
        reference=lambda x: np.sort(x, None)[::-1],
    ),
    Row(
        "argsort with ties",
        gr.argsort,
        integers(0, 3, "n", "h", dtype="int32"),
        reference=lambda x: np.argsort(x, kind="stable"),
    ),
    Row(
        "scatter_add of slices",
        lambda x, i, updates: gr.scatter_add(x, i, updates, 1),
        CUBE,
        integers(-6, 6, 2, "w"),
        ("n", 2, "w", 4),
        reference=lambda x, i, updates: added_at(x, np.s_[:, i], updates),
    ),
    Row(
        "scatter_add of one row",
        gr.scatter_add,
        ("h", 4),
        integers(0, 6, "w"),
        (4,),
        reference=added_at,
    ),
    Row(
        "scatter_add of elements",
        lambda x, i, updates: gr.scatter_add(x, i, updates, -1),
        ("n", 4),
        integers(-4, 4, "n", "w"),
        ("n", "w"),
        reference=lambda x, i, updates: added_at(x, (np.arange(len(x))[:, None], i), updates),
    ),
]
