"""The exact remainder of floats."""

from __future__ import annotations

import numpy as np

from gradir.ir import Emitter, Tensor, register_gradient
from gradir.ir.scalars import library_function
from gradir.ops.arithmetic import round
from gradir.ops.elementwise import Elementwise


class Remainder(Elementwise):
    """C's fmod, with the dividend's sign. a - trunc(a / b) * b would round the quotient."""

    function, kinds = np.fmod, "f"
    expression = library_function("fmod")

    def to_onnx(self, emit: Emitter, a: str, b: str) -> str:
        return emit.node("Mod", a, b, fmod=1)


@register_gradient(Remainder, linear=True)
def _remainder_gradient(
    op: Remainder, g: Tensor, y: Tensor, a: Tensor, b: Tensor
) -> tuple[Tensor, Tensor]:
    return g, g * round((y - a) / b)
