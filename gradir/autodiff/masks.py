"""Masked gradients, which keep a NaN in an unselected branch of `where` out of the result.

A zero gradient times a slope of NaN is NaN. So the mask is applied only after the elementwise ops
of the branch, and follows them through broadcasting.
"""

from __future__ import annotations

from gradir import ops
from gradir.ir import Masked, Node, Tensor, Trait, upstream
from gradir.ops.elementwise import Elementwise, Not
from gradir.ops.shape import Reshape, with_rank


def apply_mask(part: Tensor | Masked) -> Tensor:
    if not isinstance(part, Masked):
        return part
    if isinstance(part.mask.op, Not):
        return ops.where(part.mask.inputs[0], 0, part.value)
    return ops.where(part.mask, part.value, 0)


def add_mask(part: Tensor | Masked, mask: Tensor | None) -> Tensor | Masked:
    if mask is None:
        return part
    return Masked(part.value, part.mask & mask) if isinstance(part, Masked) else Masked(part, mask)


def mask_for_operands(node: Node, mask: Tensor) -> Tensor | None:
    """The mask of a result's gradient as that of the operands', or None if it is applied here."""
    if isinstance(node.op, Elementwise):
        return mask
    if not (_changes_unit_axes(node) and _may_have_nan_slope(node.inputs[0])):
        return None
    (x,), (y,) = node.inputs, node.outputs
    pairs = zip(with_rank(mask, y.ndim).shape, y.shape, strict=True)
    sizes = (of_mask for of_mask, size in pairs if size != 1)
    return mask.reshape([1 if size == 1 else next(sizes) for size in x.shape])


def unbroadcast(part: Tensor | Masked, x: Tensor) -> Tensor | Masked:
    """The gradient, summed over the copies that broadcasting made of each element of `x`.

    An element stays masked if all its copies are.
    """
    total = ops.sum_to(apply_mask(part), x.shape)
    if not (isinstance(part, Masked) and _may_have_nan_slope(x)):
        return total
    mask = part.mask
    sizes = ((1,) * mask.ndim + x.shape)[x.ndim :]
    axes = [axis for axis, size in enumerate(sizes) if mask.shape[axis] not in (size, 1)]
    held = ops.any(mask, axes, keepdims=True) if axes else mask
    return Masked(total, held.reshape(held.shape[max(mask.ndim - x.ndim, 0) :]))


def _may_have_nan_slope(x: Tensor) -> bool:
    """Whether a mask on its gradient would reach an elementwise op such as a root or a quotient."""

    def operands(node: Node) -> tuple[Tensor, ...]:
        return node.inputs if isinstance(node.op, Elementwise) or _changes_unit_axes(node) else ()

    chain = upstream([x], operands=operands)
    return any(isinstance(n.op, Elementwise) and Trait.CHEAP not in n.op.traits for n in chain)


def _changes_unit_axes(node: Node) -> bool:
    """Whether it only adds or drops axes of size 1, as `vmap` does to line operands up."""
    if not isinstance(node.op, Reshape):
        return False
    before, after = ([n for n in x.shape if n != 1] for x in (*node.inputs, *node.outputs))
    return before == after
