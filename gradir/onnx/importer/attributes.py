"""The weights that linear models of ai.onnx.ml keep in attributes, and their class labels."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from onnx import AttributeProto, GraphProto, NodeProto

from gradir.onnx.importer.table import ML

_SHOWN_LABELS = 5


def attribute_weights(graph: GraphProto) -> dict[str, AttributeProto]:
    """The lists of floats that become parameters, by their names."""
    return {
        weight_name(node, attribute.name): attribute
        for node in graph.node
        if node.domain == ML and node.op_type in ("LinearClassifier", "LinearRegressor")
        for attribute in node.attribute
        if attribute.name in ("coefficients", "intercepts")
    }


def weight_name(node: NodeProto, attribute: str) -> str:
    """After the node's scores, since a node need not have a name."""
    return f"{node.output[-1]}.{attribute}"


def warn_of_string_labels(labels: Sequence[str]) -> None:
    shown = [*map(repr, labels[:_SHOWN_LABELS]), *["..."] * (len(labels) > _SHOWN_LABELS)]
    warnings.warn(
        f"tensors hold no strings, so the model's labels {', '.join(shown)} are numbered from 0",
        stacklevel=2,
    )
