"""Holds back Ctrl-C and a polite kill until the work in hand is safe."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def deferred_interrupts(*, enabled: bool) -> Iterator[list[int]]:
    """Yields the signals received so far, and raises them on leaving. A second one acts at once."""
    received: list[int] = []
    can_hold = enabled and threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    previous = {
        n: old for n, old in handlers.items() if can_hold and old not in (None, signal.SIG_IGN)
    }

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def hold(number: int, frame: FrameType | None) -> None:
        received.append(number)
        restore()

    for number in previous:
        signal.signal(number, hold)
    try:
        yield received
    finally:
        restore()
    for held in received:
        signal.raise_signal(held)
