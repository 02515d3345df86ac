"""The base of the ops that a session runs through the bridge."""

from __future__ import annotations

from gradir.ir import Op


class Kernel(Op):
    """An op that lowering makes, and that runs as generated code or as a call to a library."""

    @property
    def launches(self) -> int:
        """How many times it starts work on the device."""
        return 1

    def describe(self) -> str:
        """Its line in a printed plan."""
        return self.kind
