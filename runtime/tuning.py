"""Times the candidate forms of a convolution on the device, and remembers the results on disk."""

from __future__ import annotations

import hashlib
import platform
import time
from dataclasses import replace

import numpy as np
import onnxruntime as ort

from gradir.ir import Graph
from gradir.onnx.export import export
from gradir.ops.kernel import Kernel
from gradir.passes.backends import Backend
from gradir.passes.plan import Plan
from gradir.runtime.cache import cached, processor
from gradir.runtime.cores import allowed_cores
from gradir.runtime.executable import Executable
from gradir.runtime.gpus import using
from gradir.runtime.loading import Settings, open_session

_LEAST_RUNS, _MOST_RUNS, _SECONDS = 3, 50, 0.1


class DeviceTimer:
    """A function from a graph to the seconds that it takes on a device."""

    def __init__(self, backend: Backend, settings: Settings) -> None:
        self._backend = backend
        self._settings = replace(settings, cuda=replace(settings.cuda, graphs=False))
        machine = [processor(), len(allowed_cores()), "" if backend.is_host else platform.node()]
        self._context = repr([*machine, ort.__version__, backend.target, self._settings]).encode()
        self._known: dict[bytes, float] = {}

    def __call__(self, graph: Graph) -> float:
        model = export(graph, self._backend.target, for_session=True).model.SerializeToString()
        kernels = [node.op.describe() for node in graph.nodes if isinstance(node.op, Kernel)]
        key = self._context + hashlib.sha256(model).digest() + repr(kernels).encode()
        if key not in self._known:
            with using(self._backend.target):
                text = cached("tuning", key, lambda: repr(self._measure(graph, model)).encode())
            self._known[key] = float(text)
        return self._known[key]

    def _measure(self, graph: Graph, model: bytes) -> float:
        """The best of several runs, with all data on the device."""
        target = self._backend.target
        if _is_lowered(graph):
            executable = Executable(Plan(graph, self._backend, "generated"), self._settings)
            session = executable.session
        else:
            session = open_session(model, self._backend, self._settings)
        binding, kept = session.io_binding(), []  # a binding does not keep its arrays alive
        for name, x in [*graph.inputs.items(), *graph.outputs.items()]:
            ones = np.ones(tuple(map(int, x.shape)), x.dtype)
            value = ort.OrtValue.ortvalue_from_numpy(ones, target.kind, target.index)
            is_input = name in graph.inputs
            (binding.bind_ortvalue_input if is_input else binding.bind_ortvalue_output)(name, value)
            kept.append(value)
        times: list[float] = []
        while len(times) < _LEAST_RUNS or (len(times) < _MOST_RUNS and sum(times[1:]) < _SECONDS):
            start = time.perf_counter()
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            times.append(time.perf_counter() - start)
        return min(times)


def _is_lowered(graph: Graph) -> bool:
    return any(isinstance(node.op, Kernel) for node in graph.nodes)
