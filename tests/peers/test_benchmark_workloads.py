"""Every framework's version of a benchmark workload is the same training run."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.frameworks import in_gradir, in_jax, in_torch
from benchmarks.steps import make_job
from benchmarks.workloads import WORKLOADS, Data


def shrunk(data):
    sizes = [min(size, 16) for size in data.shape[1:3]] if len(data.shape) > 2 else data.shape[1:]
    return Data((min(data.shape[0], 4), *sizes, *data.shape[3:]), data.classes)


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_losses_agree(name):
    workload = replace(
        WORKLOADS[name], data={k: shrunk(v) for k, v in WORKLOADS[name].data.items()}
    )
    job = make_job(workload, "cpu", threads=1)
    steps = [module.prepare(job) for module in (in_gradir, in_torch, in_jax)]
    ours, *peers = ([step(index) for index in range(3)] for step in steps)
    for losses in peers:
        np.testing.assert_allclose(ours, losses, rtol=1e-3)
