"""Times the candidate forms of a convolution on the device, and remembers the results on disk."""

from __future__ import annotations

import hashlib
import os
import platform
import re
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime as ort

from gradir.files import write_atomically
from gradir.ir import Graph, Target
from gradir.ir.errors import FileError
from gradir.onnx.export import export
from gradir.runtime.loading import Settings, open_session

_LEAST_RUNS, _MOST_RUNS, _SECONDS = 3, 50, 0.1


def cache_folder() -> Path:
    if folder := os.environ.get("GRADIR_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gradir")


class DeviceTimer:
    """Each result is a small file of its own, so that processes can tune side by side."""

    def __init__(self, target: Target, settings: Settings) -> None:
        self._target = target
        self._settings = replace(settings, cuda=replace(settings.cuda, graphs=False))
        machine = [_processor(), os.cpu_count(), platform.node() if target.is_cuda else ""]
        self._context = repr([*machine, ort.__version__, target, self._settings]).encode()
        self._measured: dict[Path, float] = {}

    def __call__(self, graph: Graph) -> float:
        model = export(graph, self._target, for_session=True).model.SerializeToString()
        path = cache_folder() / "tuning" / hashlib.sha256(self._context + model).hexdigest()[:32]
        with suppress(OSError, ValueError):
            if 0 < (seconds := float(path.read_bytes())) < np.inf:
                return seconds
        if path in self._measured:  # the cache cannot be written
            return self._measured[path]
        seconds = self._measured[path] = self._measure(graph, model)
        with suppress(OSError, FileError):  # without a cache, tuning only takes longer
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically({path: repr(seconds).encode()})
        return seconds

    def _measure(self, graph: Graph, model: bytes) -> float:
        """The best of several runs, with all data on the device."""
        target = self._target
        session = open_session(model, target, self._settings)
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


def _processor() -> str:
    with suppress(OSError):
        if name := re.search(r"model name\s*:(.*)", Path("/proc/cpuinfo").read_text()):
            return name[1]
    return platform.processor()
