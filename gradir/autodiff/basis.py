"""The matrix of a linear function, from its results on the unit vectors, in bounded memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from gradir import ops
from gradir.ir import Dim, DType, Tensor, TensorType, Trait, ceil_divide, upstream
from gradir.ir.dims import max_dim, substitute
from gradir.ir.leaves import placeholder
from gradir.ir.traversal import nested_nodes
from gradir.ops.batch_axis import merge_examples
from gradir.ops.batching import as_mapped, batch_tensors
from gradir.ops.sizing import BindSize
from gradir.ops.slicing import slice_axis

CHUNK_BYTES = 8 << 20
"""The most that all tensors of one chunk add up to, unless a single unit vector needs more.

Larger chunks outgrow a processor's cache, and were measured to be slower.
"""


def map_basis(
    function: Callable[[Tensor], Sequence[Tensor]], size: Dim, dtype: DType
) -> list[Tensor]:
    """The results of `function`, stacked, for each of the `size` unit vectors.

    They are batched in chunks of equal size, over which a scan runs if there may be several.
    """
    unit = placeholder(TensorType(dtype, (size,)))
    results = function(unit)

    def rows(indices: Tensor) -> list[Tensor]:
        (count,) = indices.shape
        units = ops.equal(indices[:, None], ops.arange(size)).astype(dtype)
        found = zip(batch_tensors(results, {unit: units}, count), results, strict=True)
        return [as_mapped(new, old, count) for new, old in found]

    most_rows = max_dim(CHUNK_BYTES // (_bytes_from(unit, results) + 1), 1)
    chunks = max_dim(ceil_divide(size, most_rows), 1)
    if chunks == 1:
        return rows(ops.arange(size))
    width = ceil_divide(size, chunks)
    indices = ops.arange(chunks * width).reshape(chunks, width)  # the spare ones give zero vectors
    _, stacks = ops.scan(lambda _, chunk: (None, rows(chunk)), None, indices)
    return [slice_axis(merge_examples(stack), 0, 0, size) for stack in stacks]


def _bytes_from(source: Tensor, results: Sequence[Tensor]) -> Dim:
    """The size of `source` and of all that is computed from it on the way to `results`."""
    reached, nodes = {source}, [source.node]
    for node in upstream(results):
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
            nodes.append(node)
    inner = list(nested_nodes(nodes))
    stored = [y for node in inner if Trait.VIEW not in node.op.traits for y in node.outputs]
    # A size that only comes to light on the way cannot decide the chunks.
    unknown = {name.text: 1 for node in inner if node.inputs for name in node.bound_sizes()}
    unknown |= {str(node.op.size): 1 for node in inner if isinstance(node.op, BindSize)}
    return substitute(sum(y.size * y.dtype.itemsize for y in stored), unknown)
