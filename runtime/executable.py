"""An executable: a plan loaded into onnxruntime."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gradir.files import write_atomically
from gradir.ir import BOOL, Array, Graph, GraphError, Node, TensorType
from gradir.ir.errors import FallbackWarning, FeedError, GradirError
from gradir.ir.traversal import nested_nodes
from gradir.onnx import Export, export
from gradir.onnx.ordering import in_original_order
from gradir.onnx.serializing import is_too_large, serialize
from gradir.ops.kernel import Kernel
from gradir.passes.plan import Plan
from gradir.runtime.bindings import Bindings
from gradir.runtime.bridge import Entry, bridge_library
from gradir.runtime.loading import (
    DEFAULT_SETTINGS,
    Settings,
    open_session,
    optimized_by_onnxruntime,
)
from gradir.runtime.state import StateBuffers
from gradir.runtime.toolchains import toolchain_for

_MANY_NODES = 50_000
"""onnxruntime's optimiser and memory planner take more than linear time: too long beyond this."""
_NO_REPLAY = "runs are not replayed as a CUDA graph"


class Executable:
    """A plan loaded into onnxruntime, for one set of input shapes."""

    def __init__(self, plan: Plan, settings: Settings = DEFAULT_SETTINGS) -> None:
        self.plan = plan
        """With any fallback that loading it has added."""
        graph = plan.graph
        settings = replace(settings, free_early=plan.free_early, shared_arena=plan.shared_arena)
        self._entries: Mapping[Node, Entry] | None = None
        if plan.kernels == "generated":
            kernels = [node for node in nested_nodes(graph.nodes) if isinstance(node.op, Kernel)]
            self._entries = toolchain_for(plan.backend).build(kernels, settings)
            settings = replace(settings, custom_ops=bridge_library(), skip_optimizer=True)
        exported = self.export()
        self._outputs = list(graph.outputs)
        self._checks = [check for check, _ in graph.checks]
        self._fetched = _buffer_types(graph)
        self._fetched |= dict.fromkeys(exported.check_outputs, TensorType(BOOL, ()))
        self._bindings: Bindings | None = None
        if len(exported.model.graph.node) > _MANY_NODES:
            settings = replace(settings, free_early=True, skip_optimizer=True)
        try:
            with _loadable(exported) as model:
                open = self._open_on_host if plan.backend.is_host else self._open_on_device
                self.session = open(model, settings)
        except GradirError:
            raise
        except Exception as error:  # onnxruntime's errors share no base class
            raise GraphError(f"onnxruntime cannot load the graph: {error}") from None

    def export(self) -> Export:
        """The model that onnxruntime is given."""
        target = self.plan.backend.target
        return export(self.plan.graph, target, for_session=True, entries=self._entries)

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """Run a graph without updates on the CPU. Several threads may do so at once."""
        try:
            values = self.session.run(list(self._fetched), feeds)
        except Exception as error:
            raise _run_failure(error) from None
        return self._checked(values)

    def step(self, feeds: Mapping[str, Array], state: StateBuffers) -> dict[str, Array]:
        """Run any graph through bound buffers, and write the next state to the spare set."""
        if self._bindings is None:
            self._bindings = Bindings(self.session, self.plan, feeds, self._fetched, state)
        try:
            values = self._bindings.run(feeds)
        except Exception as error:
            raise _run_failure(error) from None
        return self._checked(values)

    def _open_on_host(self, model: bytes | Path, settings: Settings) -> Any:
        backend = self.plan.backend
        if not settings.free_early or settings.skip_optimizer or not isinstance(model, bytes):
            return open_session(model, backend, settings)
        # onnxruntime runs the nodes that it has fused last, and so everything else too early:
        # that takes three times the memory. Fused beforehand, they keep their places.
        try:
            fused = in_original_order(optimized_by_onnxruntime(model), model)
            return open_session(fused, backend, replace(settings, skip_optimizer=True))
        except Exception as error:  # it may use a name both in a body and around it
            session = open_session(model, backend, settings)
            reason = f"onnxruntime refuses its own optimised model ({_cause(error)})"
            self._fall_back("the schedule is not followed, so a run takes more memory", reason)
            return session

    def _open_on_device(self, model: bytes | Path, settings: Settings) -> Any:
        backend = self.plan.backend
        uncaptured = replace(settings, cuda=replace(settings.cuda, graphs=False))
        if not settings.cuda.graphs:
            return open_session(model, backend, uncaptured)
        if None in self._fetched.values() or not _is_static(self.plan.graph):
            self.plan = self.plan.with_fallback(_NO_REPLAY, "not every run launches the same work")
            return open_session(model, backend, uncaptured)
        try:
            return open_session(model, backend, settings)
        except Exception as error:  # refused if some node has no CUDA kernel
            session = open_session(model, backend, uncaptured)
            self._fall_back(_NO_REPLAY, _cause(error))
            return session

    def _fall_back(self, subject: str, reason: str) -> None:
        self.plan = self.plan.with_fallback(subject, reason)
        warnings.warn(f"{subject}: {reason}", FallbackWarning, stacklevel=2)

    def _checked(self, values: list[Array]) -> dict[str, Array]:
        for check, holds in zip(self._checks, values[len(self._outputs) :], strict=True):
            if not holds and check.fatal:
                raise FeedError(check.message)
            if not holds:
                warnings.warn(check.message, RuntimeWarning, stacklevel=5)
        return dict(zip(self._outputs, values, strict=False))


def _buffer_types(graph: Graph) -> dict[str, TensorType | None]:
    """None where the size varies, or where onnxruntime hands an input back without writing it."""
    fed = graph.inputs.keys() | graph.updates.keys()
    return {
        name: tensor.type if tensor.type.is_static and name not in fed else None
        for name, tensor in graph.outputs.items()
    }


def _is_static(graph: Graph) -> bool:
    """Whether every run launches the same kernels on the same sizes."""
    return all(
        (isinstance(node.op, Kernel) or not node.op.bodies)
        and all(y.type.is_static for y in node.outputs)
        for node in graph.nodes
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


def _cause(error: Exception) -> str:
    return str(error).rpartition("Status Message: ")[2].strip()


def _run_failure(error: Exception) -> FeedError:
    return FeedError(f"the graph cannot run on these inputs: {_cause(error)}")
