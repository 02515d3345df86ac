"""The real CUDA toolchain on the stub GPU, with its generated kernels under emulation.

NumPy stands in for cuDNN and cuBLAS.
"""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np

from gradir.ir import transform
from gradir.ops.products import MatMul
from gradir.passes import plan
from gradir.passes.cuda.ops import TransposedMatMul
from gradir.runtime import planning
from gradir.runtime.cuda import nvrtc, self_test, toolchain
from tests.support import emulation
from tests.support.stub_gpu.kernels import Interpreted, array_at


class EmulatedToolchain:
    def __init__(self, gpu, patch):
        self.launches = 0
        self.library_factor = 1
        """Anything else spoils the results of cuDNN and cuBLAS."""
        self._gpu = gpu
        device = SimpleNamespace(architecture=90)
        patch.setattr(nvrtc, "compile_cached", lambda source, architecture: source)
        patch.setattr(toolchain, "Module", self._load)
        patch.setattr(toolchain, "choose_plan", self._choose_plan)
        patch.setattr(toolchain.CudaToolchain, "versions", lambda _: ("emulated",))
        for module in (toolchain, self_test):
            patch.setattr(module, "device", lambda index: device)
        for module in (planning, self_test):
            patch.setattr(module, "lower", _with_interpreted_products)

    def _enqueue(self, work, addresses, stream):
        self.launches += 1
        self._gpu.enqueue(stream, partial(work, addresses))

    def _load(self, device, source):
        module = emulation.Module(source)
        return SimpleNamespace(
            kernel=lambda *grid: partial(self._enqueue, partial(module.launch, *grid))
        )

    def _choose_plan(self, problem, device, options):
        op = problem.op.op if isinstance(problem.op, Interpreted) else problem.op

        def compute(addresses):
            arrays, count = list(map(array_at, addresses, problem.types)), len(problem.operands)
            values = op.evaluate(*arrays[:count])
            values = values if isinstance(values, tuple) else [values]
            for result, value in zip(arrays[count:], values, strict=True):
                result[...] = np.multiply(value, self.library_factor)

        return SimpleNamespace(launch=partial(self._enqueue, compute), scratch_bytes=1)


def _with_interpreted_products(graph, options, *, generated):
    def interpret(node, operands):
        is_product = generated and isinstance(node.op, MatMul | TransposedMatMul)
        return Interpreted(node.op).apply(*operands) if is_product else None

    lowered = plan.lower(graph, options, generated=generated)
    return replace(lowered, graph=transform(lowered.graph, interpret, keep_order=True))
