"""How the time and memory of compilation grow with the number of nodes.

Each size runs in a process of its own. Linear growth shows as constant figures per node.

    python -m benchmarks.scaling [--nodes 5000 50000 100000] [--models chain layers]
"""

import argparse
import resource
import sys
import time

import numpy as np

import gradir as gr
from benchmarks import harness
from gradir import nn, optim

WIDTH = 4


def chain(x, nodes):
    """One long elementwise path, with a parameter that every link reads."""
    w = gr.parameter("w", np.ones(WIDTH))
    for _ in range(nodes // 2):
        x = gr.sin(x * w)
    return x


def layers(x, nodes):
    """Residual layers, each with a parameter of its own."""
    rng = np.random.default_rng(0)
    for index in range(nodes // 4):
        x = x + gr.tanh(x @ gr.parameter(f"w{index}", rng.normal(size=(WIDTH, WIDTH)) / nodes))
    return x


def convolutions(x, nodes):
    """Residual dilated convolutions, which give the atrous and layout passes work."""
    rng, x = np.random.default_rng(0), gr.broadcast_to(x[:, None, None], (2, 4, 4, WIDTH))
    for index in range(nodes // 7):
        w = gr.parameter(f"w{index}", rng.normal(size=(3, 3, WIDTH, WIDTH)) / nodes)
        x = x + nn.relu(nn.atrous_conv2d(x, w, 2, "SAME"))
    return x


MODELS = {"chain": chain, "layers": layers, "convolutions": convolutions}
STAGES = ("build", "differentiate", "optimize, load and run")


def peak_bytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def measure(model, nodes):
    """The processor seconds of each stage, and the bytes by which the peak memory grew."""
    before, marks = peak_bytes(), [time.process_time()]
    graph = gr.Graph({"loss": gr.mean(MODELS[model](gr.input("x", (2, WIDTH)), nodes))})
    marks.append(time.process_time())
    step = gr.training_step(graph, optim.SGD(0.1))
    marks.append(time.process_time())
    session = gr.compile(step, device="cpu", kernels="portable", threads=1)
    loss = session.run({"x": np.ones((2, WIDTH))})["loss"]
    marks.append(time.process_time())
    assert np.isfinite(loss)
    return np.diff(marks), peak_bytes() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nodes", type=int, nargs="+", default=[5_000, 50_000])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    rows = []
    for model in options.models:
        for nodes in options.nodes:
            seconds, grown = harness.in_fresh_process(measure, model, nodes)
            per_node = [f"{stage / nodes * 1e6:.0f}" for stage in seconds]
            totals = [f"{seconds.sum():.1f}", f"{grown / nodes / 1024:.1f}"]
            rows.append([model, f"{nodes:,}", *per_node, *totals])
            print(f"{model}, {nodes:,} nodes: {seconds.sum():.1f} s", file=sys.stderr)
    stages = [f"{stage} (µs per node)" for stage in STAGES]
    harness.print_markdown(["model", "forward nodes", *stages, "total (s)", "KiB per node"], rows)


if __name__ == "__main__":
    main()
