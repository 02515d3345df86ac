"""One optimised graph, loaded into onnxruntime."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from gradir.ir import Array, Graph, GraphError, Target
from gradir.ir.errors import FeedError
from gradir.onnx import export
from gradir.onnx.conventions import next_name
from gradir.runtime.devices import open_session
from gradir.runtime.state import StateBuffers


class Executable:
    def __init__(self, graph: Graph, target: Target, threads: int | None) -> None:
        exported = export(graph, target, for_session=True)
        self._outputs = list(graph.outputs)
        self._checks = [check for check, _ in graph.checks]
        self._fetched = [*self._outputs, *exported.check_outputs]
        self._bindings: list[Any] = []
        try:
            self._session = open_session(exported.model.SerializeToString(), target, threads)
        except Exception as error:  # onnxruntime's errors share no base class
            raise GraphError(f"onnxruntime cannot load the graph: {error}") from None

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """Run a graph without updates. Several threads may do so at once."""
        try:
            values = self._session.run(self._fetched, feeds)
        except Exception as error:
            raise _run_failure(error) from None
        return self._checked(values)

    def step(self, feeds: Mapping[str, Array], state: StateBuffers) -> dict[str, Array]:
        """Run a graph with updates, and advance the state if all went well."""
        self._bindings = self._bindings or [self._bind(state, side) for side in (0, 1)]
        binding = self._bindings[state.current]
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        for name in self._fetched:  # anew each time, since the caller keeps the last results
            binding.bind_output(name)
        try:
            self._session.run_with_iobinding(binding)
        except Exception as error:
            raise _run_failure(error) from None
        values = binding.get_outputs_as_ortvaluevector()
        results = self._checked([values[i].numpy().copy() for i in range(len(self._fetched))])
        state.swap()
        return results

    def _bind(self, state: StateBuffers, side: int) -> Any:
        binding = self._session.io_binding()
        for name in self._fetched:
            binding.bind_output(name)
        for name, buffer in state.sets[side].items():
            binding.bind_ortvalue_input(name, buffer)
            binding.bind_ortvalue_output(next_name(name), state.sets[1 - side][name])
        return binding

    def _checked(self, values: list[Array]) -> dict[str, Array]:
        for check, holds in zip(self._checks, values[len(self._outputs) :], strict=True):
            if not holds and check.fatal:
                raise FeedError(check.message)
            if not holds:
                warnings.warn(check.message, RuntimeWarning, stacklevel=4)
        return dict(zip(self._outputs, values, strict=False))


def _run_failure(error: Exception) -> FeedError:
    cause = str(error).rpartition("Status Message: ")[2].strip()
    return FeedError(f"the graph cannot run on these inputs: {cause}")
