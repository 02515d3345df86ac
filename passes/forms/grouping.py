"""Groups each convolution with its gradients, by the tensors that they share."""

from __future__ import annotations

from collections import Counter, defaultdict

from gradir.ir import Graph, Node, Role, Tensor
from gradir.ops.convolution import Convolution
from gradir.passes.forms.geometry import Geometry, Part, parts_of, result_part


def group_by_convolution(graph: Graph) -> list[list[Node]]:
    """Each forward convolution starts a group, and so does a gradient that finds none to join.

    A gradient joins one of its geometry that reads the same tensors in the same parts. If several
    do, as under shared weights, it takes one that still lacks its kind of result.
    """
    nodes = [node for node in graph.nodes if isinstance(node.op, Convolution)]
    groups: dict[Node, list[Node]] = {}
    readers: dict[tuple[Geometry, Part, Tensor], list[Node]] = defaultdict(list)
    # An input gradient goes before the filter gradient, which it links to the filter.
    for node in sorted(nodes, key=lambda n: (not _is_forward(n), result_part(n) is Part.FILTER)):
        geometry, result = Geometry.of(node), result_part(node)
        keys = [(geometry, part, x) for part, x in parts_of(node).items() if part is not result]
        shared = Counter([] if _is_forward(node) else [n for key in keys for n in readers[key]])
        ranks = {
            n: (count, result not in map(result_part, groups[n])) for n, count in shared.items()
        }
        first = max(reversed(ranks), key=ranks.__getitem__, default=node)
        groups.setdefault(first, []).append(node)
        for key in keys:
            readers[key] += [] if first in readers[key] else [first]
    return list(groups.values())


def _is_forward(node: Node) -> bool:
    return node.origin.role is Role.FORWARD
