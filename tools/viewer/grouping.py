"""Builds the tree of blocks: from scopes, and by itself where scopes leave too much to show."""

from __future__ import annotations

from collections import Counter

from gradir.ir import Role
from gradir.tools.viewer.blocks import Block, Grouping, Item, is_block, vertices_of
from gradir.tools.viewer.gathering import Gatherer
from gradir.tools.viewer.parts import split
from gradir.tools.viewer.placement import Scope, place_vertices
from gradir.tools.viewer.scene import Kind, Scene

_CROWD = 12
_MOST_UNITS = 26
"""As many as one screen shows. A node and its gradient are one unit."""
_MOST_CHILDREN = 48
_WRAPPER_SHARE = 2 / 3


def build_blocks(scene: Scene) -> Block:
    """Constants are left out: they are shown as part of the nodes that read them."""
    root, gatherer = _scope_tree(scene), Gatherer(scene)
    for block in reversed(list(root.blocks())):
        block.children = [_join_scopes(child) for child in block.children]
    _dissolve_wrappers(root, scene)
    scopes = [block for block in root.blocks() if block.grouping is Grouping.SCOPE]
    for block in scopes:
        if block is root or len(block.children) > _CROWD:
            gatherer.gather_calls(block)
            if len(block.children) > _CROWD:
                gatherer.gather_layers(block)
            gatherer.gather_loose_nodes(block)
    for block in root.blocks():  # this visits the new parts too
        if len(block.children) > _MOST_UNITS and block.grouping is not Grouping.SITE:
            split(block, scene)
    for block in reversed(list(root.blocks())):
        if block.grouping is not Grouping.SITE:
            _release_sites(block, scene)
    for block in root.blocks():
        if len(block.children) > _MOST_CHILDREN:
            split(block, scene)
    for block in reversed(list(root.blocks())):
        block.children = [_unwrap(child, is_on_top=block is root) for child in block.children]
    _assign_keys(root)
    return root


def _scope_tree(scene: Scene) -> Block:
    root = Block(Grouping.SCOPE, "", key="/")
    scopes: dict[Scope, Block] = {(): root}
    sites: dict[tuple[Scope, int], Block] = {}
    for index, (scope, site) in enumerate(place_vertices(scene)):
        if scene.vertices[index].kind is Kind.CONSTANT:
            continue
        for depth in range(0 if scope in scopes else len(scope)):
            if (path := scope[: depth + 1]) not in scopes:
                scopes[path] = Block(Grouping.SCOPE, path[-1], key="/" + "/".join(path))
                scopes[path[:-1]].children.append(scopes[path])
        if site is None or (scene.vertices[index].kind is Kind.INPUT and not scope):
            scopes[scope].children.append(index)
            continue
        if (scope, site) not in sites:
            sites[scope, site] = Block(Grouping.SITE, "")
            scopes[scope].children.append(sites[scope, site])
        sites[scope, site].children.append(index)
    return root


def _release_sites(block: Block, scene: Scene) -> None:
    """Their nodes become the block's own, with the updates in one block of theirs."""
    children: list[Item] = []
    updates = Block(Grouping.UPDATE, "update")
    for child in block.children:
        for item in vertices_of(child) if is_block(child, Grouping.SITE) else [child]:
            is_update = isinstance(item, int) and scene.vertices[item].role is Role.UPDATE
            (updates.children if is_update else children).append(item)
    block.children = [*children, updates] if updates.children else children


def _join_scopes(item: Item) -> Item:
    """A scope that holds only another would cost a click and say nothing."""
    match item:
        case Block(Grouping.SCOPE, outer, [Block(Grouping.SCOPE) as inner]):
            inner.label = f"{outer}/{inner.label}"
            return inner
    return item


def _unwrap(item: Item, *, is_on_top: bool) -> Item:
    """So would any block around one thing. But the overview names each of the user's layers."""
    if isinstance(item, int) or len(item.children) > 1:
        return item
    if isinstance(only := item.children[0], Block):
        item.children = only.children
        return item
    return item if is_on_top and item.grouping is Grouping.SCOPE else only


def _dissolve_wrappers(root: Block, scene: Scene) -> None:
    """A scope that has nearly all of a model's layers says nothing, so they take its place."""
    has_layers = any(vertex.layer for vertex in scene.vertices)

    def weight(block: Block) -> int:
        members = (scene.vertices[index] for index in block.vertices())
        return len({v.site for v in members if (v.layer if has_layers else v.is_forward_op)})

    least = max(_WRAPPER_SHARE * weight(root), 1)
    while wrapper := next((each for each in _scopes_in(root) if weight(each) > least), None):
        inner = _scopes_in(wrapper)
        if len(inner) < 2 and len(wrapper.children) <= _CROWD:
            return
        for scope in inner:
            scope.label = f"{wrapper.label}/{scope.label}"
        place = root.children.index(wrapper)
        root.children[place : place + 1] = wrapper.children


def _scopes_in(block: Block) -> list[Block]:
    return [c for c in block.children if isinstance(c, Block) and c.grouping is Grouping.SCOPE]


def _assign_keys(root: Block) -> None:
    """A scope has its path. Any other block goes by its label, within the scope around it."""
    namesakes: Counter[str] = Counter()
    scopes = {root: root.key}
    for block in root.blocks():
        for child in block.children:
            if isinstance(child, Block):
                scopes[child] = child.key or scopes[block]
                if not child.key:
                    within = block.key if child.grouping is Grouping.UPDATE else scopes[block]
                    namesakes[key := f"{within} {child.grouping} {child.label}"] += 1
                    child.key = f"{key} {namesakes[key]}"
