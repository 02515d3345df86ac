"""Plans: a graph lowered for one backend, with all that a session needs to run it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gradir.ir import Graph, Node, Trait
from gradir.ir.traversal import nested_nodes
from gradir.ops.kernel import Kernel
from gradir.passes.backends import Backend
from gradir.passes.footprint import byte_sizes, peak_memory
from gradir.passes.forms.cost import fixed_tensors
from gradir.passes.memory.modes import format_size
from gradir.passes.pipeline import Options, run_pipeline
from gradir.passes.report import Fallback, collecting_fallbacks

_LARGE_STEP, _LARGE_ARENA = 4 << 20, 16 << 20


@dataclass(frozen=True, repr=False)
class Plan:
    """A graph as a session runs it. Printed, it lists the launches and the fallbacks."""

    graph: Graph
    """Its nodes are in the order in which they run."""
    backend: Backend
    kernels: str = "portable"
    """Either "generated" or "portable"."""
    free_early: bool = False
    """Whether onnxruntime must follow that order, and free each tensor after its last use."""
    shared_arena: bool = False
    """Whether all plans take host memory from one arena, so that their peaks do not add up."""
    fallbacks: tuple[Fallback, ...] = ()

    @property
    def launches(self) -> int:
        """How many kernels a run starts. A standard op counts as one, and a view as none."""
        return sum(n.op.launches if isinstance(n.op, Kernel) else 1 for n in self._launching())

    @property
    def bytes_moved(self) -> int:
        """The bytes of the operands and results of every launch."""
        return sum(self._traffic().values())

    def with_fallback(self, subject: str, reason: str) -> Plan:
        return replace(self, fallbacks=(*self.fallbacks, Fallback(subject, reason)))

    def __repr__(self) -> str:
        return (
            f"<Plan for {self.backend.target} with {self.kernels} kernels: "
            f"{self.launches} launches, {format_size(self.bytes_moved)} moved>"
        )

    def __str__(self) -> str:
        lines = [repr(self)[1:-1]]
        for number, (node, moved) in enumerate(self._traffic().items(), 1):
            work = node.op.describe() if isinstance(node.op, Kernel) else node.op.kind
            scopes = dict.fromkeys(n.origin.scope for n in nested_nodes([node]) if n.inputs)
            place = _abridged([scope for scope in scopes if scope])
            lines.append(f"{number:5}  {format_size(moved):>10}  {work}{place and f'  in {place}'}")
        for (subject, reason), count in Counter(self.fallbacks).items():
            lines.append(f"fallback: {subject}{f' ({count} times)' * (count > 1)}: {reason}")
        return "\n".join(lines)

    def _launching(self) -> list[Node]:
        folded = fixed_tensors(self.graph) if self.kernels == "portable" else set()
        return [
            node
            for node in self.graph.nodes
            if (node.inputs or node.op.bodies)
            and Trait.VIEW not in node.op.traits
            and node.outputs[0] not in folded
        ]

    def _traffic(self) -> dict[Node, int]:
        size = byte_sizes(self.graph)
        return {node: sum(map(size, {*node.inputs, *node.outputs})) for node in self._launching()}


def lower(graph: Graph, options: Options, *, generated: bool) -> Plan:
    """The plan of `graph`, whose sizes are fixed or have spans, in one kind of kernels."""
    backend = options.backend
    # A graph that was optimised or saved before has carried out its memory mode already.
    saves_memory = graph.memory is not None or any(Trait.ORDERS in n.op.traits for n in graph.nodes)
    if generated:
        with collecting_fallbacks() as fallbacks:
            lowered = run_pipeline(graph, backend.generated_passes, options)
        return Plan(
            lowered,
            backend,
            "generated",
            free_early=True,
            shared_arena=saves_memory or peak_memory(lowered) >= _LARGE_ARENA,
            fallbacks=tuple(fallbacks),
        )
    lowered = run_pipeline(graph, backend.portable_passes, options)
    # onnxruntime's defaults take up to three times the memory, but are faster on small tensors.
    is_large = bool(graph.updates) and peak_memory(lowered) >= _LARGE_STEP
    return Plan(lowered, backend, free_early=saves_memory or is_large, shared_arena=saves_memory)


def _abridged(names: Sequence[str]) -> str:
    return ", ".join(names[:2]) + (f" and {len(names) - 2} more" if len(names) > 2 else "")
