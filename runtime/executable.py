"""One optimised graph, loaded into onnxruntime."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gradir.files import write_atomically
from gradir.ir import BOOL, Array, Graph, GraphError, Target, TensorType
from gradir.ir.errors import FeedError, GradirError
from gradir.onnx import Export, export
from gradir.onnx.ordering import in_original_order
from gradir.onnx.serializing import is_too_large, serialize
from gradir.ops.fence import Fence
from gradir.passes import peak_memory
from gradir.runtime.bindings import Bindings
from gradir.runtime.loading import (
    DEFAULT_SETTINGS,
    Settings,
    open_session,
    optimized_by_onnxruntime,
)
from gradir.runtime.state import StateBuffers

_LARGE_STEP = 4 * 2**20
_MANY_NODES = 50_000
"""onnxruntime's optimiser and memory planner take more than linear time: too long beyond this."""


class Executable:
    """It serves one set of input shapes, and `step` one set of state buffers."""

    def __init__(self, graph: Graph, target: Target, settings: Settings = DEFAULT_SETTINGS) -> None:
        exported = export(graph, target, for_session=True)
        self._target = target
        self._outputs = list(graph.outputs)
        self._checks = [check for check, _ in graph.checks]
        self._fetched = _buffer_types(graph)
        self._fetched |= dict.fromkeys(exported.check_outputs, TensorType(BOOL, ()))
        self._bindings: Bindings | None = None
        settings = _with_memory_settings(settings, graph)
        if len(exported.model.graph.node) > _MANY_NODES:
            settings = replace(settings, frugal=True, verbatim=True)
        replayable = target.is_cuda and None not in self._fetched.values() and _is_static(graph)
        try:
            with _loadable(exported) as model:
                self.session = _open(model, target, settings, replayable)
        except GradirError:
            raise
        except Exception as error:  # onnxruntime's errors share no base class
            raise GraphError(f"onnxruntime cannot load the graph: {error}") from None

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """Run a graph without updates on the CPU. Several threads may do so at once."""
        try:
            values = self.session.run(list(self._fetched), feeds)
        except Exception as error:
            raise _run_failure(error) from None
        return self._checked(values)

    def step(self, feeds: Mapping[str, Array], state: StateBuffers) -> dict[str, Array]:
        """Run any graph through bound buffers, and advance the state if all went well."""
        if self._bindings is None:
            self._bindings = Bindings(self.session, self._target, feeds, self._fetched, state)
        try:
            values = self._bindings.run(feeds)
        except Exception as error:
            raise _run_failure(error) from None
        results = self._checked(values)
        state.swap()
        return results

    def _checked(self, values: list[Array]) -> dict[str, Array]:
        for check, holds in zip(self._checks, values[len(self._outputs) :], strict=True):
            if not holds and check.fatal:
                raise FeedError(check.message)
            if not holds:
                warnings.warn(check.message, RuntimeWarning, stacklevel=4)
        return dict(zip(self._outputs, values, strict=False))


def _buffer_types(graph: Graph) -> dict[str, TensorType | None]:
    """None where the size varies, or where onnxruntime hands an input back without writing it."""
    fed = graph.inputs.keys() | graph.updates.keys()
    return {
        name: tensor.type if tensor.type.is_static and name not in fed else None
        for name, tensor in graph.outputs.items()
    }


def _with_memory_settings(settings: Settings, graph: Graph) -> Settings:
    """onnxruntime's defaults take up to three times the memory, and are faster on small tensors.

    Without a pool, each set of shapes, such as an epoch's last batch, would hold its own peak.
    """
    is_planned = any(isinstance(node.op, Fence) for node in graph.nodes)
    is_large = bool(graph.updates) and peak_memory(graph) >= _LARGE_STEP
    return replace(settings, frugal=is_planned or is_large, pooled=is_planned)


def _is_static(graph: Graph) -> bool:
    """Whether every run launches the same kernels on the same sizes."""
    return all(
        not node.op.bodies and all(y.type.is_static for y in node.outputs) for node in graph.nodes
    )


@contextmanager
def _loadable(exported: Export) -> Iterator[bytes | Path]:
    """The model's bytes, or temporary files if it is too large for one message."""
    if not is_too_large(exported.model):
        yield exported.model.SerializeToString()
        return
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        write_atomically(serialize(exported.model, path))
        yield path


def _open(model: bytes | Path, target: Target, settings: Settings, replayable: bool) -> Any:
    if settings.frugal and not (settings.verbatim or target.is_cuda) and isinstance(model, bytes):
        # onnxruntime runs the nodes that it has fused last, and so everything else too early:
        # that takes three times the memory. Fused beforehand, they keep their places.
        # The result may be too large for one file, or use a name both in a body and around it.
        with suppress(Exception):
            fused = in_original_order(optimized_by_onnxruntime(model), model)
            return open_session(fused, target, replace(settings, verbatim=True))
    if replayable and settings.cuda.graphs:
        with suppress(Exception):  # refused if some node has no CUDA kernel
            return open_session(model, target, settings)
    return open_session(model, target, replace(settings, cuda=replace(settings.cuda, graphs=False)))


def _run_failure(error: Exception) -> FeedError:
    cause = str(error).rpartition("Status Message: ")[2].strip()
    return FeedError(f"the graph cannot run on these inputs: {cause}")
