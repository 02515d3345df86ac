"""`vmap`, which applies a function of one example to a batch of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from numbers import Integral
from typing import Any

from gradir.ir import Dim, DTypeError, OptionError, ShapeError, Tensor
from gradir.ops.batching import as_mapped, batch_tensors, is_mapped
from gradir.ops.bodies import Argument
from gradir.ops.creation import arange, as_tensor
from gradir.ops.gather import take
from gradir.ops.looping import at_position
from gradir.ops.nesting import flatten, map_nested, outline
from gradir.ops.shape import moveaxis

_SHARING_HINT = "give None in in_axes for an argument that all examples share"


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

    @wraps(function, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        count = _common_size(_sizes(in_axes, args))
        positions = arange(count)
        position = Argument(is_element=True)(positions)
        batches = {position: positions}

        def example(leaf: Any, axis: int) -> Tensor:
            # It is x[position], so a gradient flows on to whatever x was computed from.
            x = as_tensor(leaf)
            element = take(x, position, axis)
            batches[element] = moveaxis(x, axis, 0)
            return element

        arguments = _map_by_axes("in_axes", in_axes, args, example)
        with at_position(position):
            returned = map_nested(as_tensor, function(*arguments, **kwargs))
        results = flatten(returned)
        batched = dict(zip(results, batch_tensors(results, batches, count), strict=True))

        def stacked(y: Tensor, axis: int) -> Tensor:
            return moveaxis(as_mapped(batched[y], y, count), 0, axis)

        def shared(y: Tensor) -> Tensor:
            if is_mapped(batched[y], y):
                raise OptionError(f"out_axes is None for {y.describe()}, which differs by example")
            return batched[y]

        return _map_by_axes("out_axes", out_axes, returned, stacked, partial(map_nested, shared))

    return mapped


def _map_by_axes(
    option: str,
    axes: Any,
    nest: Any,
    change: Callable[[Any, int], Any],
    unmapped: Callable[[Any], Any] = lambda part: part,
) -> Any:
    """`nest` with each leaf changed by its axis. An axis, or None, may stand for a whole part."""
    if axes is None:
        return unmapped(nest)
    if isinstance(axes, Integral) and not isinstance(axes, bool):
        return map_nested(lambda leaf: change(leaf, int(axes)), nest)
    if not isinstance(axes, tuple | list | Mapping):
        raise OptionError(f"{option} must hold integers or None, not {axes!r:.60}")
    descend = partial(_map_by_axes, option, change=change, unmapped=unmapped)
    if isinstance(axes, Mapping) and isinstance(nest, Mapping) and axes.keys() == nest.keys():
        return {key: descend(axes[key], nest[key]) for key in nest}
    if isinstance(axes, Sequence) and isinstance(nest, tuple | list) and len(axes) == len(nest):
        return getattr(nest, "_make", type(nest))(map(descend, axes, nest))
    raise OptionError(
        f"{option} {axes!r:.60} does not have the structure of {outline(nest)}",
        hint="give one axis for all, or an axis or None for each",
    )


def _sizes(in_axes: Any, args: Sequence[Any]) -> list[Dim]:
    """The size of each mapped axis."""

    def size(leaf: Any, axis: int) -> Dim:
        x = _as_batch(leaf)
        if not -x.ndim <= axis < x.ndim:
            raise ShapeError(
                f"cannot vmap over axis {axis} of {x.type}",
                hint=f"{_SHARING_HINT}; a list holds several arguments, so pass one as an array",
            )
        return x.shape[axis]

    return flatten(_map_by_axes("in_axes", in_axes, args, size, lambda part: None))


def _as_batch(leaf: Any) -> Tensor:
    try:
        return as_tensor(leaf)
    except DTypeError:
        raise DTypeError(
            f"vmap maps tensors, arrays, tuples, lists and dicts, not a {type(leaf).__name__}",
            hint=_SHARING_HINT,
        ) from None


def _common_size(sizes: Sequence[Dim]) -> Dim:
    if not sizes:
        raise ShapeError("vmap needs a positional argument to map over")
    if len(distinct := dict.fromkeys(sizes)) > 1:
        raise ShapeError(
            f"vmap needs one number of examples, not {' and '.join(map(str, distinct))}",
            hint=_SHARING_HINT,
        )
    return sizes[0]
