"""The self-test: a small training step through generated kernels and cuDNN, checked on the CPU.

Drivers, GPUs and libraries come in more combinations than can be tested before a release.
"""

from __future__ import annotations

import platform
from collections.abc import Mapping
from functools import cache

import numpy as np
import onnxruntime as ort

from gradir import nn, ops, optim
from gradir.ir import CPU, FLOAT16, FLOAT32, Array, Graph, Target, Tensor
from gradir.ir.errors import GradirError
from gradir.passes.backends import backend_for
from gradir.passes.pipeline import Options
from gradir.passes.plan import lower
from gradir.passes.training import training_step
from gradir.release import release
from gradir.runtime.cache import cached
from gradir.runtime.compiler import ToolchainError
from gradir.runtime.cuda.driver import device
from gradir.runtime.cuda.toolchain import CudaToolchain
from gradir.runtime.devices import cuda_problem
from gradir.runtime.executable import Executable
from gradir.runtime.loading import CudaOptions, Settings
from gradir.runtime.state import StateBuffers

_STEPS = 4  # two are captured, one for each side of the state, and two are replayed
_TOLERANCE = 0.02  # a part of the step is in float16
_SETTINGS = Settings(threads=1, cuda=CudaOptions(tf32=False, cudnn_search="heuristic"))


@cache
def self_test_problem(target: Target) -> str | None:
    """How the self-test fails on this GPU, or None. A pass is remembered on disk."""
    if target == CPU or cuda_problem(target):
        return None
    versions = platform.node(), release(), ort.__version__, *CudaToolchain(target).versions()
    try:
        cached("self-test", repr(versions).encode(), lambda: _run_self_test(target))
    except GradirError as error:
        return f"the self-test fails on {target}: {error.cause}"
    except Exception as error:  # NVIDIA's bindings raise built-in errors of any kind
        return f"the self-test fails on {target}: {error!r}"
    return None


def _run_self_test(target: Target) -> bytes:
    step = sample_step(half_attention=device(target.index).architecture >= 80)
    expected, found = _changes(step, CPU, generated=False), _changes(step, target, generated=True)
    for name, change in expected.items():
        error = np.linalg.norm(found[name] - change) / np.linalg.norm(change)
        if not error < _TOLERANCE:
            raise ToolchainError(f"{name!r} trains differently than on the CPU, by {error:.0%}")
    return b"passed"


def sample_step(*, half_attention: bool) -> Graph:
    """A step with each kind of kernel. cuDNN's attention needs float16, and Ampere or later."""
    rng = np.random.default_rng(0)

    def weights(name: str, *shape: int) -> Tensor:
        return ops.parameter(name, rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape))

    images, tokens = ops.input("images", (4, 16, 16, 3)), ops.input("tokens", (4, 16), "int64")
    x = nn.conv2d(images, weights("strided", 3, 3, 3, 32), 2, "SAME")
    x = nn.max_pool(nn.relu(nn.BatchNorm("norm", 32)(x, training=True)), 2, 2, "VALID")
    x = nn.conv2d(x, weights("atrous", 3, 3, 32, 32), 1, "SAME", dilations=2)
    x = nn.LayerNorm("layer_norm", 32)(x.reshape(4, 16, 32) + weights("table", 10, 32)[tokens])
    heads = ops.swapaxes(x.reshape(4, 16, 2, 16), 1, 2)
    heads = heads.astype(FLOAT16 if half_attention else FLOAT32)
    mixed = nn.attention(heads, heads, heads, causal=True, scale=0.1).astype(FLOAT32)
    logits = ops.swapaxes(mixed, 1, 2).reshape(x.shape) @ weights("head", 32, 10)
    loss = nn.sparse_softmax_cross_entropy_with_logits(tokens, logits).sum()
    return training_step(Graph({"loss": loss}), optim.SGD(1e-5))


def _changes(step: Graph, target: Target, *, generated: bool) -> Mapping[str, Array]:
    """What a few steps add to each parameter."""
    backend, rng = backend_for(target), np.random.default_rng(0)
    executable = Executable(lower(step, Options(backend=backend), generated=generated), _SETTINGS)
    state = StateBuffers({name: step.state[name] for name in step.updates}, backend)
    for _ in range(_STEPS):
        images = rng.standard_normal((4, 16, 16, 3), np.float32)
        executable.step({"images": images, "tokens": rng.integers(10, size=(4, 16))}, state)
    trained = state.read()
    return {name: trained[name] - step.state[name] for name in step.parameters}
