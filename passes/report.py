"""A record of what the passes did."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from gradir.ir import Graph


@dataclass(frozen=True)
class Stage:
    """A pass, the graph that it gave, and what it has to say."""

    name: str
    graph: Graph
    notes: tuple[str, ...] = ()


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


def note(text: str) -> None:
    """Say what the running pass did, or why it left something alone."""
    if (notes := _notes.get()) is not None and text not in notes:
        notes.append(text)


@contextmanager
def collecting_notes() -> Iterator[list[str]]:
    notes: list[str] = []
    token = _notes.set(notes)
    try:
        yield notes
    finally:
        _notes.reset(token)
