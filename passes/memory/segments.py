"""Cuts the forward nodes into segments, of which only the boundaries are kept (Chen et al., 2016).

While a segment's gradients run, memory holds that segment and the boundaries before it. So under a
limit the segments get shorter towards the end, and the last one is not dropped at all.
"""

from __future__ import annotations

from collections.abc import Set
from itertools import accumulate

from gradir.ir import Tensor
from gradir.passes.memory.activations import Activations

_PRECISION = 100
"""The search for the lowest limit ends within this fraction of it."""


class Segmenter:
    """Chooses which of the `candidates` to drop. A limit counts the bytes of candidates only.

    The segment that is not dropped starts at the position `stored_from` or later.
    """

    def __init__(
        self, activations: Activations, candidates: Set[Tensor], stored_from: int = 0
    ) -> None:
        self._activations, self._stored_from = activations, stored_from
        self._made = [[y for y in node.outputs if y in candidates] for node in activations.forward]
        saved = [activations.saved_bytes(results) for results in self._made]
        self._saved_from = list(accumulate(reversed(saved), initial=0))[::-1]
        self.highest_limit = self._saved_from[0]
        """No higher limit would drop less."""

    def lowest_limit(self) -> int:
        """For n equal layers, this gives about the square root of 2n segments."""
        low, high = -1, self.highest_limit
        while high - low > max(high // _PRECISION, 1):
            middle = (low + high) // 2
            low, high = (middle, high) if self._cuts(middle) is None else (low, middle)
        return high

    def dropped(self, limit: int) -> set[Tensor] | None:
        """The shortest start of the network that must go for `limit`, less its boundaries."""
        cuts = self._cuts(limit)
        if cuts is None:
            return None
        return {
            tensor
            for start, end in zip([0, *cuts], cuts, strict=False)
            for results in self._made[start:end]
            for tensor in results
            if self._activations.last_use.get(tensor, start) < end
        }

    def _cuts(self, limit: int) -> list[int] | None:
        cuts, start, room = [], 0, limit
        while self._saved_from[start] > room or start < self._stored_from:
            cut = self._next_cut(start, room)
            if cut is None:
                return None
            start, room = cut[0], room - cut[1]
            cuts.append(start)
        return cuts

    def _next_cut(self, start: int, room: int) -> tuple[int, int] | None:
        """Where the segment from `start` ends, and the bytes of its boundary.

        That is the first place after which the rest fits, or else where the boundary is smallest
        in relation to the segment.
        """
        size, last_use = self._activations.size, self._activations.last_use
        best: tuple[int, int] | None = None
        best_ratio = float("inf")
        boundary = 0
        dying: dict[int, int] = {}
        for position in range(start, len(self._made)):
            rest = self._saved_from[position + 1]
            segment = self._saved_from[start] - rest
            if segment > room:
                break
            for tensor in self._made[position]:
                boundary += size(tensor)
                end = last_use.get(tensor, position)
                dying[end] = dying.get(end, 0) + size(tensor)
            boundary -= dying.pop(position, 0)
            if boundary + rest <= room and position + 1 >= self._stored_from:
                return position + 1, boundary
            if segment and boundary <= room and boundary / segment <= best_ratio:
                best, best_ratio = (position + 1, boundary), boundary / segment
        return best
