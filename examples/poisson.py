"""Solves a Poisson equation with a physics-informed network, and plots the result.

The problem is -laplace(u) = f on the unit square, with u = 0 on its edge. The network never sees
the solution: its loss is the equation's residual, so each step takes a parameter gradient through
second derivatives. The whole step is one ONNX graph.

    python examples/poisson.py --output poisson.png
"""

import argparse
from itertools import pairwise

import numpy as np
from matplotlib.figure import Figure

import gradir as gr
from gradir import optim


def exact_solution(x, y):
    return np.sin(np.pi * x) * np.sin(2 * np.pi * y)


def source(x, y):
    return 5 * np.pi**2 * gr.sin(np.pi * x) * gr.sin(2 * np.pi * y)


def network(points, widths, rng):
    """A tanh MLP, times a factor that makes the boundary condition hold exactly."""
    hidden = 4 * points - 2
    for index, (inputs, outputs) in enumerate(pairwise([2, *widths, 1])):
        initial = rng.normal(scale=inputs**-0.5, size=(inputs, outputs))
        hidden = hidden @ gr.parameter(f"layer_{index}/kernel", initial)
        hidden = hidden + gr.parameter(f"layer_{index}/bias", np.zeros(outputs))
        hidden = gr.tanh(hidden) if index < len(widths) else hidden
    x, y = points[:, 0], points[:, 1]
    return hidden[:, 0] * 16 * x * (1 - x) * y * (1 - y)


def laplacian(u, points):
    """Each u depends on its own point alone, so all points can move along an axis at once."""
    return sum(gr.jvp(gr.jvp(u, points, axis), points, axis) for axis in np.eye(2))


def solve(steps, widths, batch_size, seed=0):
    """Train the network, and return a session that maps points to u."""
    rng = np.random.default_rng(seed)
    points = gr.input("points", ("batch", 2))
    u = network(points, widths, rng)
    residual = laplacian(u, points) + source(points[:, 0], points[:, 1])
    optimizer = optim.Adam(optim.cosine_decay(1e-2, steps), beta2=0.99)
    session = gr.compile(gr.training_step(gr.Graph({"loss": gr.mean(residual**2)}), optimizer))
    for step in range(1, steps + 1):
        loss = session.run({"points": rng.uniform(size=(batch_size, 2))})["loss"]
        if step % max(steps // 10, 1) == 0:
            print(f"step {step:5}: mean squared residual {loss:.4f}")
    return gr.compile(gr.Graph({"u": u}).with_state(session.state))


def plot(found, exact, error, path):
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    panels = {"Exact": exact, "Network": found, f"Difference ({error:.3%})": found - exact}
    for axes, (title, values) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        limit = np.abs(values).max()
        image = axes.imshow(
            values, cmap="RdBu_r", vmin=-limit, vmax=limit, origin="lower", extent=(0, 1, 0, 1)
        )
        axes.set(title=title, xlabel="x", ylabel="y")
        figure.colorbar(image)
    figure.savefig(path, dpi=110)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 64, 64, 64])
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--output", default="poisson.png", help="where the plot goes")
    options = parser.parse_args(arguments)

    solution = solve(options.steps, options.widths, options.batch_size)
    x, y = np.meshgrid(*[np.linspace(0, 1, 101)] * 2)
    grid = np.stack([x.ravel(), y.ravel()], axis=1)
    found, exact = solution.run({"points": grid})["u"].reshape(x.shape), exact_solution(x, y)
    error = np.linalg.norm(found - exact) / np.linalg.norm(exact)
    plot(found, exact, error, options.output)
    print(f"relative L2 error {error:.3%}; the plot is in {options.output}")
    return error


if __name__ == "__main__":
    main()
