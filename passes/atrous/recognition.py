"""Finds space-to-batch and batch-to-space where a file spells them as reshapes and transposes.

Converters write them in many ways, so a chain is judged by what it does. An element's position is
a row of digits; a reshape regroups the digits, and a transpose reorders the groups.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gradir import ops
from gradir.ir import Dim, Graph, Node, Shape, Tensor, product, rebuild, transform
from gradir.ops.blocking import Blocking, Reblock
from gradir.ops.convolution import ConvFilterGradient, Convolution
from gradir.ops.elementwise import Elementwise, Identity
from gradir.ops.shape import Reshape, Transpose, inverse_order, pick, with_rank
from gradir.ops.slicing import Pad, Pads, Slice, pad_or_crop
from gradir.passes.forms.geometry import images_of

_LONGEST_CHAIN = 10
Order = tuple[int, ...]
"""The axes of an image that hold its batch, its channels and then its space."""


@dataclass(frozen=True, eq=False)
class _Digit:
    size: Dim


Axes = list[list[_Digit]]


@dataclass(frozen=True)
class _Match:
    """The plain image, as (N, C, *space), of a blocked one."""

    block: tuple[int, ...]
    shape: Shape
    axes: tuple[int | None, ...]
    """For each axis of the plain end of the chain, the image's axis; None if its size is 1."""

    def reblock(self, *, entering: bool) -> Reblock:
        ends = [Blocking.plain(len(self.block)), Blocking.aligned(self.block)]
        source, target = ends if entering else reversed(ends)
        return Reblock(source, target, self.shape[2:], tuple(range(2, len(self.shape))))

    @property
    def _order(self) -> list[int]:
        """The plain end's axes in the image's order, behind those that the image lacks."""
        places = [-1 if axis is None else axis for axis in self.axes]
        return sorted(range(len(places)), key=places.__getitem__)

    def to_image(self, x: Tensor) -> Tensor:
        sizes = dict(zip(self.axes, x.shape, strict=True))
        return x.transpose(self._order).reshape([sizes.get(a, 1) for a in range(len(self.shape))])

    def from_image(self, image: Tensor) -> Tensor:
        shape = [1 if axis is None else image.shape[axis] for axis in pick(self.axes, self._order)]
        return image.reshape(shape).transpose(inverse_order(self._order))

    def image_pads(self, pads: Pads) -> Pads | None:
        by_axis = dict(zip(self.axes, pads, strict=True))
        if any(axis is None and pair != (0, 0) for axis, pair in zip(self.axes, pads, strict=True)):
            return None
        return tuple(by_axis.get(axis, (0, 0)) for axis in range(len(self.shape)))


def recognize_blocks(graph: Graph) -> Graph:
    """`graph` with `Reblock` for the chains that lead into convolutions, and out of them."""
    operands = [
        x for node in graph.nodes if isinstance(node.op, Convolution) for x in _image_operands(node)
    ]
    if not any(_match(after, before) for x in operands for _, before, after in _chains(x)):
        return graph
    return transform(graph, _Recognition().replace)


