"""A model of how long onnxruntime's CPU provider takes, in seconds on two cores.

Only ratios matter. The constants were fitted to the sweep in benchmarks/convolutions.py.
"""

from __future__ import annotations

from collections.abc import Iterable

from gradir.ir import Composite, Graph, Node, Tensor, Variable, product, upstream
from gradir.ir.leaves import placeholders
from gradir.ops.convolution import Convolution
from gradir.ops.gather import Take
from gradir.ops.products import MatMul
from gradir.ops.roundoff import ClearRoundoff
from gradir.ops.shape import Reshape, Transpose
from gradir.passes.forms.geometry import Geometry, Part, result_part

_KERNEL = 3e-6
"""To start any kernel."""
_MULTIPLY_ADD = 10e-12
_LANES = 16
_CACHED, _UNCACHED, _CACHE_ELEMENTS = 0.04e-9, 0.12e-9, 3 << 20
"""To read or write an element of a tensor that fits in the cache, or of one that does not."""
_TRANSPOSED_ELEMENT = 0.2e-9
_RUN = 4e-9
"""To start copying a run of adjacent elements."""
_BROADCAST_ROW = 12e-9
"""To start multiplying a row by one number."""
_SMALL_PRODUCT = 60e-9
_CONV_SHARE = 0.65
"""Conv works piece by piece within the cache, so it takes less than the sum of its parts."""


def estimate(graph: Graph) -> float:
    """For a graph of fixed sizes. What onnxruntime computes once, at loading, is free."""
    return _total(graph.nodes, fixed_tensors(graph))


def fixed_tensors(graph: Graph) -> set[Tensor]:
    """The tensors that are the same in every run."""
    fixed: set[Tensor] = set()
    for node in graph.nodes:
        if isinstance(node.op, Variable):
            is_fixed = node.op.name not in graph.updates
        else:
            is_fixed = node.op.foldable and all(x in fixed for x in node.inputs)
        if is_fixed:
            fixed.update(node.outputs)
    return fixed


def copy_cost(elements: int, run: int) -> float:
    """To rearrange elements that stay together in runs of this length."""
    per_element = min(_RUN / run, 1.5 * _TRANSPOSED_ELEMENT)
    return _KERNEL + 2 * _traffic(elements) + elements * per_element


def _total(nodes: Iterable[Node], fixed: set[Tensor]) -> float:
    return sum(_node_cost(node, fixed) for node in nodes if node.outputs[0] not in fixed)


def _node_cost(node: Node, fixed: set[Tensor]) -> float:
    y = node.outputs[0]
    match node.op:
        case Reshape():
            return _KERNEL / 3
        case ClearRoundoff():
            return _pass_cost(node) + int(node.inputs[1].size) * _BROADCAST_ROW
        case Composite() as op:
            operands = placeholders(x.type for x in node.inputs)
            expansion = Graph({"result": op.expand(*operands)}, inputs=operands)
            return _total(upstream(expansion.results, stop=operands), fixed_tensors(expansion))
        case MatMul(flip_a, flip_b):
            a, b = node.inputs
            inner = int(a.shape[-2 if flip_a else -1])
            rows, columns = map(int, y.shape[-2:])
            one = _SMALL_PRODUCT + rows * inner * _rounded(columns) * _MULTIPLY_ADD
            turned = (int(a.size) * flip_a + int(b.size) * flip_b / 4) * _TRANSPOSED_ELEMENT
            return int(product(y.shape[:-2])) * one + turned + _pass_cost(node)
        case Convolution():
            return _CONV_SHARE * _direct_cost(node, has_fixed_filter=node.inputs[1] in fixed)
        case Transpose(order):
            kept = next(n for n in range(y.ndim + 1) if order[n:] == tuple(range(n, y.ndim)))
            return copy_cost(int(y.size), int(product(y.shape[kept:])))
        case Take(axis):
            runs = int(product(y.shape[: axis + node.inputs[1].ndim]))
            return _pass_cost(node) + runs * _RUN
    return _pass_cost(node) if node.inputs else 0.0


def _direct_cost(node: Node, has_fixed_filter: bool) -> float:
    """Conv unrolls each image into patches and multiplies, unless its filter is a constant."""
    geometry, result = Geometry.of(node), result_part(node)
    window, batch, groups = geometry.window, int(geometry.batch), geometry.groups
    channels, filters = int(geometry.channels) // groups, int(geometry.filters) // groups
    taps, pixels = int(product(window.kernel)), int(product(geometry.output_size))
    patches = batch * groups * channels * taps * pixels
    products: float
    if result is Part.OUTPUT and has_fixed_filter and window.ndim == 2:
        products = patches * (_rounded(filters) if channels > 1 or groups == 1 else 2)
        return products * _MULTIPLY_ADD + 3 * _pass_cost(node)
    if result is Part.FILTER:
        products = patches // taps * _rounded(taps) * filters * _MULTIPLY_ADD
        unrolling = patches * (_RUN * 1.5 / window.kernel[-1])
        swaps = sum(copy_cost(int(x.size), int(product(x.shape[2:]))) for x in node.inputs)
        return products + unrolling + swaps + groups * channels * _traffic(batch * filters * pixels)
    products = patches // pixels * _rounded(pixels) * filters * _MULTIPLY_ADD
    run = 1 if window.strides[-1] > 1 else int(geometry.output_size[-1])
    unrolling = 0 if geometry.is_pointwise else patches * (_CACHED + min(_RUN / run, 0.5e-9))
    return products + unrolling + batch * _traffic(int(node.inputs[1].size)) + _pass_cost(node)


def _pass_cost(node: Node) -> float:
    return _KERNEL + sum(_traffic(int(x.size)) for x in node.inputs + node.outputs)


def _traffic(elements: int) -> float:
    return elements * (_CACHED if elements <= _CACHE_ELEMENTS else _UNCACHED)


def _rounded(columns: int) -> int:
    return -(-columns // _LANES) * _LANES
