"""A record of what the passes did."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from gradir.ir import Graph

Item = TypeVar("Item")


@dataclass(frozen=True)
class Stage:
    """A pass, the graph that it gave, and what it has to say."""

    name: str
    graph: Graph
    notes: tuple[str, ...] = ()


class Fallback(NamedTuple):
    """Something that takes a slower way than the backend's best, and why."""

    subject: str
    reason: str


class Report:
    """Give one to `gr.optimize` as `report=`, and print it afterwards."""

    def __init__(self) -> None:
        self.stages: list[Stage] = []
        """The graph as it was given, and then after each pass."""

    def __str__(self) -> str:
        lines = []
        for stage in self.stages:
            lines.append(f"{stage.name}: {len(stage.graph.nodes)} nodes")
            lines += [f"  {text}" for text in stage.notes]
        return "\n".join(lines)


_notes: ContextVar[list[str] | None] = ContextVar("notes", default=None)
_fallbacks: ContextVar[list[Fallback] | None] = ContextVar("fallbacks", default=None)


def note(text: str) -> None:
    """Say what the running pass did, or why it left something alone."""
    if (notes := _notes.get()) is not None and text not in notes:
        notes.append(text)


def note_fallback(subject: str, reason: str) -> None:
    """Say that something cannot have the backend's own kernel. The plan lists it."""
    note(f"no kernel of its own for {subject}: {reason}")
    if (fallbacks := _fallbacks.get()) is not None:
        fallbacks.append(Fallback(subject, reason))


def collecting_notes() -> AbstractContextManager[list[str]]:
    return _collecting(_notes)


def collecting_fallbacks() -> AbstractContextManager[list[Fallback]]:
    return _collecting(_fallbacks)


@contextmanager
def _collecting(variable: ContextVar[list[Item] | None]) -> Iterator[list[Item]]:
    items: list[Item] = []
    token = variable.set(items)
    try:
        yield items
    finally:
        variable.reset(token)
