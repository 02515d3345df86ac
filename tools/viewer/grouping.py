"""Builds the tree of blocks: from scopes, and by itself where scopes leave too much to show."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence

import networkx as nx

from gradir.ir import Role
from gradir.tools.viewer.blocks import Block, Item, vertices_of
from gradir.tools.viewer.placement import (
    FEW_TERMINALS,
    UPDATE_LABEL,
    Grouping,
    Level,
    place_vertices,
)
from gradir.tools.viewer.scene import Kind, Scene

_MOST_CHILDREN = 48
_MOST_PARTS = 10
_SMALLEST_PART = 20
_CROWD = 12
_SMALLEST_GATHERING = 3


def build_blocks(scene: Scene) -> Block:
    """Constants are left out: they are shown as part of the nodes that read them."""
    root = Block(Grouping.SCOPE, "")
    known: dict[tuple[Level, ...], Block] = {(): root}
    for index, path in enumerate(place_vertices(scene)):
        if scene.vertices[index].kind is Kind.CONSTANT:
            continue
        for depth in range(0 if path in known else len(path)):
            if path[: depth + 1] not in known:
                block = known[path[: depth + 1]] = Block(*path[depth])
                known[path[:depth]].children.append(block)
        known[path].children.append(index)
    for block in reversed(list(root.blocks())):
        block.children = [_unwrap(child) for child in block.children]
    for block in list(root.blocks()):
        if block is root or len(block.children) > _CROWD:
            _gather_loose_nodes(block, scene)
    positions = _positions(scene)
    for block in root.blocks():  # this visits the new parts too
        if len(block.children) > _MOST_CHILDREN:
            _split(block, scene, positions)
    return root


def _unwrap(item: Item) -> Item:
    """A block around a single thing would only cost a click."""
    if isinstance(item, int) or len(item.children) > 1 or item.grouping is Grouping.REGION:
        return item
    (only,) = item.children
    if isinstance(only, Block) and only.grouping is Grouping.UPDATE:
        only.label = item.label
    elif isinstance(only, Block):
        only.label = f"{item.label}{'/' if only.grouping is Grouping.SCOPE else ': '}{only.label}"
    return only


def _gather_loose_nodes(block: Block, scene: Scene) -> None:
    """Among blocks, the unscoped nodes of an activation or a loss would fill the picture."""
    vertices = scene.vertices
    loose = {c for c in block.children if isinstance(c, int) and vertices[c].kind is Kind.OP}
    layers = [c for c in block.children if isinstance(c, Block) and c.grouping != Grouping.UPDATE]
    if not layers or 2 * len(loose) > len(block.vertices()):
        return
    owners = {index: child for child in block.children for index in vertices_of(child)}
    forward: nx.DiGraph[Item] = nx.DiGraph()
    forward.add_nodes_from(block.children)
    related: nx.Graph[int] = nx.empty_graph(sorted(loose))
    first_of_site: dict[int, int] = {}
    for index, owner in owners.items():
        if index in loose:
            related.add_edge(index, first_of_site.setdefault(vertices[index].site, index))
        for reader in scene.readers[index]:
            if index in loose and reader in loose:
                related.add_edge(index, reader)
            if vertices[reader].role is Role.FORWARD and owners.get(reader, owner) != owner:
                forward.add_edge(owner, owners[reader])
    for members in nx.connected_components(related):
        outside = nx.node_boundary(forward, members)
        returns = any(nx.descendants(forward, item) & members for item in outside)
        if len(members) >= _SMALLEST_GATHERING and not returns:
            others = [child for child in block.children if child not in members]
            label = _gathering_label(scene, sorted(members))
            block.children = [*others, Block(Grouping.PART, label, [*sorted(members)])]


def _gathering_label(scene: Scene, members: Sequence[int]) -> str:
    """After the output that the nodes give, the input that they read, or else their ops."""
    own = [scene.vertices[index] for index in members]
    given = [scene.vertices[reader] for index in members for reader in scene.readers[index]]
    read = [scene.vertices[index] for vertex in own for index, _ in vertex.operands]
    labels = [f"{v.name} ops" for v in given if v.kind is Kind.OUTPUT]
    labels += [f"{v.name} ops" for v in read if v.kind is Kind.INPUT]
    forward = [vertex for vertex in own if vertex.role is Role.FORWARD] or own
    ops = list(dict.fromkeys(vertex.op for vertex in sorted(forward, key=lambda v: -v.flops)))
    return labels[0] if labels else ", ".join(ops[:2]) + ", …" * (len(ops) > 2)


def _positions(scene: Scene) -> list[int]:
    """Where each vertex belongs along the forward pass."""
    by_site: dict[int, int] = {}
    for index, vertex in enumerate(scene.vertices):
        if vertex.kind is Kind.OP and vertex.role is Role.FORWARD:
            by_site.setdefault(vertex.site, index)
    for vertex, readers in zip(scene.vertices, scene.readers, strict=True):
        if not vertex.operands and readers:
            first = min(by_site.get(scene.vertices[index].site, index) for index in readers)
            by_site.setdefault(vertex.site, first)
    positions: list[int] = []
    for vertex in scene.vertices:
        positions.append(by_site.get(vertex.site, positions[-1] if positions else 0))
    return positions


def _split(block: Block, scene: Scene, positions: Sequence[int]) -> None:
    """Divide a long run of children into parts. Each update goes with its parameter's part."""
    terminals = [
        child
        for child in block.children
        if isinstance(child, int) and scene.vertices[child].kind in (Kind.INPUT, Kind.OUTPUT)
    ]
    kept = terminals if len(terminals) <= FEW_TERMINALS and not block.label else []
    updates = [c for c in block.children if isinstance(c, Block) and c.label == UPDATE_LABEL]
    updates = [update for update in updates if update.grouping is Grouping.UPDATE]
    starts = {child: min(positions[i] for i in vertices_of(child)) for child in block.children}
    run = sorted((c for c in block.children if c not in [*kept, *updates]), key=starts.__getitem__)
    cuts = _cuts(scene, run, [starts[child] for child in run])
    pieces = [run[start:end] for start, end in itertools.pairwise([0, *cuts, len(run)])]

    prefix = f"{block.label}." if block.label.startswith("part ") else "part "
    parts = [
        Block(Grouping.PART, _span_label(piece) or f"{prefix}{number}", piece)
        for number, piece in enumerate(pieces, 1)
    ]
    borders = [starts[run[cut]] for cut in cuts]
    shares: dict[Block, list[Item]] = defaultdict(list)
    for index in (index for update in updates for index in update.vertices()):
        shares[parts[bisect.bisect(borders, positions[index])]].append(index)
    for part, members in shares.items():
        part.children.append(Block(Grouping.UPDATE, UPDATE_LABEL, members))
    block.children = [*kept, *parts]


