"""Every framework's version of a benchmark workload is the same training run."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from benchmarks import networks
from benchmarks.frameworks import in_gradir, in_jax, in_torch
from benchmarks.steps import make_job
from benchmarks.workloads import CPU_WORKLOADS, WORKLOADS, Data

# Deep batch norms over a few pixels magnify rounding errors, so those get more, and small steps.
SIDES = {"deeplab": 33, "mobilenet": 64, "resnet-50": 64}
CHANGES = {
    "deeplab": {"learning_rate": 1e-6},
    "gpt-2": {"loss": partial(networks.gpt2, depth=1)},
    "mobilenet": {"learning_rate": 1e-5},
    "resnet-50": {"learning_rate": 1e-6},
}


def small_job(name):
    def shrunk(data):
        side, (batch, *sizes) = SIDES.get(name, 16), data.shape
        if len(sizes) > 1 or data.classes:
            sizes[:2] = [min(size, side) for size in sizes[:2]]
        return Data((min(batch, 4), *sizes), data.classes)

    data = {key: shrunk(each) for key, each in WORKLOADS[name].data.items()}
    return make_job(replace(WORKLOADS[name], data=data, **CHANGES.get(name, {})), "cpu", threads=1)


def first_losses(module, job):
    step = module.prepare(job)
    return [step(index) for index in (0, 1, 0)]


@pytest.mark.parametrize("name", [*CPU_WORKLOADS, "resnet-50", "gpt-2"])
def test_the_losses_agree(name):
    job = small_job(name)
    ours = first_losses(in_gradir, job)
    for peer in (in_torch, in_jax):
        np.testing.assert_allclose(ours, first_losses(peer, job), rtol=1e-3)


def test_the_losses_agree_in_float16():
    job = replace(small_job("transformer"), precision="float16")
    np.testing.assert_allclose(first_losses(in_gradir, job), first_losses(in_torch, job), rtol=5e-3)
