import numpy as np

import gradir as gr
from tests.support.table import Row


@gr.custom_gradient
def scaled_exp(x, scale):
    y = gr.exp(x * scale)
    return y, lambda g: (g * y * scale, gr.sum(g * y * x, 0))


def sines(x, w):
    return gr.sin(x @ w)


def jacobian_of_sines(x, w):
    return np.einsum("nk,nm,jk->nkmj", np.cos(x @ w), np.eye(len(x)), w)


ROWS = [
    Row("custom-gradient", scaled_exp, ("n", 3), (3,), reference=lambda x, s: np.exp(x * s)),
    Row(
        "prevent-gradient-off-the-path",
        lambda x: x * gr.prevent_gradient(gr.full(3, 2.0, x.dtype), "no"),
        ("n", 3),
    ),
    Row(
        "jvp",
        lambda x, w, v: gr.jvp(sines(x, w), x, v),
        ("n", 3),
        (3, 2),
        ("n", 3),
        reference=lambda x, w, v: np.cos(x @ w) * (v @ w),
    ),
    Row(
        "jacobian-by-rows",
        lambda x, w: gr.jacobian(sines(x, w), x),
        ("n", 3),
        (3, 2),
        reference=jacobian_of_sines,
    ),
    Row(
        "jacobian-by-columns",
        lambda x, w: gr.jacobian(sines(x, w), w),
        ("n", 3),
        (3, 2),
        reference=lambda x, w: np.einsum("nk,nj,kl->nkjl", np.cos(x @ w), x, np.eye(2)),
    ),
]
