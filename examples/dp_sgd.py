"""Trains on digits with differential privacy (DP-SGD), by one ONNX file and plain onnxruntime.

A step clips the gradient of each example, sums them and adds Gaussian noise (Abadi et al., 2016).
gr.vmap gives the gradients of all examples at once, so the file holds no loop.

The noise follows from the state `random/counter`, which must stay secret, and its generator is not
a cryptographic one. Only the weights are private: the losses that this script prints are not.

    python examples/dp_sgd.py --out out
"""

import argparse
import math
import secrets
from pathlib import Path

import numpy as np
import onnxruntime
from digits import load_digits
from safetensors.numpy import load_file

import gradir as gr
from gradir import nn, optim

DELTA = 1e-5


class Network:
    """A small CNN. It has no batch norm, which would mix the examples."""

    def __init__(self):
        self.convolutions = [
            nn.Conv2d("conv_1", 1, 16, 8, strides=2, seed=1),
            nn.Conv2d("conv_2", 16, 32, 4, strides=2, padding="VALID", seed=2),
        ]
        self.head = nn.Dense("head", 4 * 4 * 32, 10, seed=3)

    def __call__(self, images):
        x = images
        for convolution in self.convolutions:
            x = nn.avg_pool(gr.tanh(convolution(x)), 2, 1, "VALID")
        return self.head(x.reshape(x.shape[0], -1))


def private_step(network, images, parameters, options):
    labels = gr.input("labels", ("batch",), "int64")

    def clipped_gradients(image, label):
        loss = nn.cross_entropy(label[None], network(image[None]))
        found = gr.gradients(loss, parameters)
        norm = gr.sqrt(sum(gr.sum(dw * dw) for dw in found))
        return loss, [dw * (options.clip / gr.maximum(norm, options.clip)) for dw in found]

    losses, clipped = gr.vmap(clipped_gradients)(images, labels)
    gradients = {}
    for w, each in zip(parameters, clipped, strict=True):
        noise = gr.random.normal(w.shape, stddev=options.noise * options.clip)
        gradients[w] = (each.sum(0) + noise) / options.batch_size  # the true size is private too
    optimizer = optim.SGD(options.lr, momentum=0.9)
    return gr.training_step(gr.Graph({"loss": gr.mean(losses)}), optimizer, gradients=gradients)


def train(path, digits, options):
    """The state after training. This needs only the step's files and onnxruntime."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    state = load_file(path.with_suffix(".safetensors"))
    seed = secrets.randbits(62) if options.seed is None else options.seed
    state["random/counter"] = np.array(seed, np.int64)
    rng, count = np.random.default_rng(seed), len(digits.labels)
    for step in range(1, options.steps + 1):
        rows = rng.random(count) < options.batch_size / count  # as the accounting assumes
        feeds = {"image": digits.images[rows], "labels": digits.labels[rows], **state}
        loss, *following = session.run(["loss", *(f"{name}.next" for name in state)], feeds)
        state = dict(zip(state, following, strict=True))
        if step % max(options.steps // 10, 1) == 0:
            print(f"step {step:4}: loss {loss:.3f}")
    return state


def epsilon(rate, noise, steps):
    """The privacy spent at DELTA, from the Renyi divergence of the sampled Gaussian mechanism."""

    def bound(order):
        terms = [
            math.log(math.comb(order, k))
            + (order - k) * math.log1p(-rate)
            + k * math.log(rate)
            + k * (k - 1) / (2 * noise**2)
            for k in range(order + 1)
        ]
        return (steps * np.logaddexp.reduce(terms) - math.log(DELTA)) / (order - 1)

    return min(map(bound, range(2, 65)))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=250, help="on average")
    parser.add_argument("--clip", type=float, default=1.0, help="the most norm of one gradient")
    parser.add_argument("--noise", type=float, default=1.5, help="its deviation, in units of clip")
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--seed", type=int, help="repeats a run, which is then not private")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the files")
    options = parser.parse_args(arguments)
    training, held_out = load_digits()
    rate = options.batch_size / len(training.labels)
    if not 0 < rate < 1 or min(options.clip, options.noise) <= 0:
        parser.error("--clip and --noise must be positive, and a batch only a part of the data")

    network, images = Network(), gr.input("image", ("batch", 28, 28, 1))
    model = gr.Graph({"logits": network(images)})
    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / "dp_step.onnx"
    step = private_step(network, images, list(model.parameters.values()), options)
    gr.save(gr.optimize(step, device="cpu"), path)

    trained = model.with_state(train(path, training, options))
    gr.save(trained, options.out / "dp_model.onnx")
    logits = gr.compile(trained).run({"image": held_out.images})["logits"]
    accuracy = np.mean(logits.argmax(1) == held_out.labels)
    spent = epsilon(rate, options.noise, options.steps)
    print(f"accuracy {accuracy:.1%} on held-out digits, at epsilon {spent:.2f} and delta {DELTA}")
    return accuracy, spent


if __name__ == "__main__":
    main()
