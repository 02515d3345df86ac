"""Compares the settings of ONNX nodes that only training uses, and that no result would show."""

from __future__ import annotations

from gradir.tools.viewer.scene import Kind, Scene, Vertex

_SETTINGS = {"Dropout": ("ratio", "0.5"), "BatchNormalization": ("momentum", "0.9")}
"""For each op: the setting, and its default."""
_COMPUTED = "computed"


def changed_setting(old: Scene, new: Scene) -> str:
    """Where both have as many nodes of an op, these pair up by name, or else in order."""
    for op, (setting, _) in _SETTINGS.items():
        was, now = _values(old, op), _values(new, op)
        if len(was) != len(now):
            continue
        order = was if was.keys() == now.keys() else now
        for a, b in zip(was.values(), map(now.get, order), strict=True):
            if a != b and _COMPUTED not in (a, b):
                return f"a {op}'s {setting} was {a} and is {b}"
    return ""


def unmatched_settings(old: Scene, new: Scene) -> str:
    """A sentence, if they cannot all be compared. An optimised model has often lost such nodes."""
    for op, (setting, _) in _SETTINGS.items():
        was, now = _values(old, op), _values(new, op)
        if len(was) != len(now):
            return (
                f"Training may differ: the number of {op} nodes was {len(was)} and is {len(now)}."
            )
        if _COMPUTED in [*was.values(), *now.values()]:
            return f"Training may differ: a {op}'s {setting} is computed, and was not compared."
    return ""


def _values(scene: Scene, op: str) -> dict[str, str]:
    return {vertex.name: _value(scene, vertex) for vertex in scene.vertices if vertex.op == op}


def _value(scene: Scene, vertex: Vertex) -> str:
    ratios = [x for x in vertex.operands[1:] if not scene.type_of(x).startswith("bool")]
    if vertex.op != "Dropout" or not ratios:
        setting, default = _SETTINGS[vertex.op]
        return dict(vertex.attributes).get(setting, default)
    source = scene.vertices[ratios[0].vertex]
    while source.op in ("Identity", "Cast"):
        source = scene.vertices[source.operands[0].vertex]
    stated = source.attributes if source.kind is Kind.CONSTANT or source.op == "Constant" else ()
    return stated[0][1] if stated else _COMPUTED
