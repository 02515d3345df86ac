"""Outputs that show, layer by layer, how well the gradient's scale fits float16.

A gradient that has underflowed no longer says what it lost, so the shares are counted on a second,
float32 pass.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from gradir import ops
from gradir.autodiff import pull_back
from gradir.ir import FLOAT16, Node, Role, Tensor, derived_from, upstream
from gradir.ir.effects import Effect
from gradir.ops.elementwise import Cast
from gradir.ops.statistics import widened
from gradir.passes.precision.policy import FLOAT16_MAX

PREFIX = "diagnostics/"
MEASURES = ("scale", "underflow", "overflow")
_ROUNDS_TO_ZERO = 2.0**-25


def diagnostics(y: Tensor, seed: Tensor, layers: Mapping[Node, Tensor]) -> dict[str, Tensor]:
    """For each layer, first to last, the measures of the gradient of its result."""
    twins = _in_float32(y)
    nodes = list(layers)[::-1]
    exact = pull_back([(twins[y], widened(seed))], [twins[node.outputs[0]] for node in nodes])
    outputs: dict[str, Tensor] = {}
    seen: Counter[str] = Counter()
    for node, g in zip(nodes, exact, strict=True):
        assert g is not None
        name = node.origin.scope or node.op.kind
        seen[name] += 1
        name += f"#{seen[name]}" if seen[name] > 1 else ""
        with derived_from(node.origin.as_role(Role.GRADIENT)):
            size = abs(g) * layers[node]
            nonzero = abs(g) > 0
            lost = _count(nonzero & (size <= _ROUNDS_TO_ZERO)) / ops.maximum(_count(nonzero), 1)
            values = layers[node], lost, ops.mean(size > FLOAT16_MAX)
        outputs |= {f"{PREFIX}{name}/{k}": v for k, v in zip(MEASURES, values, strict=True)}
    return outputs


def _count(mask: Tensor) -> Tensor:
    return mask.astype("float32").sum()


def _in_float32(y: Tensor) -> dict[Tensor, Tensor]:
    """For each tensor that `y` needs, the same computed without float16 and without effects."""
    twins: dict[Tensor, Tensor] = {}
    for node in upstream([y]):
        operands = [twins[x] for x in node.inputs]
        with derived_from(node.origin):
            if not operands:
                results = node.outputs
            elif isinstance(node.op, Effect) or node.op == Cast(FLOAT16):
                carrier = operands[0]
                results = (carrier if isinstance(node.op, Effect) else carrier.astype("float32"),)
            elif node.op.bodies:
                typed = zip(operands, node.inputs, strict=True)
                results = node.op.apply(*(new.astype(old.dtype) for new, old in typed))
            else:
                results = node.op.apply(*operands)
            for old, new in zip(node.outputs, results, strict=True):
                twins[old] = widened(new) if new.type.is_float else new
    return twins