def _cuts(scene: Scene, run: Sequence[Item], starts: Sequence[int]) -> list[int]:
    """Where the fewest tensors cross, and not between a node and its gradient."""
    crossings = _crossings(scene, [vertices_of(child) for child in run])
    size = max(_SMALLEST_PART, -(-len(run) // _MOST_PARTS))
    cuts = [0]
    while len(run) - cuts[-1] > size * 3 // 2:
        ideal = cuts[-1] + size
        window = range(ideal - size // 2, min(ideal + size // 2, len(run) - size // 2) + 1)
        costs = [(starts[c - 1] == starts[c], crossings[c], abs(c - ideal), c) for c in window]
        cuts.append(min(costs)[-1])
    return cuts[1:]


def _crossings(scene: Scene, run: Sequence[Sequence[int]]) -> list[int]:
    """For each place in the run, how many tensors are made on one side and read on the other."""
    place = {index: number for number, members in enumerate(run) for index in members}
    steps: Counter[int] = Counter()
    for index, number in place.items():
        touched = [number, *(place[reader] for reader in scene.readers[index] if reader in place)]
        steps[min(touched) + 1] += 1
        steps[max(touched) + 1] -= 1
    return list(itertools.accumulate(steps[cut] for cut in range(len(run) + 1)))


def _span_label(piece: Sequence[Item]) -> str:
    labels = [c.label for c in piece if isinstance(c, Block) and c.grouping is Grouping.SCOPE]
    return f"{labels[0]} … {labels[-1]}" if len(labels) > max(1, len(piece) // 4) else ""
