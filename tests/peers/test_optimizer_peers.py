"""Each optimizer against PyTorch's, over 20 steps of a small network on changing batches."""

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

import gradir as gr
from gradir import optim
from tests.support.checks import assert_close

STEPS = 20
RNG = np.random.default_rng(0)
START = {"w": RNG.normal(size=(5, 7)), "b": RNG.normal(size=7), "v": RNG.normal(size=(7, 3))}
BATCHES = RNG.normal(size=(STEPS, 6, 5))

# Our class and options, and PyTorch's.
RULES = {
    "sgd": (optim.SGD, {}, torch.optim.SGD, {}),
    "momentum": (optim.SGD, {"momentum": 0.9}, torch.optim.SGD, {"momentum": 0.9}),
    "nesterov": (
        optim.SGD,
        {"momentum": 0.8, "nesterov": True},
        torch.optim.SGD,
        {"momentum": 0.8, "nesterov": True},
    ),
    "adam": (optim.Adam, {}, torch.optim.Adam, {}),
    "adam-options": (
        optim.Adam,
        {"beta1": 0.0, "beta2": 0.7, "epsilon": 0.1},
        torch.optim.Adam,
        {"betas": (0.0, 0.7), "eps": 0.1},
    ),
    "adamw": (optim.AdamW, {}, torch.optim.AdamW, {}),
    "rmsprop": (optim.RMSProp, {}, torch.optim.RMSprop, {}),
    "rmsprop-options": (
        optim.RMSProp,
        {"decay": 0.9, "momentum": 0.5, "centered": True, "epsilon": 0.1},
        torch.optim.RMSprop,
        {"alpha": 0.9, "momentum": 0.5, "centered": True, "eps": 0.1},
    ),
}
SCHEDULES = {
    "constant": (0.02, lambda o: lr_scheduler.ConstantLR(o, 1.0)),
    "cosine": (
        optim.cosine_decay(0.02, STEPS, 0.001),
        lambda o: lr_scheduler.CosineAnnealingLR(o, STEPS, 0.001),
    ),
    "linear": (optim.linear_decay(0.02, 12, 0.002), lambda o: lr_scheduler.LinearLR(o, 1, 0.1, 12)),
    "exponential": (
        optim.exponential_decay(0.02, 2, 0.81),
        lambda o: lr_scheduler.ExponentialLR(o, 0.9),
    ),
    "steps": (optim.step_decay(0.02, [5, 12]), lambda o: lr_scheduler.MultiStepLR(o, [5, 12])),
    "warmup": (optim.warmup(0.02, 5), lambda o: lr_scheduler.LinearLR(o, 0.2, 1, 4)),
}
CASES = [
    {},
    {"dtype": "float64"},
    {"weight_decay": 0.1},
    {"clip_norm": 1.5},
    {"weight_decay": 0.1, "clip_norm": 1.5, "schedule": "cosine", "frozen": ["b"]},
    *({"schedule": name} for name in list(SCHEDULES)[1:]),
]


def loss_of(module, x, w, b, v):
    return ((module.tanh(x @ w + b) @ v - 1) ** 2).mean()


def ours(rule, dtype="float32", schedule="constant", frozen=(), **shared):
    parameters = [gr.parameter(name, value, dtype) for name, value in START.items()]
    graph = gr.Graph({"loss": loss_of(gr, gr.input("x", ("batch", 5), dtype), *parameters)})
    optimizer = rule[0](SCHEDULES[schedule][0], **rule[1], **shared)
    session = gr.compile(gr.training_step(graph, optimizer, frozen=frozen), device="cpu", threads=1)
    for batch in BATCHES:
        session.run({"x": batch})
    return session.state


def theirs(rule, dtype="float32", schedule="constant", frozen=(), clip_norm=None, **shared):
    parameters = {
        name: torch.tensor(value.astype(dtype), requires_grad=name not in frozen)
        for name, value in START.items()
    }
    optimizer = rule[2](parameters.values(), lr=0.02, **rule[3], **shared)
    scheduler = SCHEDULES[schedule][1](optimizer)
    for batch in BATCHES:
        optimizer.zero_grad()
        loss_of(torch, torch.tensor(batch.astype(dtype)), **parameters).backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(parameters.values(), clip_norm)
        optimizer.step()
        scheduler.step()
    return {name: tensor.detach().numpy() for name, tensor in parameters.items()}


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("name", RULES)
def test_parameters_move_as_in_pytorch(name, case):
    found, tolerance = ours(RULES[name], **case), 1e-10 if "dtype" in case else 1e-4
    for key, expected in theirs(RULES[name], **case).items():
        assert_close(found[key] - START[key], expected - START[key], tolerance, key)
