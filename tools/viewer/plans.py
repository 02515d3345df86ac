"""The scene of a plan, and how its kernels and measurements map back onto the model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from gradir.ir import Graph, Node, Target
from gradir.passes.attribution import kernel_title, unfuse, work_shares
from gradir.passes.footprint import live_bytes
from gradir.passes.fusion.nests import Fused
from gradir.runtime.compiler import Compiler
from gradir.runtime.cpu.toolchain import render_nest, vectors_of
from gradir.runtime.cuda.grids import source_file
from gradir.runtime.cuda.toolchain import generate
from gradir.tools.viewer.from_graph import scene_of_graph
from gradir.tools.viewer.scene import Kind, Moment, Scene, Vertex


class GeneratedKernel(NamedTuple):
    title: str
    seconds: float
    source: str


def scene_of_plan(
    lowered: Graph, target: Target, sizes: Mapping[str, int], seconds: Mapping[Node, float] | None
) -> tuple[Scene, list[GeneratedKernel]]:
    """The kernels are opened, so that each node stands in its own layer. They count from 1."""
    graph, copies = unfuse(lowered)
    fused = [node for node in lowered.nodes if isinstance(node.op, Fused)]
    numbers = {node: number for number, node in enumerate(fused, 1)}
    extras: dict[Node, dict[str, Any]] = defaultdict(dict)
    for node, live in zip(lowered.nodes, live_bytes(lowered, sizes), strict=True):
        for inner, share in work_shares(node).items():
            fields = extras[copies[inner]]
            if node in numbers and numbers[node] not in fields.get("kernels", ()):
                fields["kernels"] = (*fields.get("kernels", ()), numbers[node])
            if seconds is not None and inner.inputs:
                measured = fields.setdefault("measured", {"seconds": 0, "live": live, "values": []})
                measured["seconds"] += share * seconds.get(node, 0)
    scene = scene_of_graph(graph, sizes, extras)
    scene.is_plan = True
    for index, vertex in enumerate(scene.vertices):
        if vertex.measured and vertex.kind is Kind.OP:
            scene.schedule.append(Moment(index, vertex.role, vertex.measured["live"]))
    sources = _c_sources(fused) if target.kind == "cpu" else _cuda_sources(fused)
    return scene, [
        GeneratedKernel(kernel_title(node), (seconds or {}).get(node, 0), source)
        for node, source in zip(fused, sources, strict=True)
    ]


def _c_sources(nodes: Sequence[Node]) -> list[str]:
    texts: dict[Hashable, str] = {}
    sources = []
    for node in nodes:
        assert isinstance(node.op, Fused)
        for nest in node.op.nests:
            if nest.signature not in texts:
                rendered = render_nest(nest, vectors_of(Compiler.from_environment()))
                texts[nest.signature] = "\n".join(source.text for source in rendered.sources)
        sources.append("\n".join(texts[nest.signature] for nest in node.op.nests))
    return sources


def _cuda_sources(nodes: Sequence[Node]) -> list[str]:
    code = generate(nodes)
    return [source_file(code[node].grids) for node in nodes]


def map_back(plan: Scene, model: Scene) -> None:
    """Give the model's nodes the kernels, and the measurements, of the nodes made from them.

    Of several nodes of one site and role, such as the two gradients of a product, those with a
    result of the same size are taken, or else all. They share the time by their FLOPs.
    """
    origins: dict[Hashable, list[int]] = defaultdict(list)
    for index, vertex in enumerate(model.vertices):
        if vertex.kind is Kind.OP:
            origins[vertex.site, vertex.role].append(index)
            origins[vertex.site].append(index)
    for made in (vertex for vertex in plan.vertices if vertex.kind is Kind.OP):
        found = origins.get((made.site, made.role)) or origins.get(made.site) or []
        alike = [i for i in found if (v := model.vertices[i]).flops and v.size == made.size]
        work = {index: model.vertices[index].flops + 1 for index in alike or found}
        total = sum(work.values())
        for index, part in work.items():
            _credit(model.vertices[index], made, part / total)
        if made.measured:
            main = max(work, key=work.__getitem__, default=None)
            model.schedule.append(Moment(main, made.role, made.measured["live"]))


def _credit(written: Vertex, made: Vertex, share: float) -> None:
    written.kernels = tuple(sorted({*written.kernels, *made.kernels}))
    if made.measured:
        written.region = written.region or made.region
        facts = written.measured = written.measured or {}
        facts["seconds"] = facts.get("seconds", 0) + share * made.measured["seconds"]
        facts["live"] = max(facts.get("live", 0), made.measured["live"])
