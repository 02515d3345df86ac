"""An executable: a plan loaded into onnxruntime."""

from __future__ import annotations

import secrets
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from onnx import ModelProto, helper

from gradir.files import write_atomically
from gradir.ir import BOOL, Array, Check, Graph, GraphError, Node, TensorType
from gradir.ir.errors import FallbackWarning, FeedError, GradirError
from gradir.ir.traversal import nested_nodes
from gradir.onnx import Export, export
from gradir.onnx.importer.structure import all_nodes
from gradir.onnx.opaque import RANDOM_OPS, Opaque
from gradir.onnx.ordering import in_original_order
from gradir.onnx.serializing import is_too_large, serialize
from gradir.onnx.stateless import RandomCount
from gradir.ops.kernel import Kernel
from gradir.passes.plan import Plan
from gradir.runtime.bindings import Bindings, DeviceBindings
from gradir.runtime.bridge import Entry, bridge_library
from gradir.runtime.dlpack import Feed
from gradir.runtime.gpus import using
from gradir.runtime.loading import (
    DEFAULT_SETTINGS,
    Settings,
    cause_of,
    inputs_on_host,
    open_session,
    ops_on_host,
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
            with using(plan.backend.target):
                self._entries = toolchain_for(plan.backend).build(kernels, settings)
            settings = replace(settings, custom_ops=bridge_library(), skip_optimizer=True)
        exported = self.export()
        self._outputs = list(graph.outputs)
        checks = (check for check, _ in graph.checks)
        self._checks = dict(zip(exported.check_outputs, checks, strict=True))
        self._fetched = _buffer_types(graph)
        self._fetched |= dict.fromkeys(exported.check_outputs, TensorType(BOOL, ()))
        self._bindings: Any = None
        self._replays = False
        if len(exported.model.graph.node) > _MANY_NODES:
            settings = replace(settings, free_early=True, skip_optimizer=True)
        self._load(exported, settings)

    def export(self) -> Export:
        """The model that onnxruntime is given."""
        target = self.plan.backend.target
        return export(self.plan.graph, target, for_session=True, entries=self._entries)

    def run(self, feeds: Mapping[str, Feed]) -> dict[str, Array]:
        """Run a graph without updates. On the CPU, several threads may do so at once."""
        if not self.plan.backend.is_host:  # a replay would ignore feeds that are not bound
            return self.step(feeds, StateBuffers({}, self.plan.backend))
        try:
            values = self.session.run(list(self._fetched), feeds)
        except Exception as error:
            raise _run_failure(error) from None
        for check, holds in zip(self._checks.values(), values[len(self._outputs) :], strict=True):
            if not holds:
                _report(check)
        return dict(zip(self._outputs, values, strict=False))

    def step(
        self, feeds: Mapping[str, Feed], state: StateBuffers, on_device: bool = False
    ) -> dict[str, Any]:
        """Run any graph through bound buffers, and write the next state to the spare set."""
        side = state.side
        self.upload(feeds, state, side)
        try:
            self._bindings.run(side)
        except Exception as error:
            self._run_without_capture(error, state)
        self.check(side)
        bindings = self._bindings
        is_copied = on_device and isinstance(bindings, DeviceBindings)
        fetch = bindings.copy_on_device if is_copied else bindings.read
        return {name: fetch(side, name) for name in self._outputs}

    def upload(self, feeds: Mapping[str, Feed], state: StateBuffers, side: int) -> None:
        """Write the feeds of the next run that reads this side of the state."""
        if self._bindings is None:
            self._bindings = self._bind(feeds, state)
        self._bindings.write(side, feeds)

    def launch(self, state: StateBuffers) -> None:
        """Start a run on a GPU, with the uploaded feeds."""
        try:
            self._bindings.launch(state.side, wait=False)
        except Exception as error:
            self._run_without_capture(error, state)

    def wait(self, side: int) -> None:
        try:
            self._bindings.wait(side)
        except Exception as error:
            raise _run_failure(error) from None

    def check(self, side: int) -> None:
        """Report the checks that a finished run has failed."""
        for name, check in self._checks.items():
            if not self._bindings.read(side, name):
                _report(check)

    def read(self, side: int, outputs: Iterable[str]) -> dict[str, Array]:
        return {name: self._bindings.read(side, name) for name in outputs}

    def _bind(self, feeds: Mapping[str, Feed], state: StateBuffers) -> Bindings:
        arguments = self.session, self.plan, feeds, self._fetched, state
        if self.plan.backend.is_host:
            return Bindings(*arguments)
        return DeviceBindings(*arguments, replays=self._replays)

    def _run_without_capture(self, error: Exception, state: StateBuffers) -> None:
        """Repeat a run whose kernels turn out to refuse capture. Raise any other error."""
        if not self._replays or "captur" not in str(error).lower():
            raise _run_failure(error) from None
        feeds = self._bindings.uploaded(state.side)
        self._load(self.export(), _without_graphs(self._settings))
        self._bindings = None
        self.upload(feeds, state, state.side)
        self._fall_back(_NO_REPLAY, f"the capture fails ({cause_of(error)})")
        self.launch(state)
        self.wait(state.side)

    def _load(self, exported: Export, settings: Settings) -> None:
        self._settings, self._replays = settings, False
        _seed_random_ops(exported.model)
        try:
            with _loadable(exported) as model:
                if self.plan.backend.is_host:
                    self.session = self._open_on_host(model, settings)
                else:
                    read = {name for node in exported.model.graph.node for name in node.input}
                    self.session = self._open_on_device(model, settings, read)
        except GradirError:
            raise
        except Exception as error:  # onnxruntime's errors share no base class
            raise GraphError(f"onnxruntime cannot load the graph: {error}") from None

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
            reason = f"onnxruntime refuses its own optimised model ({cause_of(error)})"
            self._fall_back("the schedule is not followed, so a run takes more memory", reason)
            return session

    def _open_on_device(self, model: bytes | Path, settings: Settings, read: set[str]) -> Any:
        backend, uncaptured = self.plan.backend, _without_graphs(settings)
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
        self._replays = True
        return session

    def _differs_between_runs(self) -> str | None:
        """What a replay would freeze, or None."""
        graph = self.plan.graph
        if None in self._fetched.values() or not _is_static(graph):
            return "not every run launches the same work"
        for node in graph.nodes:
            is_opaque_noise = isinstance(node.op, Opaque) and node.op.may_be_random
            if is_opaque_noise or isinstance(node.op, RandomCount):
                return f"{node.op.kind} may draw new random numbers in each run"
        return None

    def _fall_back(self, subject: str, reason: str) -> None:
        self.plan = self.plan.with_fallback(subject, reason)
        warnings.warn(f"{subject}: {reason}", FallbackWarning, stacklevel=2)


def _report(check: Check) -> None:
    if check.fatal:
        raise FeedError(check.message)
    warnings.warn(check.message, RuntimeWarning, stacklevel=6)


def _seed_random_ops(model: ModelProto) -> None:
    """onnxruntime starts all sessions from one seed, so each new shape would repeat the noise."""
    for node in all_nodes(model.graph.node):
        is_random = not node.domain and node.op_type.startswith(RANDOM_OPS)
        if is_random and all(entry.name != "seed" for entry in node.attribute):
            node.attribute.append(helper.make_attribute("seed", float(secrets.randbits(24))))


def _without_graphs(settings: Settings) -> Settings:
    return replace(settings, cuda=replace(settings.cuda, graphs=False))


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


def _run_failure(error: Exception) -> FeedError:
    return FeedError(f"the graph cannot run on these inputs: {cause_of(error)}")
