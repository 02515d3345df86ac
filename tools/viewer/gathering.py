"""Gathers a block's children into the units that the user thinks in: calls and layers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

import networkx as nx

from gradir.ir import Role
from gradir.tools.viewer.blocks import Block, Grouping, Item, is_block, vertices_of
from gradir.tools.viewer.layers import has_weights
from gradir.tools.viewer.naming import gathering_label, layer_label, local_name
from gradir.tools.viewer.scene import Kind, Scene, Vertex

_SMALLEST_GATHERING = 3
_MOST_FOLLOWERS = 4


class Gatherer:
    def __init__(self, scene: Scene) -> None:
        self.scene = scene

    def gather_calls(self, block: Block) -> None:
        """A function that was built of several ops, such as a loss, gets its name back."""
        calls = {}
        for child in block.children:
            if is_block(child, Grouping.SITE) and (ops := self._forward_ops([child])):
                calls[child] = ops[0].call, ops[0].source
        flow = self._flow(block)
        linked: nx.Graph[Item] = nx.empty_graph(calls)
        named = {child for child, (call, _) in calls.items() if call}  # older files record none
        linked.add_edges_from(
            (a, b) for a, b in flow.edges if a in named and calls[a] == calls.get(b)
        )
        has_layers = len(self._layers(block)) >= _SMALLEST_GATHERING or any(
            is_block(child, Grouping.SCOPE) for child in block.children
        )
        groups = []
        for members in _components(linked):
            ops = self._forward_ops(members)
            # Among layers, an activation with the pieces of its gradient is one box as well.
            is_clutter = has_layers and len(members) == 1 and len(vertices_of(members[0])) > 2
            if is_clutter or len({vertex.op for vertex in ops}) > 1:
                label = local_name(ops[0]) if ops[0].is_imported else ops[0].call or ops[0].op
                groups.append(Block(Grouping.CALL, label, members))
        _adopt(block, groups)

    def gather_layers(self, block: Block) -> None:
        """Weights go with their only reader, and a product takes in what merely follows it."""
        flow = self._flow(block)
        weights: dict[Item, list[Item]] = defaultdict(list)
        for child in sorted(block.children, key=lambda child: min(vertices_of(child))):
            if flow.out_degree(child) == 1 and self._is_weight(child):
                (reader,) = flow.successors(child)
                if isinstance(reader, Block):
                    weights[reader] += [*weights.pop(child, []), child]
        flow.remove_nodes_from([each for listed in weights.values() for each in listed])
        groups, taken = [], set()
        for head in sorted(flow, key=lambda child: min(vertices_of(child))):
            if isinstance(head, Block) and head not in taken:
                chain = self._chain(head, flow)
                taken.update(chain)
                members = [each for item in chain for each in [*weights[item], item]]
                if len(members) > 1:
                    label = layer_label(self.scene, head, weights[head])
                    groups.append(Block(Grouping.LAYER, label, members))
        _adopt(block, groups)

    def gather_loose_nodes(self, block: Block) -> None:
        """Among layers, the nodes of a hand-written mask or loss would fill the picture."""
        sites = [c for c in block.children if is_block(c, Grouping.SITE) and not self._layers(c)]
        loose = [site for site in sites if self._forward_ops([site])]
        if 2 * len(self._forward_ops(loose)) > len(self._forward_ops([block])):
            return
        flow = self._flow(block)
        # Nodes on both sides of a layer stay apart, or their block and it would feed each other.
        depths = _depths(flow, {c for c in flow if c not in loose and flow.in_degree(c)})
        related: nx.Graph[Item] = nx.empty_graph(loose)
        related.add_edges_from(
            (a, b)
            for a, b in flow.edges
            if a in related and b in related and depths[a] == depths[b]
        )
        groups = []
        for members in _components(related):
            if len(members) >= _SMALLEST_GATHERING:
                indices = sorted(index for item in members for index in vertices_of(item))
                groups.append(Block(Grouping.PART, gathering_label(self.scene, indices), members))
        _adopt(block, groups)

    def _chain(self, head: Item, flow: nx.DiGraph[Item]) -> list[Item]:
        """`head`, and if it is one product, what then works on its result alone."""
        layers = self._layers(head)
        chain, most = [head], _MOST_FOLLOWERS if len(layers) == 1 and has_weights(layers[0]) else 0
        while len(chain) <= most and flow.out_degree(chain[-1]) == 1:
            (follower,) = flow[chain[-1]]
            if follower in chain or not self._merely_follows(chain[-1], follower, flow):
                break
            chain.append(follower)
        return chain

    def _merely_follows(self, leader: Item, item: Item, flow: nx.DiGraph[Item]) -> bool:
        """Not so a join, another layer, a reduction, or the terms of a hand-written loss."""
        if isinstance(item, int) or flow.in_degree(item) > 1 or self._layers(item):
            return False
        reduces = any(2 * edge["size"] < flow[leader][item]["size"] for edge in flow[item].values())
        sizes_after_next = [edge["size"] for reader in flow[item] for edge in flow[reader].values()]
        return not reduces and (item.grouping is Grouping.SCOPE or sizes_after_next != [1])

    def _flow(self, block: Block) -> nx.DiGraph[Item]:
        """The forward pass among the children. An edge has the size of its largest tensor."""
        vertices = self.scene.vertices
        owners = {index: child for child in block.children for index in vertices_of(child)}
        flow: nx.DiGraph[Item] = nx.DiGraph()
        flow.add_nodes_from(block.children)
        for index, owner in owners.items():
            for reader in self.scene.readers[index]:
                other = owners.get(reader, owner)
                if other != owner and vertices[index].role is vertices[reader].role is Role.FORWARD:
                    known = flow.get_edge_data(owner, other) or {"size": 0}
                    flow.add_edge(owner, other, size=max(known["size"], vertices[index].size))
        return flow

    def _forward_ops(self, items: Iterable[Item]) -> list[Vertex]:
        vertices = (self.scene.vertices[index] for item in items for index in vertices_of(item))
        return [vertex for vertex in vertices if vertex.is_forward_op]

    def _layers(self, item: Item) -> list[str]:
        return list({v.site: v.layer for v in self._forward_ops([item]) if v.layer}.values())

    def _is_weight(self, item: Item) -> bool:
        forward = (i for i in vertices_of(item) if self.scene.vertices[i].role is Role.FORWARD)
        return not is_block(item, Grouping.SCOPE) and self._data.isdisjoint(forward)

    @cached_property
    def _data(self) -> set[int]:
        """The vertices that depend on an input. Without inputs, all ops count."""
        kinds = {vertex.kind for vertex in self.scene.vertices}
        source = Kind.INPUT if Kind.INPUT in kinds else Kind.OP
        found: set[int] = set()
        for index, vertex in enumerate(self.scene.vertices):
            if vertex.kind is source or any(x.vertex in found for x in vertex.operands):
                found.add(index)
        return found


def _depths(flow: nx.DiGraph[Item], counted: Collection[Item]) -> dict[Item, int]:
    """For each item, the most of `counted` that lie on one way to it."""
    cycles = nx.condensation(flow)
    depths: dict[int, int] = {}
    for cycle in nx.topological_sort(cycles):
        is_counted = any(item in counted for item in cycles.nodes[cycle]["members"])
        depths[cycle] = is_counted + max((depths[c] for c in cycles.predecessors(cycle)), default=0)
    return {item: depths[cycle] for item, cycle in cycles.graph["mapping"].items()}


def _components(graph: nx.Graph[Item]) -> list[list[Item]]:
    places = {item: place for place, item in enumerate(graph)}
    return [sorted(each, key=places.__getitem__) for each in nx.connected_components(graph)]


def _adopt(block: Block, groups: Sequence[Block]) -> None:
    """Put each group in the place of its first member."""
    owners: dict[Item, Item] = {child: group for group in groups for child in group.children}
    block.children = list(dict.fromkeys(owners.get(child, child) for child in block.children))
