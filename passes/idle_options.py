"""Warns of options that do nothing for the graph that they are given with."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

from gradir.ir import Graph, Node
from gradir.ir.traversal import nested_nodes
from gradir.ops.convolution import Convolution


class IdleOptionWarning(UserWarning):
    """The command line words it for the flag of the same name."""

    def __init__(self, option: str, cause: str) -> None:
        super().__init__(option, cause)
        self.option, self.cause = option, cause

    def __str__(self) -> str:
        return f"the option {self.option!r} has no effect: {self.cause}"


def warn_of_idle_forms(graph: Graph, atrous: str, forms: str, tune: bool = False) -> None:
    """For the options that choose how convolutions run. The warning names the caller's caller."""
    for option, cause in _idle_forms(graph, atrous, forms, tune):
        warnings.warn(IdleOptionWarning(option, cause), stacklevel=3)


def _idle_forms(graph: Graph, atrous: str, forms: str, tune: bool) -> Iterator[tuple[str, str]]:
    chosen = {"atrous": atrous != "auto", "forms": forms != "auto", "tune": tune}
    nodes = list(nested_nodes(graph.nodes)) if any(chosen.values()) else []
    if not any(isinstance(node.op, Convolution) for node in nodes):
        yield from ((name, "the model has no convolution") for name in chosen if chosen[name])
    elif chosen["atrous"] and not any(map(_may_dilate, nodes)):
        yield "atrous", "the model has no dilated convolution"


def _may_dilate(node: Node) -> bool:
    """A dilation that is written out as space-to-batch has an op of that name, or extra axes."""
    if isinstance(node.op, Convolution):
        return max(node.op.window.dilations) > 1
    return "Space" in node.op.kind or node.outputs[0].ndim > 4
