"""Where a run's time goes, by node, by op and by the user's scopes."""

from __future__ import annotations

import json
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from gradir.ir import Graph, Node, Origin
from gradir.ir.binding import bind
from gradir.ir.options import require_count
from gradir.onnx import Export
from gradir.onnx.writer import NO_ENTRY
from gradir.passes.attribution import kernel_title, work_shares
from gradir.runtime.session import Session
from gradir.runtime.state import StateBuffers

Key = TypeVar("Key")
RUNTIME_SCOPE = "(onnxruntime)"
_WARM_UP_RUNS = 2
_EVENT_SUFFIX = "_kernel_time"
_BRIDGE_OP = "Kernel"
_PRODUCTS = ("Conv", "Gemm", "MatMul")
_LONGEST_FUSION = 5  # a product, the sums and products of a batch norm, and an activation


@dataclass(frozen=True)
class Kernel:
    """One node as onnxruntime ran it. `node` is None for those that it added itself."""

    op: str
    node: Node | None
    seconds: float

    @cached_property
    def shares(self) -> dict[Node, float]:
        """The seconds of each node that it computes, split by their estimated work."""
        shares = work_shares(self.node) if self.node else {}
        return {node: share * self.seconds for node, share in shares.items()}


@dataclass(frozen=True)
class Profile:
    """Median seconds per run. Tables have the slowest entry first."""

    graph: Graph
    """The graph that ran, with its fused kernels and, on the CPU, the casts that round halves."""
    kernels: Sequence[Kernel]

    @property
    def total(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    @property
    def seconds(self) -> dict[Node, float]:
        """By node of `graph`. What onnxruntime fuses counts for one of its nodes."""
        return _add_up((kernel.node, kernel.seconds) for kernel in self.kernels if kernel.node)

    def by_op(self) -> dict[str, float]:
        """By the kind of generated kernel, or the op of onnxruntime's, that ran."""
        return _add_up((kernel.op, kernel.seconds) for kernel in self.kernels)

    def by_scope(self, depth: int | None = None) -> dict[str, float]:
        """By scope, cut to `depth` levels. A layer's gradient and update count for the layer."""
        return self._by_origin(lambda origin: "/".join(origin.scope.split("/")[:depth]))

    def by_role(self) -> dict[str, float]:
        return self._by_origin(lambda origin: str(origin.role))

    def _by_origin(self, key: Callable[[Origin], str]) -> dict[str, float]:
        traced = [(key(n.origin), time) for k in self.kernels for n, time in k.shares.items()]
        return _add_up(traced + [(RUNTIME_SCOPE, k.seconds) for k in self.kernels if not k.node])


def profile(
    model: Session | Graph, feeds: Mapping[str, ArrayLike] | None = None, *, runs: int = 10
) -> Profile:
    """Time each kernel of `runs` runs. A session's state does not advance.

    On CUDA, where kernels run asynchronously, the times are those of their launches.
    """
    require_count("runs", runs)
    session = model if isinstance(model, Session) else Session(model)
    arrays, sizes = bind(session.graph.inputs, {} if feeds is None else feeds)
    with TemporaryDirectory() as folder:
        cuda = replace(session.settings.cuda, graphs=False)  # a replay hides its kernels
        settings = replace(session.settings, cuda=cuda, trace=Path(folder, "trace"))
        executable = session._build(sizes, settings)
        plan, state = executable.plan, session._views()
        buffers = StateBuffers({name: state[name] for name in plan.graph.updates}, plan.backend)
        try:
            for _ in range(_WARM_UP_RUNS + runs):
                executable.step(arrays, buffers)
        finally:
            trace = Path(executable.session.end_profiling())
        events = json.loads(trace.read_bytes(), strict=False)
    exported = executable.export()
    return Profile(exported.graph, _kernels(events, exported))


def _add_up(times: Iterable[tuple[Key, float]]) -> dict[Key, float]:
    totals: dict[Key, float] = defaultdict(float)
    for key, seconds in times:
        totals[key] += seconds
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def _kernels(events: Sequence[Mapping[str, Any]], exported: Export) -> list[Kernel]:
    protos = {name: p for p in exported.model.graph.node for name in [p.name, *p.output]}
    durations: dict[tuple[str, str], list[float]] = defaultdict(list)
    busy_until = 0
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        # A kernel that ends within another belongs to that one's body, and is counted there.
        end = event["ts"] + event["dur"]
        if event["name"].endswith(_EVENT_SUFFIX) and end > busy_until:
            op = event["args"]["op_name"]
            busy_until = end if op in ("If", "Loop", "Scan") else 0
            durations[op, event["name"].removesuffix(_EVENT_SUFFIX)].append(event["dur"] / 1e6)
    kernels = []
    for (op, name), times in durations.items():
        proto = _product_before(_named_after(name, protos), op, protos)
        if op == _BRIDGE_OP and proto is not None and proto.attribute[0].i == NO_ENTRY:
            continue
        node = None if proto is None else exported.sources[proto.name]
        title = kernel_title(node) if node and op == _BRIDGE_OP else op
        kernels.append(Kernel(title, node, statistics.median(times[_WARM_UP_RUNS:] or times)))
    return kernels


def _named_after(name: str, protos: Mapping[str, Any]) -> Any:
    """onnxruntime names a fused node after one of its nodes or values, and adds to the name."""
    name = name.removeprefix("fused ")
    cuts = [len(name), *reversed([match.start() for match in re.finditer("[/_]", name)])]
    return next((protos[name[:cut]] for cut in cuts if name[:cut] in protos), None)


def _product_before(proto: Any, op: str, protos: Mapping[str, Any]) -> Any:
    """A product's kernel may be named after its bias or activation, which has another scope."""
    if proto is None or not op.endswith(_PRODUCTS):
        return proto
    candidates = [proto]
    for _ in range(_LONGEST_FUSION):
        if products := [p for p in candidates if p.op_type in _PRODUCTS]:
            return products[0]
        candidates = [protos[name] for p in candidates for name in p.input if name in protos]
    return proto
