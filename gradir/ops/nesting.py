"""Tuples, lists and dicts of tensors, as control flow takes and returns them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any


def map_nested(change: Callable[[Any], Any], nest: Any) -> Any:
    """`nest` with each leaf changed, a dict's in the order of its keys. None holds no leaf."""
    if isinstance(nest, Mapping):
        changed = {key: map_nested(change, nest[key]) for key in sorted(nest, key=str)}
        return {key: changed[key] for key in nest}
    if isinstance(nest, tuple | list):
        items = [map_nested(change, item) for item in nest]
        return getattr(nest, "_make", type(nest))(items)
    return None if nest is None else change(nest)


def flatten(nest: Any) -> list[Any]:
    leaves: list[Any] = []
    map_nested(leaves.append, nest)
    return leaves


def unflatten(pattern: Any, leaves: Iterable[Any]) -> Any:
    """The first of `leaves`, arranged like `pattern`."""
    remaining = iter(leaves)
    return map_nested(lambda _: next(remaining), pattern)


def outline(nest: Any) -> str:
    """The arrangement of `nest` as text, for comparisons and messages. Lists count as tuples."""
    if isinstance(nest, Mapping):
        return "{" + ", ".join(f"{k!r}: {outline(nest[k])}" for k in sorted(nest, key=str)) + "}"
    if isinstance(nest, tuple | list):
        return f"({', '.join(map(outline, nest))})"
    return "None" if nest is None else "tensor"
