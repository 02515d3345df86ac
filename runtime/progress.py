"""Tells how training goes: to callbacks, as a bar on a terminal, and as a line for each epoch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bar


@dataclass(frozen=True)
class Progress:
    """What `train` passes to `on_step` and `on_epoch`."""

    epoch: int
    """The number of the present epoch, from 1."""
    step: int
    """The steps taken so far, those before a resumption included."""
    values: Mapping[str, Any]
    """The step's scalar outputs, or the epoch's entries of the history."""
    history: Mapping[str, Sequence[Any]]
    """Of the finished epochs."""
    stop: Callable[[], None] = field(repr=False)
    """Call it to make `train` write its checkpoint and return."""


class ProgressBar:
    def __init__(self, epochs: int, batches: int | None, *, visible: bool) -> None:
        self._epochs = epochs
        self._console = Console(stderr=True, quiet=not visible, markup=False, highlight=False)
        self._bar = Bar(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[means]}", markup=False),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
            disable=not (visible and self._console.is_terminal),
        )
        self._task = self._bar.add_task("", total=batches, means="")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show_batch(self, epoch: int, done: int, means: Mapping[str, float]) -> None:
        if not self._bar.disable:
            title = self._title(epoch)
            self._bar.update(self._task, description=title, completed=done, means=_format(means))

    def show_epoch(self, epoch: int, values: Mapping[str, Any]) -> None:
        self.say(f"{self._title(epoch)}  {_format(values)}")
        self._bar.reset(self._task, means="")

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True, emoji=False)

    def _title(self, epoch: int) -> str:
        return f"epoch {epoch + 1}/{self._epochs}"


def _format(values: Mapping[str, Any]) -> str:
    return "  ".join(
        f"{name} {value:.4g}" for name, value in values.items() if isinstance(value, float)
    )
