"""Ops that are defined by other ops."""

from __future__ import annotations

from typing import Any

from gradir.ir.emitter import Emitter
from gradir.ir.evaluate import evaluate_tensors
from gradir.ir.leaves import placeholders
from gradir.ir.op import Op
from gradir.ir.tensor import Tensor
from gradir.ir.types import type_of_array


class Composite(Op):
    """An op that passes see whole. Its expansion is its default value, lowering and gradient."""

    def expand(self, *args: Any, **kwargs: Any) -> Any:
        """The result, or a tuple of several, built from simpler ops on the operands."""
        raise NotImplementedError(f"{self.kind} needs an expand method")

    def expansion(self, *operands: Tensor) -> tuple[Tensor, ...]:
        """The results of `expand`, as a tuple even if there is only one."""
        results = self.expand(*operands)
        return (results,) if isinstance(results, Tensor) else tuple(results)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        inputs = placeholders(map(type_of_array, args))
        values = evaluate_tensors(self.expansion(*inputs), dict(zip(inputs, args, strict=True)))
        return values[0] if len(values) == 1 else tuple(values)

    def to_onnx(self, *args: Any, **kwargs: Any) -> Any:
        emit: Emitter = args[0]
        values = emit.multi_inline(self.expansion, *args[1:])
        return values[0] if len(values) == 1 else values
