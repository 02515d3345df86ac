"""Ops that are defined by other ops."""

from __future__ import annotations

from typing import Any

from gradir.ir.emitter import Emitter
from gradir.ir.evaluate import evaluate_function
from gradir.ir.op import Op
from gradir.ir.tensor import Tensor


class Composite(Op):
    """An op that passes see whole. Its expansion is its default value, lowering and gradient."""

    def expand(self, *args: Any, **kwargs: Any) -> Tensor:
        """The result, built from simpler ops on the operands."""
        raise NotImplementedError(f"{self.kind} needs an expand method")

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return evaluate_function(self.expand, *args)

    def to_onnx(self, *args: Any, **kwargs: Any) -> Any:
        emit: Emitter = args[0]
        return emit.inline(self.expand, *args[1:])
