"""What the segmentation and the detection example share: their flags and their training."""

import argparse
import math

import numpy as np

import gradir as gr
from gradir import optim

BATCH_SIZE = 16


def parse(description, arguments, *, epochs, output):
    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    parser.add_argument("--precision", choices=["float32", "float16"], default="float16")
    parser.add_argument("--loss-scale", default="auto", help="none, a number, dynamic or adaptive")
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--scenes", type=int, default=3200, help="how many to train on")
    parser.add_argument("--held-out", type=int, default=500, help="how many to score on")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--output", default=output, help="where the picture goes")
    return parser.parse_args(arguments)


def fit(graph, data, learning_rate, options):
    """Train on `data`, and return the state."""
    steps = options.epochs * math.ceil(options.scenes / BATCH_SIZE)
    schedule = optim.warmup(optim.cosine_decay(learning_rate, steps), max(steps // 20, 1))
    step = gr.training_step(
        graph,
        optim.Adam(schedule, beta2=0.99),
        precision=options.precision,
        loss_scale=options.loss_scale,
    )
    session = gr.compile(step, threads=options.threads)
    gr.runtime.train(session, data, epochs=options.epochs, batch_size=BATCH_SIZE, seed=options.seed)
    return session.state


def predict(outputs, state, images, options):
    """The `outputs` for `images`, at the precision that they were trained in."""
    graph = gr.Graph(outputs).with_state(state)
    graph = gr.passes.mixed_precision(graph) if options.precision == "float16" else graph
    session = gr.compile(graph, threads=options.threads)
    parts = [session.run({"images": images[i : i + 50]}) for i in range(0, len(images), 50)]
    return [np.concatenate([part[name] for part in parts]) for name in outputs]
