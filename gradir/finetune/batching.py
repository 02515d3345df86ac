"""Frees a file's batch size, and checks the result against the original's values."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence

import numpy as np

from gradir import ops
from gradir.finetune.freeing import FreedFile, Layout, batch_to_free
from gradir.finetune.matching import Reference
from gradir.ir import Array, Graph, Node, ShapeError, Tensor, transform
from gradir.ir.binding import size_names
from gradir.ir.dims import static_shape, substitute
from gradir.ir.errors import FileError, GradirError
from gradir.ir.types import is_float
from gradir.onnx.importer.structure import describe, model_nodes
from gradir.onnx.loading import ModelFile
from gradir.onnx.opaque import RANDOM_OPS, Opaque
from gradir.runtime import Session

_OTHER_SIZES = (8, 64, 224, 1024, 16000)
"""What is tried for the other named sizes, until the model's windows fit."""


def with_dynamic_batch(file: ModelFile) -> ModelFile:
    """`file`, for any size of its first input's first axis. It raises if that cannot be had."""
    graph = Reference.of(file).graph
    if not any(x.ndim for x in graph.inputs.values()):
        raise FileError(f"cannot free the batch size of {file.path}: no input has an axis")
    if batch_to_free(graph) is None:
        return file
    with warnings.catch_warnings(action="ignore"):  # `load` will give them
        freed = FreedFile(file)
        _Comparison(freed).run()
    return freed.file


class _Comparison:
    """Runs the original on a few batches, and the freed file on their examples at once."""

    def __init__(self, freed: FreedFile) -> None:
        self._freed, self._old = freed, freed.original
        self._new = Reference.of(freed.file, batch_norm="inference", dropout="off")
        self._sizes = _other_sizes(self._old.graph, freed.name) | {freed.name: freed.size}
        kinds = {node.op_type for node in model_nodes(freed.file.model)}
        has_halves = any(x.type.is_half for x in self._old.tensors.values())
        # Dynamic quantisation takes its range from the whole batch.
        is_quantized = any(kind.startswith(("DynamicQuantize", "QAttention")) for kind in kinds)
        self._tolerance = (
            0.1 if is_quantized else 0.02 if has_halves or "QuantizeLinear" in kinds else 1e-3
        )

    def run(self) -> None:
        layouts = self._freed.layouts
        if not self._differing([name for name in self._old.graph.outputs if name in layouts]):
            return
        nodes = {y: node for node in self._freed.file.model.graph.node for y in node.output}
        node = nodes[
            self._differing([x for x in layouts if x in nodes and x in self._old.tensors])[0]
        ]
        raise self._freed.refusal(
            f"{describe(node)} ({node.op_type}) gives an example other values in a larger batch: "
            "it mixes the examples, or treats each place in the batch differently"
        )

    def _differing(self, names: Sequence[str]) -> list[str]:
        size, layouts = self._freed.size, self._freed.layouts
        # Leaving an example out moves all others to other places.
        count, skipped = (3, 0) if size == 1 else (2 * size, 1)
        examples = self._examples(count)

        def feeds(start: int, stop: int) -> dict[str, Array]:
            rows = np.arange(start, stop)
            return {
                k: x.take(rows, layouts[k].axis) if k in layouts else x for k, x in examples.items()
            }

        old, new = self._session(self._old, names), self._session(self._new, names)
        batches = [old.run(feeds(start, start + size)) for start in range(0, count, size)]
        try:
            together = new.run(feeds(skipped, count))
        except GradirError as error:
            cause = f"it fails on a batch of {count - skipped}: {error.cause}"
            raise self._freed.refusal(cause) from None
        differing = []
        for index, name in enumerate(names):
            parts = [self._by_example(x[_output(index)], layouts[name], size) for x in batches]
            found = self._by_example(together[_output(index)], layouts[name], count - skipped)
            if not self._agree(np.concatenate(parts, 1)[:, skipped:], found):
                differing.append(name)
        return differing

    def _examples(self, count: int) -> dict[str, Array]:
        """Integers are 0 or 1, which suits both tokens and masks. The first of a row is 1."""
        rng, examples = np.random.default_rng(0), {}
        for name, x in self._new.graph.inputs.items():
            shape = static_shape(x.type.with_sizes(self._sizes | {self._freed.name: count}).shape)
            values = rng.normal(size=shape) if x.type.is_float else rng.random(shape) < 0.7
            if not x.type.is_float and x.ndim > 1:
                values[..., :1] = 1
            examples[name] = np.asarray(values, x.dtype)
        return examples

    def _session(self, file: Reference, names: Sequence[str]) -> Session:
        outputs = {_output(index): file.tensors[name] for index, name in enumerate(names)}
        graph = transform(Graph(outputs, inputs=file.graph.inputs.values()), _without_noise)
        return Session(graph, device="cpu", kernels="portable", forms="direct")

    def _by_example(self, value: Array, layout: Layout, count: int) -> Array:
        outer = math.prod(value.shape[: layout.axis]) * int(substitute(layout.outer, self._sizes))
        return value.reshape(outer, count, value.size // max(outer * count, 1))

    def _agree(self, expected: Array, found: Array) -> bool:
        if expected.shape != found.shape or not is_float(expected.dtype):
            return np.array_equal(expected, found)
        # Masked-out scores are huge, and must not set the scale.
        magnitudes = np.abs(expected[np.abs(expected) < 1e4].astype(np.float64))
        limit = self._tolerance * magnitudes.max(initial=0)
        return np.allclose(found, expected, rtol=self._tolerance, atol=limit, equal_nan=True)


def _output(index: int) -> str:
    return f"compared/{index}"


def _without_noise(node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor] | None:
    """Without dropout's counter, import leaves random ops to onnxruntime. All give 0.5 here."""
    if not (isinstance(node.op, Opaque) and node.op.op_type.startswith(RANDOM_OPS)):
        return None
    return [ops.full(y.shape, 0.5).astype(y.dtype) for y in node.outputs]


def _other_sizes(graph: Graph, batch: str) -> dict[str, int]:
    names = [name for name in size_names(graph.inputs) if name != batch]
    for size in _OTHER_SIZES[:-1]:
        try:
            graph.with_sizes(dict.fromkeys(names, size))
        except ShapeError:
            continue
        return dict.fromkeys(names, size)
    return dict.fromkeys(names, _OTHER_SIZES[-1])