class _Recognition:
    def __init__(self) -> None:
        self._new: dict[Tensor, Tensor] = {}
        self._blocked: dict[Tensor, Order] = {}
        self._plain: dict[Tensor, _Match] = {}

    def replace(self, node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        self._new.update(zip(node.inputs, operands, strict=True))
        op, y = node.op, node.outputs[0]
        if isinstance(op, Convolution):
            entered = {x: z for x in _image_operands(node) if (z := self._enter(x)) is not None}
            is_blocked = entered or any(x in self._blocked for x in node.inputs)
            if is_blocked and not isinstance(op, ConvFilterGradient):
                self._blocked[y] = tuple(range(y.ndim))
            return rebuild(node, [entered.get(x, self._new[x]) for x in node.inputs])
        if not isinstance(op, Elementwise):
            if isinstance(op, Transpose) and node.inputs[0] in self._blocked:
                self._blocked[y] = pick(inverse_order(op.order), self._blocked[node.inputs[0]])
            return self._leave(y)
        for x in [x for x in node.inputs if x.shape == y.shape]:
            if x in self._blocked:
                self._blocked[y] = self._blocked[x]
            elif x in self._plain:
                # Done on the image, so that no rearrangement parts it from the next convolution.
                self._plain[y] = match = self._plain[x]
                images = [match.to_image(with_rank(z, y.ndim)) for z in operands]
                return [match.from_image(op(*images))]
        return None

    def _enter(self, y: Tensor) -> Tensor | None:
        """`y`, a convolution's operand, as the space-to-batch of a padded image."""
        for x, before, after in reversed(list(_chains(y))):
            if match := _match(after, before):
                pads = match.image_pads(x.op.pads) if isinstance(x.op, Pad) else None
                image = match.to_image(self._new[x if pads is None else x.inputs[0]])
                return match.reblock(entering=True)(pad_or_crop(image, pads or ()))
        return None

    def _leave(self, y: Tensor) -> Sequence[Tensor] | None:
        """`y` as the batch-to-space of a blocked image, cropped."""
        crops = _crops(y)
        for x, before, after in _chains(y if crops is None else y.inputs[0]):
            order = self._blocked.get(x)
            if order and (match := _match(list(pick(before, order)), after)):
                pads = () if crops is None else match.image_pads(crops)
                if pads is not None:
                    self._plain[y] = match
                    image = match.reblock(entering=False)(ops.transpose(self._new[x], order))
                    return [match.from_image(pad_or_crop(image, pads))]
        return None


def _image_operands(node: Node) -> list[Tensor]:
    """The operands of one of the convolution trio that are not filters."""
    return [x for x in images_of(node).values() if x in node.inputs]


def _crops(y: Tensor) -> Pads | None:
    match y:
        case Tensor(Pad(pads)):
            return pads
        case Tensor(Slice(starts, sizes, steps), [x]) if set(steps) == {1}:
            axes = zip(starts, sizes, x.shape, strict=True)
            return tuple((-start, start + size - n) for start, size, n in axes)
    return None


def _chains(y: Tensor) -> Iterator[tuple[Tensor, Axes, Axes]]:
    """Each tensor of which `y` is a rearrangement, nearest first, with the digits of both."""
    x, before = y, [[_Digit(n)] if n != 1 else [] for n in y.shape]
    after = [list(axis) for axis in before]
    for _ in range(_LONGEST_CHAIN):
        if isinstance(x.op, Transpose):
            before = list(pick(before, inverse_order(x.op.order)))
        elif isinstance(x.op, Reshape):
            if (regrouped := _regroup(before, x.inputs[0].shape, after)) is None:
                return
            before = regrouped
        elif not isinstance(x.op, Identity):
            return
        x = x.inputs[0]
        yield x, before, [list(axis) for axis in after]


def _regroup(axes: Axes, shape: Shape, other: Axes) -> Axes | None:
    """The digits of `axes` grouped by `shape`. One that must be split is split in `other` too."""
    digits, result = [digit for axis in axes for digit in axis], []
    for size in shape:
        group: list[_Digit] = []
        while size != 1:
            if not digits:
                return None
            digit = digits.pop(0)
            if not _divides(digit.size, size):
                if not _divides(size, digit.size):
                    return None
                halves = [_Digit(size), _Digit(digit.size // size)]
                axis = next(axis for axis in other if digit in axis)
                axis[axis.index(digit) : axis.index(digit) + 1] = halves
                digit, digits = halves[0], [halves[1], *digits]
            group.append(digit)
            size //= digit.size
        result.append(group)
    return None if digits else result


def _divides(part: Dim, whole: Dim) -> bool:
    return part != 0 and whole // part * part == whole


def _match(blocked: Axes, plain: Axes) -> _Match | None:
    """`blocked` is (N, C, *space). Its batch must be the phases in order, then the plain batch."""
    batch, channels, *cells = blocked
    space, block = [], []
    for digits in cells:
        whole = next((axis for axis in plain if digits and axis[: len(digits)] == digits), digits)
        phase = whole[len(digits) :]
        if batch[: len(phase)] != phase or not isinstance(rate := _size(phase), int):
            return None
        batch = batch[len(phase) :]
        space.append(whole)
        block.append(rate)
    image = [batch, channels, *space]
    if max(block) == 1 or any(axis and axis not in image for axis in plain):
        return None
    axes = tuple(image.index(axis) if axis else None for axis in plain)
    return _Match(tuple(block), tuple(map(_size, image)), axes)


def _size(digits: Sequence[_Digit]) -> Dim:
    return product(digit.size for digit in digits)
