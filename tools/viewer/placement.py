"""Decides which block each vertex belongs in. A layer's gradient and update stay with the layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import StrEnum
from functools import cache
from itertools import takewhile
from typing import NamedTuple, TypeAlias, TypeVar

from gradir.ir import Role
from gradir.tools.viewer.scene import Kind, Scene

T = TypeVar("T")
Scope: TypeAlias = tuple[str, ...]
UPDATE_LABEL = "update"
FEW_TERMINALS = 8
"""Up to this many inputs or outputs are drawn at the top level; more would crowd it."""


class Grouping(StrEnum):
    SCOPE = "scope"
    REGION = "region"
    UPDATE = "update"
    PART = "part"


class Level(NamedTuple):
    grouping: Grouping
    label: str


def place_vertices(scene: Scene) -> list[tuple[Level, ...]]:
    """For each vertex, the blocks around it, outermost first."""
    scopes = _scopes(scene)
    outer, starts = _regions(scene, scopes, [v.region.partition("/")[0] for v in scene.vertices])
    inner, inner_starts = _regions(
        scene, scopes, [v.region.partition("/")[2] for v in scene.vertices]
    )

    @cache
    def levels(scope: Scope, region: str, form: str, is_update: bool) -> tuple[Level, ...]:
        result = [Level(Grouping.SCOPE, name) for name in scope]
        if form:
            result.insert(inner_starts[form], Level(Grouping.REGION, form))
        if region:
            result.insert(starts[region], Level(Grouping.REGION, region))
        return (*result, Level(Grouping.UPDATE, UPDATE_LABEL)) if is_update else tuple(result)

    paths = [
        levels(scope, region, form, vertex.role is Role.UPDATE)
        for vertex, scope, region, form in zip(scene.vertices, scopes, outer, inner, strict=True)
    ]
    outputs = [index for index, vertex in enumerate(scene.vertices) if vertex.kind is Kind.OUTPUT]
    states = {v.name for v in scene.vertices if v.kind in (Kind.PARAMETER, Kind.STATE, Kind.INPUT)}
    ordinary = {i for i in outputs if scene.vertices[i].name.removesuffix(".next") not in states}
    if len(ordinary) > FEW_TERMINALS:
        ordinary = {index for index in ordinary if scene.vertices[index].role is Role.FORWARD}
    for index in outputs:
        is_on_top = index in ordinary and len(ordinary) <= FEW_TERMINALS
        paths[index] = () if is_on_top else paths[scene.vertices[index].operands[0].vertex]
    return paths


def _scopes(scene: Scene) -> list[Scope]:
    """A weight that was declared outside any scope moves to the layer that reads it."""
    vertices = scene.vertices
    inputs_crowd = sum(vertex.kind is Kind.INPUT for vertex in vertices) > FEW_TERMINALS
    movable = [Kind.PARAMETER, Kind.STATE, *([Kind.INPUT] if inputs_crowd else [])]
    homes: dict[int, Scope] = {}
    for vertex, readers in zip(vertices, scene.readers, strict=True):
        if vertex.kind in movable and not vertex.scope:
            users = [vertices[index] for index in readers if vertices[index].kind is Kind.OP]
            forward = [user for user in users if user.role is Role.FORWARD]
            homes.setdefault(vertex.site, common_start(user.scope for user in forward or users))
    return [vertex.scope or homes.get(vertex.site, ()) for vertex in vertices]


def _regions(
    scene: Scene, scopes: list[Scope], labels: list[str]
) -> tuple[list[str], dict[str, int]]:
    """Each vertex's region, and the depth of scope at which each region's block stands.

    A region takes in the whole of each layer that it spans, and whatever leaves it only to return,
    such as a normalisation's statistics. Otherwise those layers would appear twice.
    """
    spanned: dict[str, set[Scope]] = defaultdict(set)
    for label, scope in zip(labels, scopes, strict=True):
        if label:
            spanned[label].add(scope)
    if not spanned:
        return [""] * len(scopes), {}
    starts = {region: len(common_start(inside)) for region, inside in spanned.items()}
    owners: dict[Scope, list[str]] = defaultdict(list)
    for region, inside in spanned.items():
        for scope in inside:
            owners[scope] += [region] if len(scope) > starts[region] else []

    indices = range(len(scopes))
    producers = [[operand.vertex for operand in vertex.operands] for vertex in scene.vertices]
    after = _nearest_regions(scene, labels, indices, producers)
    before = _nearest_regions(scene, labels, reversed(indices), scene.readers)
    regions = []
    for index, scope in enumerate(scopes):
        region = after[index] if after[index] == before[index] else ""
        if not region or scope not in spanned[region]:
            region = owners[scope][0] if len(owners[scope]) == 1 else ""
        regions.append(region)
    return regions, starts


def _nearest_regions(
    scene: Scene, labels: list[str], order: Iterable[int], neighbours: Sequence[Sequence[int]]
) -> list[str]:
    """Each vertex's own region, or else the first that it reaches without changing role."""
    nearest = labels.copy()
    for index in order:
        role = scene.vertices[index].role
        for other in neighbours[index]:
            if not nearest[index] and scene.vertices[other].role is role:
                nearest[index] = nearest[other]
    return nearest


def common_start(sequences: Iterable[Iterable[T]]) -> tuple[T, ...]:
    columns = zip(*sequences, strict=False)
    return tuple(column[0] for column in takewhile(lambda c: len(set(c)) == 1, columns))
