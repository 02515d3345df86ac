"""Stand-ins for the C compiler, and a small graph to compile with them."""

import shlex

import numpy as np

import gradir as gr

X = np.random.default_rng(0).normal(size=(64, 48)).astype("float32")
W = np.random.default_rng(1).normal(size=(48, 64)).astype("float32") / 7


def script(path, text):
    """A shell script at `path`, as the command that runs it."""
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return shlex.quote(str(path))


def failing_on_kernels(path):
    """A compiler that builds the bridge, and reports an error in any file of kernels."""
    return script(
        path,
        """for file; do
             case "$file" in *.c) if grep -q LANES "$file"; then
               echo "$file:1:1: error: out of registers" >&2; exit 1
             fi;; esac
           done
           exec cc "$@"
        """,
    )


def small_step():
    """Just large enough for kernels="auto" to compile it."""
    y = gr.tanh(gr.input("x", ("batch", 48)) @ gr.parameter("w", W))
    return gr.training_step(gr.Graph({"loss": gr.sum(y)}), gr.optim.SGD(0.5))


def assert_steps_rightly(session):
    y = np.tanh(X.astype("float64") @ W)
    np.testing.assert_allclose(session.run({"x": X})["loss"], y.sum(), atol=1e-3)
    np.testing.assert_allclose(session.state["w"], W - 0.5 * X.T @ (1 - y * y), atol=1e-4)
