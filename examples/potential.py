"""Trains an interatomic potential on forces, and exports it with energy and forces as outputs.

The network gives the energy of one cluster of atoms, and the forces are its negative gradient, so
they conserve energy. gr.vmap batches both. Training differentiates them once more, by the weights.
The file takes any number of clusters and of atoms.

The data is synthetic: an embedded-atom model stands in for a quantum calculation.

    python examples/potential.py --output potential.onnx
"""

import argparse

import numpy as np
import onnxruntime

import gradir as gr
from gradir import nn, optim

CUTOFF = 3.0
"""Atoms further apart do not interact. Lengths are in units of a typical bond."""


def clusters(rng, count, atoms):
    """Positions of shape (count, atoms, 3): some sites of a cubic lattice, shaken."""
    sites = np.stack(np.meshgrid(*[np.arange(3.0)] * 3), -1).reshape(-1, 3)
    chosen = np.stack([rng.permutation(sites)[:atoms] for _ in range(count)])
    return (chosen + rng.uniform(-0.12, 0.12, chosen.shape)).astype(np.float32)


def reference(positions):
    """The true energies and forces: pairs repel, and an atom binds by the root of its density."""
    offsets = np.float64(positions[:, :, None] - positions[:, None])
    distances = np.linalg.norm(offsets, axis=-1) + 1e3 * np.eye(positions.shape[1])
    repulsion, overlap = 0.1 * np.exp(8 * (1 - distances)), np.exp(4 * (1 - distances))
    binding = np.sqrt(overlap.sum(2))
    slopes = -16 * repulsion + 2 * overlap * (1 / binding[:, :, None] + 1 / binding[:, None])
    forces = -((slopes / distances)[..., None] * offsets).sum(2)
    return repulsion.sum((1, 2)) - binding.sum(1), forces


class Potential:
    """Each atom's energy is an MLP of the distances to its neighbours."""

    def __init__(self, features=16, width=32):
        self.centers = np.linspace(0.6, CUTOFF, features)
        self.filter = nn.Dense("filter", features, width, use_bias=False, seed=1)
        self.hidden = nn.Dense("hidden", width, width, seed=2)
        self.output = nn.Dense("output", width, 1, seed=3)

    def energy(self, positions):
        """Of one cluster, (atoms, 3)."""
        atoms = gr.arange(positions.shape[0])
        squares = gr.sum((positions[:, None] - positions) ** 2, -1)
        distances = gr.sqrt(gr.where(gr.equal(atoms[:, None], atoms), CUTOFF**2, squares))
        fade = (gr.cos(gr.minimum(distances / CUTOFF, 1) * np.pi) + 1) / 2
        shells = gr.exp(-12 * (distances[..., None] - self.centers) ** 2) * fade[..., None]
        x = nn.silu(self.filter(shells.sum(1)))
        return self.output(nn.silu(self.hidden(x))).sum()

    def energy_and_forces(self, positions):
        energy = self.energy(positions)
        return energy, -gr.gradients(energy, positions)


def train(steps, batch_size, rng):
    """The trained graph from positions to energy and forces."""
    positions = gr.input("positions", ("clusters", "atoms", 3))
    energy, forces = gr.vmap(Potential().energy_and_forces)(positions)
    # Forces leave a constant for each atom open, which the small term for the energy settles.
    force_error = gr.mean((forces - gr.input("true_forces", forces.shape)) ** 2)
    energy_error = (energy - gr.input("true_energy", energy.shape)) / positions.shape[1]
    loss = force_error + 0.1 * gr.mean(energy_error**2)
    optimizer = optim.Adam(optim.cosine_decay(2e-2, steps))
    session = gr.compile(gr.training_step(gr.Graph({"loss": loss}), optimizer))
    for step in range(1, steps + 1):
        batch = clusters(rng, batch_size, atoms=(6, 12)[step % 2])
        true_energy, true_forces = reference(batch)
        feeds = {"positions": batch, "true_energy": true_energy, "true_forces": true_forces}
        loss = session.run(feeds)["loss"]
        if step % max(steps // 10, 1) == 0:
            print(f"step {step:5}: loss {loss:.5f}")
    return gr.Graph({"energy": energy, "forces": forces}).with_state(session.state)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--output", default="potential.onnx", help="where the model goes")
    options = parser.parse_args(arguments)

    rng = np.random.default_rng(0)
    gr.save(gr.optimize(train(options.steps, options.batch_size, rng)), options.output)

    session = onnxruntime.InferenceSession(options.output, providers=["CPUExecutionProvider"])
    unseen = clusters(rng, 200, atoms=10)
    energy, forces = session.run(["energy", "forces"], {"positions": unseen})
    true_energy, true_forces = reference(unseen)
    force_error = np.linalg.norm(forces - true_forces) / np.linalg.norm(true_forces)
    energy_error = np.linalg.norm(energy - true_energy) / np.linalg.norm(true_energy)
    print(
        f"on clusters of a new size, the relative error is {force_error:.1%} in the forces "
        f"and {energy_error:.1%} in the energy; the model is in {options.output}"
    )
    return force_error, energy_error


if __name__ == "__main__":
    main()
