"""`vmap`, which applies a function of one example to a batch of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

from gradir.ir import Dim, DTypeError, OptionError, ShapeError, Tensor
from gradir.ir.types import normalize_axis
from gradir.ops.batch_axis import repeat_for_each
from gradir.ops.batching import batch_tensors, is_mapped
from gradir.ops.bodies import Argument
from gradir.ops.creation import arange, as_tensor
from gradir.ops.gather import Take
from gradir.ops.looping import at_position
from gradir.ops.nesting import flatten, outline, unflatten
from gradir.ops.shape import moveaxis


def vmap(function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that gives what stacking the results of `function` for each example would.

    `in_axes` is the axis of the examples in every positional argument, or a tuple with one entry
    for each. None passes an argument as it is, as keyword arguments are passed. Arguments and
    results may be tuples, lists and dicts of tensors, and their axes may be nested alike.
    `out_axes` is where the results get the examples' axis, or None for one that all share.

    `function` is called once, and may use any tensor, `gradients` included. Each example gets its
    own random numbers.
    """
    if not callable(function):
        raise DTypeError(
            f"vmap takes a function, not a {type(function).__name__}",
            hint="write gr.vmap(function)(x)",
        )

    @functools.wraps(function, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, axes = flatten(args), _axis_of_each_leaf("in_axes", in_axes, args)
        sources = {i: _source(leaves[i], axis) for i, axis in enumerate(axes) if axis is not None}
        count = _common_size([x.shape[axis] for x, axis in sources.values()])

        # An example is x[position], so a gradient flows on to whatever x was computed from.
        positions = arange(count)
        position = Argument(is_element=True)(positions)
        batches = {position: positions}
        for index, (x, axis) in sources.items():
            leaves[index] = Take(axis)(x, position)
            batches[leaves[index]] = moveaxis(x, axis, 0)
        arguments = [
            new if any(old is not leaf for old, leaf in _paired_leaves(given, new)) else given
            for given, new in zip(args, unflatten(args, leaves), strict=True)
        ]
        with at_position(position):
            returned = function(*arguments, **kwargs)

        results = [as_tensor(leaf) for leaf in flatten(returned)]
        found = batch_tensors(results, batches, count)
        places = _axis_of_each_leaf("out_axes", out_axes, returned)
        triples = zip(found, results, places, strict=True)
        return unflatten(returned, [_placed(new, old, axis, count) for new, old, axis in triples])

    return mapped


def _paired_leaves(first: Any, second: Any) -> zip[tuple[Any, Any]]:
    return zip(flatten(first), flatten(second), strict=True)


def _axis_of_each_leaf(option: str, axes: Any, nest: Any) -> list[int | None]:
    """`axes` is arranged like `nest`, except that one axis may stand for a whole part of it."""
    if axes is None or (isinstance(axes, Integral) and not isinstance(axes, bool)):
        return [None if axes is None else int(axes)] * len(flatten(nest))
    if not isinstance(axes, tuple | list | Mapping):
        raise OptionError(f"{option} must hold integers or None, not {axes!r:.60}")
    if isinstance(axes, Mapping) and isinstance(nest, Mapping) and axes.keys() == nest.keys():
        parts = [(axes[key], nest[key]) for key in sorted(nest, key=str)]
    elif isinstance(axes, Sequence) and isinstance(nest, tuple | list) and len(axes) == len(nest):
        parts = list(zip(axes, nest, strict=True))
    else:
        raise OptionError(
            f"{option} {axes!r:.60} does not have the structure of {outline(nest)}",
            hint="give one axis for all, or an axis or None for each",
        )
    return [axis for part in parts for axis in _axis_of_each_leaf(option, *part)]


def _source(leaf: Any, axis: int) -> tuple[Tensor, int]:
    x = as_tensor(leaf)
    if not -x.ndim <= axis < x.ndim:
        raise ShapeError(
            f"cannot vmap over axis {axis} of {x.type}",
            hint="give None in in_axes for an argument that all examples share; "
            "a list holds several arguments, so pass one as an array",
        )
    return x, normalize_axis(axis, x.ndim)


def _common_size(sizes: Sequence[Dim]) -> Dim:
    if not sizes:
        raise ShapeError("vmap needs a positional argument to map over")
    if len(distinct := dict.fromkeys(sizes)) > 1:
        raise ShapeError(
            f"vmap needs one number of examples, not {' and '.join(map(str, distinct))}",
            hint="give None in in_axes for an argument that all examples share",
        )
    return sizes[0]


def _placed(new: Tensor, old: Tensor, axis: int | None, count: Dim) -> Tensor:
    """The batched result `new`, with the examples along `axis`."""
    if axis is not None:
        return moveaxis(new if is_mapped(new, old) else repeat_for_each(new, count), 0, axis)
    if is_mapped(new, old):
        raise OptionError(f"out_axes is None for {old.describe()}, which differs by example")
    return new
