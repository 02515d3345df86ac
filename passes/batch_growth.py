"""Tells a sum over the batch from a mean, since only a mean can be averaged over shards.

A tensor's degree is the power of k by which its values grow when the batch is repeated k times.
"""

from __future__ import annotations

from collections.abc import Sequence, Set

from gradir.ir import Dim, Graph, GraphError, Node, Role, Tensor, product, upstream
from gradir.ir.dims import Atom, Name, Symbolic, names_in
from gradir.onnx.opaque import Opaque
from gradir.ops.arithmetic import Div, Mul, Pow, Square
from gradir.ops.creation import DimValue, scalar_value
from gradir.ops.elementwise import Cast
from gradir.ops.products import MatMul
from gradir.ops.reduction import Sum
from gradir.ops.transcendental import Smooth, Sqrt


def batch_sizes(step: Graph) -> set[Name]:
    """The named sizes that add up over shards: the batch's, and those of selections from it."""
    sizes = set(names_in(dim for x in step.inputs.values() for dim in x.shape[:1]))
    for node in selections(step):
        if not sizes.isdisjoint(names_in(node.inputs[0].shape)):
            sizes.update(node.bound_sizes())
    return sizes


def selections(step: Graph) -> list[Node]:
    """The nodes that find what a boolean mask selects, and so bind its size."""
    return [n for n in step.nodes if isinstance(n.op, Opaque) and n.op.op_type == "NonZero"]


def refuse_batch_sums(step: Graph) -> None:
    """Raise if a scalar output, such as the loss, or a running statistic grows with the batch."""
    shared = {f"the output {name!r}": y for name, y in step.outputs.items() if y.size == 1}
    shared |= {f"the next value of {name!r}": y for name, y in step.updates.items()}
    shared = {label: y for label, y in shared.items() if y.origin.role is Role.FORWARD}
    degrees = _degrees(upstream(list(shared.values())), batch_sizes(step))
    for label, y in shared.items():
        if degrees[y] > 0:
            raise GraphError(
                f"{label} is a sum over the batch, so it cannot be averaged over shards",
                hint="make it a mean over the examples",
                origin=y.origin,
            )


def _degrees(nodes: Sequence[Node], batch: Set[Name]) -> dict[Tensor, float]:
    degrees: dict[Tensor, float] = {}
    for node in nodes:
        degree = _degree(node, [degrees[x] for x in node.inputs], batch)
        degree += _sums_over(node, batch)
        degrees |= dict.fromkeys(node.outputs, degree)
    return degrees


def _sums_over(node: Node, batch: Set[Name]) -> int:
    """How many axes of the batch's size the node adds up."""
    match node.op, node.inputs:
        case Sum(axes), [x]:
            return _power_along(x, axes, batch)
        case MatMul(transpose_a), [a, _]:
            return _power_in(a.shape[-2 if transpose_a else -1], batch)
    return 0


def is_proportional(dim: Dim, batch: Set[Name]) -> bool:
    """Whether each of its terms has one of the batch's sizes as a factor, and no other trace."""
    terms = dim.terms if isinstance(dim, Symbolic) else ()
    factors = [[atom for atom in monomial if _mentions(atom, batch)] for monomial, _ in terms]
    return bool(terms) and all(len(each) == 1 and each[0] in batch for each in factors)


def _degree(node: Node, operands: Sequence[float], batch: Set[Name]) -> float:
    """Of each of the terms that the node adds up, or else of its result."""
    match node.op, node.inputs:
        case DimValue(dim), _:
            return _power_in(dim, batch)
        case Mul() | MatMul(), _:
            return sum(operands)
        case Div(), _:
            return operands[0] - operands[1]
        case Pow(), [_, exponent]:
            return operands[0] * (scalar_value(exponent) or 0)
        case Square(), _:
            return operands[0] * 2
        case Sqrt(), _:
            return operands[0] / 2
        case Cast(), _:
            return operands[0]
        case Smooth(), _:
            return 0
    # Conditions and indices only choose among the values.
    pairs = zip(operands, node.inputs, strict=True)
    return max((degree for degree, x in pairs if x.dtype == node.outputs[0].dtype), default=0)


def _power_along(x: Tensor, axes: Sequence[int], batch: Set[Name]) -> int:
    return _power_in(product(x.shape[axis] for axis in axes), batch)


def _power_in(dim: Dim, batch: Set[Name]) -> int:
    terms = dim.terms if isinstance(dim, Symbolic) else ()
    counts = (sum(_mentions(atom, batch) for atom in monomial) for monomial, _ in terms)
    return max(counts, default=0)


def _mentions(atom: Atom, batch: Set[Name]) -> bool:
    return not batch.isdisjoint(Symbolic((((atom,), 1),)).names)
