"""Max-pooling without indices, where the windows tile the image.

On the CPU, finding an index and scattering by it each cost as much as ten passes of arithmetic.
A mask of the winning cells does the work of both: unpooling is a product with it, and so is the
pool's gradient. The tiles are pixel-major, so rows are long, and fast convolutions need no
transposition on either side.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gradir import ops
from gradir.ir import (
    FLOAT32,
    Composite,
    Graph,
    Node,
    Shape,
    Tensor,
    TensorType,
    product,
    register_batching,
    register_gradient,
    transform,
)
from gradir.ops.activation import Relu
from gradir.ops.gather import ScatterAdd, TakeAlongAxis
from gradir.ops.pooling import ArgMaxPool, MaxPool
from gradir.ops.shape import Reshape
from gradir.ops.slicing import pad_or_crop
from gradir.ops.window import Window
from gradir.passes.kernels.finite import singular_tensors
from gradir.passes.report import note
from gradir.passes.simplification import simplify
from gradir.passes.typical import TypicalSizes

_LEAST_ROW = 64
"""With fewer planes than this, onnxruntime's cost for each row outweighs the gain."""


@dataclass(frozen=True)
class _Tiles:
    """Views of a pool's operand (N, C, H, W) as (H / kh, kh, W / kw, kw, N * C), at any rank."""

    shape: Shape
    kernel: tuple[int, ...]

    @property
    def _counts(self) -> Shape:
        return tuple(n // k for n, k in zip(self.shape[2:], self.kernel, strict=True))

    @property
    def _covered(self) -> Shape:
        return tuple(n * k for n, k in zip(self._counts, self.kernel, strict=True))

    def of_cells(self, x: Tensor) -> Tensor:
        return self._enter(self._with_size(x.reshape(self.shape), self._covered), self.kernel)

    def of_pooled(self, y: Tensor) -> Tensor:
        return self._enter(y.reshape(*self.shape[:2], *self._counts), (1,) * len(self.kernel))

    def to_cells(self, tiles: Tensor) -> Tensor:
        return self._with_size(self._leave(tiles, self._covered), self.shape[2:])

    def to_pooled(self, tiles: Tensor) -> Tensor:
        return self._leave(tiles, self._counts)

    def _enter(self, x: Tensor, kernel: Sequence[int]) -> Tensor:
        split = [size for pair in zip(self._counts, kernel, strict=True) for size in pair]
        return x.transpose(*range(2, x.ndim), 0, 1).reshape(*split, product(self.shape[:2]))

    def _leave(self, tiles: Tensor, size: Shape) -> Tensor:
        return tiles.reshape(*size, *self.shape[:2]).transpose(-2, -1, *range(len(size)))

    @staticmethod
    def _with_size(x: Tensor, size: Shape) -> Tensor:
        ends = [(0, new - old) for old, new in zip(x.shape[2:], size, strict=True)]
        return pad_or_crop(x, [(0, 0), (0, 0), *ends])


class TileMax(Composite):
    """The greatest cell of each tile. As in a pool, ties do not share the gradient."""

    def infer(self, cells: TensorType) -> TensorType:
        return cells.with_shape(1 if axis % 2 else n for axis, n in enumerate(cells.shape))

    def expand(self, cells: Tensor) -> Tensor:
        return _reduce(ops.max, cells)


@register_gradient(TileMax, linear=True)
def _tile_max_gradient(op: TileMax, g: Tensor, y: Tensor, cells: Tensor) -> tuple[Tensor]:
    return (ops.where(_winners(cells) > 0, g, 0),)


@register_batching(TileMax)
def _batch_tile_max(op: TileMax, cells: Tensor) -> Tensor:
    count, *shape = cells.shape
    best = op(cells.reshape(count, 1, *shape))
    return best.reshape(count, *best.shape[2:])


def _reduce(reduction: Callable[..., Tensor], tiles: Tensor) -> Tensor:
    """Over each tile, an axis at a time, since only that has a fast kernel."""
    for axis in range(1, tiles.ndim, 2):
        tiles = reduction(tiles, axis, keepdims=True)
    return tiles


def _winners(cells: Tensor) -> Tensor:
    """1 at the first maximum of each tile, else 0."""
    shape = [int(n) if axis % 2 else 1 for axis, n in enumerate(cells.shape)]
    ranks = np.arange(math.prod(shape), 0, -1).reshape(shape)
    scores = ops.equal(cells, TileMax()(cells)).astype(FLOAT32) * ranks
    return Relu()(scores - (TileMax()(scores) - 1))


def pool_by_masks(graph: Graph) -> Graph:
    """A pool whose indices nobody needs stays: onnxruntime's kernel for that is fast."""
    sizes = TypicalSizes(graph)
    pools = {
        (node.inputs[0], node.op.window)
        for node in graph.nodes
        if isinstance(node.op, ArgMaxPool) and _pays(node.inputs[0], node.op.window, sizes)
    }
    if not pools:
        return graph
    note(f"{len(pools)} max-pools use masks in place of indices")
    singular = singular_tensors(graph)  # a product with the mask would spread an infinite slope

    def replace(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
        match node.op, operands:
            case MaxPool(window), [x] if (node.inputs[0], window) in pools:
                tiles = _Tiles(x.shape, window.kernel)
                return [tiles.to_pooled(TileMax()(tiles.of_cells(x)))]
            case (
                ScatterAdd() | TakeAlongAxis(),
                [values, Tensor(Reshape([_]), [Tensor(ArgMaxPool(window), [x])])],
            ) if (
                values.dtype == FLOAT32
                and _pays(x, window, sizes)
                and node.inputs[0] not in singular
            ):
                tiles, (result,) = _Tiles(x.shape, window.kernel), node.outputs
                winners = _winners(tiles.of_cells(x))
                if isinstance(node.op, ScatterAdd) and result.size == x.size:
                    return [tiles.to_cells(winners * tiles.of_pooled(values)).reshape(-1)]
                if isinstance(node.op, TakeAlongAxis) and values.size == x.size:
                    picked = _reduce(ops.sum, winners * tiles.of_cells(values))
                    return [tiles.to_pooled(picked).reshape(-1)]
        return None

    return simplify(transform(graph, replace))


def _pays(x: Tensor, window: Window, sizes: TypicalSizes) -> bool:
    is_tiling = window.kernel == window.strides == window.extents
    is_padded = any(pair != (0, 0) for pair in window.pads)
    planes = sizes.of(product(x.shape[:2]))
    return x.dtype == FLOAT32 and is_tiling and not is_padded and planes >= _LEAST_ROW
