"""Ties a loaded model's inputs, outputs and state to buffers on the device."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from itertools import count
from typing import Any

import numpy as np
import onnxruntime as ort

from gradir.ir import Array, TensorType
from gradir.onnx.conventions import next_name
from gradir.onnx.export import has_next_state
from gradir.passes.backends import Backend
from gradir.passes.plan import Plan
from gradir.runtime.dlpack import Feed
from gradir.runtime.gpus import capturing, using
from gradir.runtime.loading import inputs_on_host
from gradir.runtime.state import Buffer, DeviceBuffer, StateBuffers, make_buffer
from gradir.runtime.weights import Weight


class Bindings:
    """An I/O binding for each side of the state, made once, so that a call only copies its feeds.

    An output without a type gets no buffer: onnxruntime allocates it anew in each run.
    """

    def __init__(
        self,
        session: Any,
        plan: Plan,
        feeds: Mapping[str, Feed],
        outputs: Mapping[str, TensorType | None],
        state: StateBuffers,
        weights: Mapping[str, Weight],
    ) -> None:
        self._session, self._backend = session, plan.backend
        self._places = {name: place for place, name in enumerate(outputs)}
        self._unbuffered = [name for name, type in outputs.items() if type is None]
        types = {name: TensorType(x.dtype, x.shape) for name, x in feeds.items()}
        fetched = {name: type for name, type in outputs.items() if type is not None}
        self._inputs = [_buffers(types, plan.backend)] * 2
        self._outputs = [_buffers(fetched, plan.backend)] * 2
        if plan.graph.updates and not plan.backend.is_host:
            # While one step runs, the next batch is written and the last step's scalars are read.
            scalars = {name: type for name, type in fetched.items() if type.size == 1}
            self._inputs[1] = _buffers(types, plan.backend)
            self._outputs[1] = self._outputs[0] | _buffers(scalars, plan.backend)
        if swaps := has_next_state(plan.graph):
            state.add_spare_set()
        self.set_count = state.set_count
        held = [{name: values[name] for name in plan.graph.updates} for values in state.sets]
        self._operands = [self._inputs[side] | held[side] for side in (0, 1)]
        self._weights = weights
        with using(plan.backend.target):
            self._bound = [self._bind(side, held[1 - side] if swaps else {}) for side in (0, 1)]

    def write(self, side: int, feeds: Mapping[str, Feed]) -> None:
        for name, buffer in self._inputs[side].items():
            feed = feeds[name]
            (buffer if buffer.shape == feed.shape else self._resize(side, name, feed)).write(feed)

    def run(self, side: int) -> None:
        """Read the state from this side, and leave the next state on the other."""
        self._run(side, None)

    def read(self, side: int, name: str) -> Array:
        if buffer := self._outputs[side].get(name):
            return buffer.read()
        return np.array(self._bound[side].get_outputs()[self._places[name]].numpy())

    def fed(self, side: int, name: str) -> Array:
        return self._inputs[side][name].read()

    def _resize(self, side: int, name: str, feed: Feed) -> Buffer:
        """For a dynamic plan. On the host, both sides have the same inputs."""
        buffer = make_buffer(np.zeros(feed.shape, feed.dtype), self._backend)
        for each in (0, 1):
            if self._inputs[each] is self._inputs[side]:
                self._inputs[each][name] = self._operands[each][name] = buffer
                with using(self._backend.target):
                    self._bound[each].bind_ortvalue_input(name, buffer.value)
        return buffer

    def _run(self, side: int, options: Any) -> None:
        binding = self._bound[side]
        for name in self._unbuffered:
            binding.bind_output(name)
        self._session.run_with_iobinding(binding, options)

    def _bind(self, side: int, spare: Mapping[str, Buffer]) -> Any:
        binding = self._session.io_binding()
        for name, buffer in {**self._operands[side], **self._weights}.items():
            binding.bind_ortvalue_input(name, buffer.value)
        outputs = self._outputs[side] | {next_name(name): spare[name] for name in spare}
        for name in self._places | outputs:
            if name in outputs:
                binding.bind_ortvalue_output(name, outputs[name].value)
            else:
                binding.bind_output(name)
        return binding


class DeviceBindings(Bindings):
    """Bindings on a GPU, whose runs may be replayed, and may be started without waiting."""

    def __init__(self, *arguments: Any, replays: bool) -> None:
        super().__init__(*arguments)
        self._target, self._replays = self._backend.target, replays
        self._on_host = [] if replays else inputs_on_host(self._session)
        self._graph_ids = count(1)
        self._thread = threading.local()

    def run(self, side: int) -> None:
        self.launch(side, wait=True)

    def launch(self, side: int, *, wait: bool) -> None:
        # A CUDA graph replays the addresses that it captured, so each side needs its own. And
        # onnxruntime keeps them by thread: each thread's first run of a side is a capture.
        captured: dict[int, int] = vars(self._thread).setdefault("graph_ids", {})
        if self._replays and side not in captured:
            graph_id = next(self._graph_ids)  # a failed capture leaves half a graph under its id
            with capturing(self._target):
                self._run(side, _run_options(graph_id, wait=True))
            captured[side] = graph_id
            return
        with using(self._target):
            if self._on_host:  # binding copies such an input to the host, and a run does not
                operands = {**self._operands[side], **self._weights}
                for name in self._on_host:
                    self._bound[side].bind_ortvalue_input(name, operands[name].value)
                self._bound[side].synchronize_inputs()
            self._run(side, _run_options(captured.get(side), wait=wait or bool(self._unbuffered)))

    def wait(self, side: int) -> None:
        with using(self._target):
            self._bound[side].synchronize_outputs()

    def uploaded(self, side: int) -> dict[str, Array]:
        return {name: buffer.read() for name, buffer in self._inputs[side].items()}

    def copy_on_device(self, side: int, name: str) -> Any:
        """An output as a new `OrtValue`."""
        buffer = self._outputs[side].get(name)
        if isinstance(buffer, DeviceBuffer):
            return buffer.copy()
        return make_buffer(self.read(side, name), self._backend).value


def _buffers(types: Mapping[str, TensorType], backend: Backend) -> dict[str, Buffer]:
    return {
        name: make_buffer(np.zeros([*map(int, type.shape)], type.dtype), backend)
        for name, type in types.items()
    }


def _run_options(graph_id: int | None, *, wait: bool) -> Any:
    options = ort.RunOptions()
    if graph_id is not None:
        options.add_run_config_entry("gpu_graph_id", str(graph_id))
    if not wait:
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    return options
