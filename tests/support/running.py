"""Runs a function of arrays, and its gradients, in every way that a user can."""

import numpy as np

import gradir as gr
from tests.support.checks import assert_close, run_exported


def run(function, *arrays, free=()):
    """The results of `function` as a list. The first array's `free` axes are dynamic.

    The compiled graph and the unoptimised file must agree.
    """
    feeds = {f"x{i}": as_array(array) for i, array in enumerate(arrays)}
    inputs = [
        gr.input(
            k, [f"n{a}" if k == "x0" and a in free else n for a, n in enumerate(v.shape)], v.dtype
        )
        for k, v in feeds.items()
    ]
    results = function(*inputs)
    results = [results] if isinstance(results, gr.Tensor) else results
    graph = gr.Graph({f"y{i}": y for i, y in enumerate(results)}, inputs=inputs)
    compiled, exported = gr.compile(graph, device="cpu").run(feeds), run_exported(graph, feeds)
    for name in graph.outputs:
        assert_close(exported[name], compiled[name], label=name)
    return list(compiled.values())


def run_with_gradients(function, *arrays, free=(), cotangent=None):
    """The result, and then its gradient by each float array."""

    def both(*inputs):
        y = function(*inputs)
        return [y, *gr.gradients(y, [x for x in inputs if x.type.is_float], cotangent)]

    return run(both, *arrays, free=free)


def as_array(value):
    """Lists become float32."""
    return value if isinstance(value, np.ndarray) else np.array(value, "float32")
