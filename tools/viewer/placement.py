"""Decides which scope each vertex belongs in. Gradients and updates stay with their layer."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import takewhile
from typing import TypeAlias, TypeVar

from gradir.ir import Role
from gradir.tools.viewer.scene import Kind, Scene

T = TypeVar("T")
Scope: TypeAlias = tuple[str, ...]
_TERMINALS = (Kind.INPUT, Kind.OUTPUT)
FEW_TERMINALS = 8
"""Up to this many inputs or outputs are drawn at the top level; more would crowd it."""


def place_vertices(scene: Scene) -> list[tuple[Scope, int | None]]:
    """For each vertex: its scope, and the site that it stays with, unless it stands alone."""
    vertices = scene.vertices
    places: list[tuple[Scope, int | None]] = [
        (scope, vertex.site) for vertex, scope in zip(vertices, _scopes(scene), strict=True)
    ]
    outputs = [index for index, vertex in enumerate(vertices) if vertex.kind is Kind.OUTPUT]
    states = {v.name for v in vertices if v.kind in (Kind.PARAMETER, Kind.STATE, Kind.INPUT)}
    ordinary = {i for i in outputs if vertices[i].name.removesuffix(".next") not in states}
    if len(ordinary) > FEW_TERMINALS:
        ordinary = {index for index in ordinary if vertices[index].role is Role.FORWARD}
    for index in outputs:
        is_on_top = index in ordinary and len(ordinary) <= FEW_TERMINALS
        places[index] = ((), None) if is_on_top else places[vertices[index].operands[0].vertex]
    return places


def _scopes(scene: Scene) -> list[Scope]:
    """A weight that was declared outside any scope moves to the layer that reads it.

    An imported node that has lost its scope moves to the one around all its neighbours.
    """
    vertices = scene.vertices
    inputs_crowd = sum(vertex.kind is Kind.INPUT for vertex in vertices) > FEW_TERMINALS
    movable = [Kind.PARAMETER, Kind.STATE, *([Kind.INPUT] if inputs_crowd else [])]
    homes: dict[int, Scope] = {}
    for vertex, readers in zip(vertices, scene.readers, strict=True):
        if vertex.kind in movable and not vertex.scope:
            users = [vertices[index] for index in readers if vertices[index].kind is Kind.OP]
            forward = [user for user in users if user.role is Role.FORWARD]
            homes.setdefault(vertex.site, common_start(user.scope for user in forward or users))
    for vertex, readers in zip(vertices, scene.readers, strict=True):
        if vertex.is_forward_op and vertex.node_name and not vertex.scope:
            ends = [vertices[index] for index in [*(x.vertex for x in vertex.operands), *readers]]
            ends = [end for end in ends if end.is_forward_op or end.kind in _TERMINALS]
            homes.setdefault(vertex.site, common_start(end.scope for end in ends))
    return [vertex.scope or homes.get(vertex.site, ()) for vertex in vertices]


def common_start(sequences: Iterable[Iterable[T]]) -> tuple[T, ...]:
    columns = zip(*sequences, strict=False)
    return tuple(column[0] for column in takewhile(lambda c: len(set(c)) == 1, columns))
