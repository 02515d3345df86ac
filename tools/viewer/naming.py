"""Labels for the blocks that the viewer makes itself, from the names that a model has."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from gradir.tools.viewer.blocks import Block, Grouping, Item, vertices_of
from gradir.tools.viewer.placement import common_start
from gradir.tools.viewer.scene import Kind, Scene, Vertex

_GENERATED = re.compile(r"n?_?\d*|r\d+|val_\d+|node_.*|[A-Z][A-Za-z]*_+\d+|.*(::|_output_\d).*")
_WEIGHT_SUFFIX = re.compile(r"[./_](w|weights?|kernel|table|b|bias|scale)(_\d+)?$", re.IGNORECASE)
_NAMED = (Grouping.SCOPE, Grouping.LAYER, Grouping.CALL)
_WHOLE_WORDS = re.compile(r"(.*)[./_]")


def is_telling(name: str) -> bool:
    """Whether a person chose it, and not an exporter that counts."""
    return not _GENERATED.fullmatch(name)


def local_name(vertex: Vertex) -> str:
    """The name of its ONNX node or else of its results, without the scope."""
    name = vertex.node_name if vertex.kind is Kind.OP and vertex.node_name else vertex.name
    prefix = "/".join(vertex.scope) + "/"
    return name.removeprefix("/").removeprefix(prefix) if vertex.scope else name


def layer_label(scene: Scene, head: Block, weights: Iterable[Item]) -> str:
    """After its first node, or else after the first weight that this reads."""
    if head.grouping is Grouping.SCOPE:
        return head.label
    members = [scene.vertices[index] for index in head.vertices()]
    main = next((v for v in members if v.layer), next((v for v in members if v.operands), None))
    main = main or members[0]
    held = {index for item in weights for index in vertices_of(item)}
    read = [scene.vertices[i] for vertex in members for i, _ in vertex.operands if i in held]
    names = [local_name(main), *(_WEIGHT_SUFFIX.sub("", local_name(each)) for each in read)]
    return next(filter(is_telling, names), local_name(main) or main.call or main.op)


def gathering_label(scene: Scene, members: Sequence[int]) -> str:
    """After the output that the nodes give, the input that they read, or else their ops."""
    own = [scene.vertices[index] for index in members]
    given = [scene.vertices[reader] for index in members for reader in scene.readers[index]]
    read = [scene.vertices[index] for vertex in own for index, _ in vertex.operands]
    labels = [f"{v.name} ops" for v in given if v.kind is Kind.OUTPUT]
    labels += [f"{v.name} ops" for v in read if v.kind is Kind.INPUT]
    forward = [vertex for vertex in own if vertex.is_forward_op] or own
    ops = list(dict.fromkeys(vertex.op for vertex in sorted(forward, key=lambda v: -v.flops)))
    return labels[0] if labels else ", ".join(ops[:2]) + ", …" * (len(ops) > 2)


def part_labels(scene: Scene, pieces: Sequence[Sequence[Item]]) -> list[str]:
    """What the names in each piece begin with, if that tells it apart; else its first and last."""
    names = [_names(scene, piece) for piece in pieces]
    stems = [_stem(listed) for listed in names]
    return [
        stem if stem and stems.count(stem) == 1 else _span(listed)
        for stem, listed in zip(stems, names, strict=True)
    ]


def _names(scene: Scene, piece: Sequence[Item]) -> list[str]:
    blocks = [item for item in piece if isinstance(item, Block) and item.grouping in _NAMED]
    labels = [block.label for block in blocks if is_telling(block.label)]
    vertices = [scene.vertices[index] for item in piece for index in vertices_of(item)]
    vertices = [vertex for vertex in vertices if vertex.is_forward_op] or vertices
    return labels or [*filter(None, map(local_name, vertices))] or [v.op for v in vertices]


def _stem(names: Sequence[str]) -> str:
    if len(set(names)) == 1:
        return names[0]
    words = _WHOLE_WORDS.match("".join(common_start(names)))
    return words[1] if words else ""


def _span(names: Sequence[str]) -> str:
    return f"{names[0]} … {names[-1]}"
