"""Lowering for CUDA: what goes to cuDNN and cuBLAS, and in which layout."""

from __future__ import annotations

from gradir.ir import Graph, rewrite
from gradir.passes import simplification
from gradir.passes.cuda.convolutions import convolve_in_cudnn
from gradir.passes.cuda.products import align_rows, keep_transposed, stack_rows
from gradir.passes.cuda.scatters import scatter_in_fixed_point


def lower_convolutions(graph: Graph) -> Graph:
    return rewrite(graph, (convolve_in_cudnn, *simplification.RULES))


def lower_products_and_scatters(graph: Graph) -> Graph:
    """It follows the choice of layouts, which may still transpose a product's operands."""
    graph = rewrite(graph, (stack_rows, align_rows, *simplification.RULES))
    return rewrite(graph, (keep_transposed, scatter_in_fixed_point))
