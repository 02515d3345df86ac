"""Ops that say how a session runs a graph, rather than what it computes."""

from __future__ import annotations

import numpy as np

from gradir.ir import Emitter, Op, Scalar, Trait
from gradir.ops.elementwise import Elementwise


class Kernel(Op):
    """An op that lowering makes, and that runs as generated code or as a call to a library."""

    @property
    def launches(self) -> int:
        """How many times it starts work on the device."""
        return 1

    def describe(self) -> str:
        """Its line in a printed plan."""
        return self.kind


class Materialize(Elementwise):
    """A value that fusion must store, since computing it inside its readers would be slower."""

    traits = Trait.ELEMENTWISE | Trait.EXACT
    function, kinds = np.asarray, "bfiu"

    def expression(self, x: Scalar) -> Scalar:
        return x

    def to_onnx(self, emit: Emitter, x: str) -> str:
        return x
