"""Ties a loaded model's inputs, outputs and state to buffers on the device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime as ort

from gradir.ir import Array, TensorType
from gradir.onnx.conventions import next_name
from gradir.passes.backends import Backend
from gradir.passes.plan import Plan
from gradir.runtime.state import Buffer, StateBuffers


class Bindings:
    """An I/O binding for each side of the state, made once, so that a call only copies its feeds.

    An output without a type gets no buffer: onnxruntime allocates it anew in each run.
    """

    def __init__(
        self,
        session: Any,
        plan: Plan,
        feeds: Mapping[str, Array],
        outputs: Mapping[str, TensorType | None],
        state: StateBuffers,
    ) -> None:
        self._session, self._state, self._updated = session, state, list(plan.graph.updates)
        backend = plan.backend
        self._inputs = {name: Buffer(array, backend) for name, array in feeds.items()}
        self._outputs = {
            name: None if type is None else Buffer(np.zeros(type.shape, type.dtype), backend)
            for name, type in outputs.items()
        }
        self._unbuffered = [name for name, type in outputs.items() if type is None]
        self._sides = [(self._bind(side), _run_options(side, backend)) for side in (0, 1)]

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        """The outputs, in order. The next state is left in the set that is not the current one."""
        binding, options = self._sides[self._state.side]
        for name, buffer in self._inputs.items():
            buffer.write(feeds[name])
        for name in self._unbuffered:
            binding.bind_output(name)
        self._session.run_with_iobinding(binding, options)
        allocated = binding.get_outputs() if self._unbuffered else []
        return [
            buffer.read() if buffer else np.array(allocated[index].numpy())
            for index, buffer in enumerate(self._outputs.values())
        ]

    def _bind(self, side: int) -> Any:
        binding = self._session.io_binding()
        present, spare = self._state.sets[side], self._state.sets[1 - side]
        for name, buffer in (self._inputs | {k: present[k] for k in self._updated}).items():
            binding.bind_ortvalue_input(name, buffer.value)
        following = {next_name(name): spare[name] for name in self._updated}
        for name, output in (self._outputs | following).items():
            if output is None:
                binding.bind_output(name)
            else:
                binding.bind_ortvalue_output(name, output.value)
        return binding


def _run_options(side: int, backend: Backend) -> Any:
    if backend.is_host:
        return None
    # A CUDA graph replays the addresses that it captured, so each side needs its own.
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(side + 1))
    return options
