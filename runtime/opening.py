"""Loads a plan's model into onnxruntime in the fastest way that gives right results."""

from __future__ import annotations

import secrets
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from onnx import ModelProto, helper

from gradir.files import write_atomically
from gradir.ir import Graph, GraphError, TensorType
from gradir.ir.errors import FallbackWarning, GradirError
from gradir.onnx.importer.structure import all_nodes
from gradir.onnx.opaque import RANDOM_OPS, Opaque
from gradir.onnx.ordering import in_original_order
from gradir.onnx.serializing import Stubs, inline_chunks, is_too_large, serialize
from gradir.onnx.stateless import RandomCount
from gradir.ops.kernel import Kernel
from gradir.passes.plan import Plan
from gradir.runtime.loading import (
    Settings,
    cause_of,
    inputs_on_host,
    open_session,
    ops_on_host,
    optimized_by_onnxruntime,
    raise_if_out_of_memory,
)

_NO_REPLAY = "runs are not replayed as a CUDA graph"


class LoadedModel:
    """An onnxruntime session, and its plan with the fallbacks that opening it has added."""

    def __init__(self, plan: Plan, model: ModelProto, stubs: Stubs, settings: Settings) -> None:
        self.plan, self._settings = plan, settings
        self.replays = False
        """Whether the session captures CUDA graphs."""
        _seed_random_ops(model)
        try:
            with _loadable(model, stubs) as source:
                if plan.backend.is_host:
                    self.session = self._open_on_host(source)
                else:
                    read = {name for node in model.graph.node for name in node.input}
                    self.session = self._open_on_device(source, read)
        except GradirError:
            raise
        except Exception as error:  # onnxruntime's errors share no base class
            raise_if_out_of_memory(error)
            raise GraphError(f"onnxruntime cannot load the graph: {error}") from None

    def without_replay(self, model: ModelProto, stubs: Stubs, reason: str) -> LoadedModel:
        """The same model, opened again."""
        loaded = LoadedModel(self.plan, model, stubs, _without_graphs(self._settings))
        loaded._fall_back(_NO_REPLAY, reason)
        return loaded

    def _open_on_host(self, model: bytes | Path) -> Any:
        backend, settings = self.plan.backend, self._settings
        if not settings.free_early or settings.skip_optimizer or not isinstance(model, bytes):
            return open_session(model, backend, settings)
        # onnxruntime runs the nodes that it has fused last, and so everything else too early:
        # that takes three times the memory. Fused beforehand, they keep their places.
        try:
            fused = in_original_order(optimized_by_onnxruntime(model), model)
            return open_session(fused, backend, replace(settings, skip_optimizer=True))
        except Exception as error:  # onnxruntime's errors share no base class
            session = open_session(model, backend, settings)
            reason = f"onnxruntime refuses its own optimised model ({cause_of(error)})"
            self._fall_back("the schedule is not followed, so a run takes more memory", reason)
            return session

    def _open_on_device(self, model: bytes | Path, read: set[str]) -> Any:
        backend, settings = self.plan.backend, self._settings
        uncaptured = _without_graphs(settings)
        if not settings.cuda.graphs:
            return open_session(model, backend, uncaptured)
        if reason := self._differs_between_runs():
            self.plan = self.plan.with_fallback(_NO_REPLAY, reason)
            return open_session(model, backend, uncaptured)
        try:
            session = open_session(model, backend, settings)
        except Exception as error:  # refused if some node has no CUDA kernel
            session = open_session(model, backend, uncaptured)
            hosted = ", ".join(ops_on_host(session))
            self._fall_back(_NO_REPLAY, f"the host runs {hosted}" if hosted else cause_of(error))
            return session
        if frozen := [name for name in inputs_on_host(session) if name in read]:
            self._fall_back(_NO_REPLAY, f"the host reads {frozen[0]!r}")
            return open_session(model, backend, uncaptured)
        self.replays = True
        return session

    def _differs_between_runs(self) -> str | None:
        """What a replay would freeze, or None."""
        graph = self.plan.graph
        if None in buffer_types(graph).values() or not _is_static(graph):
            return "not every run launches the same work"
        for node in graph.nodes:
            is_opaque_noise = isinstance(node.op, Opaque) and node.op.may_be_random
            if is_opaque_noise or isinstance(node.op, RandomCount):
                return f"{node.op.kind} may draw new random numbers in each run"
        return None

    def _fall_back(self, subject: str, reason: str) -> None:
        self.plan = self.plan.with_fallback(subject, reason)
        warnings.warn(f"{subject}: {reason}", FallbackWarning, stacklevel=2)


def _seed_random_ops(model: ModelProto) -> None:
    """onnxruntime starts all sessions from one seed, so each new shape would repeat the noise."""
    for node in all_nodes(model.graph.node):
        is_random = not node.domain and node.op_type.startswith(RANDOM_OPS)
        if is_random and all(entry.name != "seed" for entry in node.attribute):
            node.attribute.append(helper.make_attribute("seed", float(secrets.randbits(24))))


def _without_graphs(settings: Settings) -> Settings:
    return replace(settings, cuda=replace(settings.cuda, graphs=False))


def buffer_types(graph: Graph) -> dict[str, TensorType | None]:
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
def _loadable(model: ModelProto, stubs: Stubs) -> Iterator[bytes | Path]:
    """The model's bytes, or temporary files if it is too large for one message."""
    if not is_too_large(model):
        yield b"".join(inline_chunks(model, stubs))
        return
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        write_atomically(serialize(model, path, stubs))
        yield path
