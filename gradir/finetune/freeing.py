"""Frees the batch size that an export wrote into a file's inputs, shapes and constants.

The nodes are imported one by one with a named batch size, so each value shows which of its axes
has the batch. A node that states the old size gets an operand that is computed from the new one.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from gradir import ops
from gradir.finetune.layers import free_name
from gradir.finetune.matching import Reference
from gradir.finetune.resizing import axis_after_reshape
from gradir.ir import Dim, Graph, GraphError, Input, Shape, Symbolic, Tensor, as_dim, product
from gradir.ir.binding import size_names
from gradir.ir.dims import names_in, substitute
from gradir.ir.errors import FileError, GradirError
from gradir.onnx import editing
from gradir.onnx.appending import Appender
from gradir.onnx.importer.functions import opsets_of
from gradir.onnx.importer.origins import Origins
from gradir.onnx.importer.structure import describe, function_key, needed_in_order, reads
from gradir.onnx.importer.tracking import dims_tensor
from gradir.onnx.importer.walker import Frame, Source
from gradir.onnx.loading import ModelFile
from gradir.ops.shape import Reshape
from gradir.ops.slicing import replace_at, slice_axis

_BROADCASTING = {"Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min", "Mean", "Sum", "Where"}
_BROADCASTING |= {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "And", "Or", "Xor"}
_BROADCASTING |= {"BitwiseAnd", "BitwiseOr", "MatMul", "FusedMatMul"}
_OF_ONE_SHAPE = ["Concat", "GatherElements", "GridSample", "ScatterElements", "ScatterND"]
_READ_NO_VALUES = ["CastLike", "Shape", "Size"]
# The operands that have an entry for each example: their rank if so, and the axis.
_PER_EXAMPLE: Mapping[str, Mapping[int, tuple[int, int]]] = {
    **{op: {4: (1, 0), 5: (3, 1), 6: (3, 1)} for op in ("GRU", "LSTM", "RNN")},
    "Attention": {1: (4, 0), 2: (4, 0), 3: (4, 0)},
    "EmbedLayerNormalization": {1: (2, 0), 7: (2, 0), 8: (2, 0)},
    "RotaryEmbedding": {1: (3, 0), 2: (3, 0), 3: (2, 0)},
}


@dataclass(frozen=True)
class Layout:
    """Where a tensor has the batch: its `axis` is a merger of (outer, batch, inner)."""

    axis: int
    outer: Dim = 1
    inner: Dim = 1


def batch_to_free(graph: Graph) -> Dim | None:
    """The size of the first input's first axis, unless that is named and no shape states it."""
    batch = next((x.shape[0] for x in graph.inputs.values() if x.ndim), None)
    if not isinstance(batch, Symbolic):
        return batch
    reshapes = (node for node in graph.nodes if isinstance(node.op, Reshape))
    is_stated = any(
        batch.names <= names_in(node.inputs[0].shape) - names_in(node.outputs[0].shape)
        or (node.inputs[0].shape[:1] == (batch,) and _hides(node.outputs[0].shape, batch))
        for node in reshapes
    )
    return batch if is_stated else None


def _hides(shape: Shape, batch: Symbolic) -> bool:
    """Whether it is the result of a shape like (1, -1), which puts all examples in one row."""
    return shape[:1] == (1,) and batch not in shape and batch.names <= names_in(shape)


class FreedFile:
    """`file` is `original` for any batch size. Only running both can show that it is right."""

    def __init__(self, original: ModelFile) -> None:
        self.original = Reference.of(original, batch_norm="inference", dropout="off")
        inputs, stated = self.original.graph.inputs, batch_to_free(self.original.graph)
        assert stated is not None
        self.name = (
            free_name("batch", size_names(inputs)) if isinstance(stated, int) else str(stated)
        )
        self.size = stated if isinstance(stated, int) else 1
        """The batch size that the original has."""
        self.layouts: dict[str, Layout] = {}
        """For each value that has the batch, in the order in which they are computed."""
        self._path, self._batch = original.path, as_dim(self.name)
        self._model = model = editing.copy_of(original.model)
        self._appender = Appender(model)
        functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        source = Source(model, self._path.parent, functions, "inference", False, True, True)
        self._frame = Frame(source, opsets_of(model), {})
        self._tensors: dict[str, Tensor] = {}
        self._forget_shapes()
        self._define_leaves(stated)
        for node in needed_in_order(model.graph.node, [y.name for y in model.graph.output]):
            if not self._tensors.keys() >= set(node.output):
                self._visit(node)
        self._finish(original)
        self.file = original.with_model(model)

    def refusal(self, cause: str) -> FileError:
        return FileError(
            f"cannot free the batch size of {self._path}: {cause}",
            hint=f"export it with a dynamic batch axis, or use it with batches of {self.size}",
        )

    def _forget_shapes(self) -> None:
        """Import would believe the shapes that the file declares, which are for the old size."""
        for graph in editing.graphs_in(self._model.graph):
            inner = [] if graph is self._model.graph else graph.input
            for info in [*inner, *graph.value_info, *graph.output]:
                if info.type.HasField("tensor_type"):
                    info.type.tensor_type.ClearField("shape")

    def _define_leaves(self, stated: Dim) -> None:
        computed = {y for node in self._model.graph.node for y in node.output}
        for name, tensor in self.original.tensors.items():
            if isinstance(tensor.op, Input) and name not in computed:
                # A recurrent state has its layers first.
                axes = range(min(tensor.ndim, 1 + (tensor.ndim == 3)))
                axis = next((axis for axis in axes if tensor.shape[axis] == stated), None)
                shape = (
                    tensor.shape if axis is None else replace_at(tensor.shape, axis, self._batch)
                )
                tensor = Input(name, tensor.type.with_shape(shape))()
                self.layouts |= {} if axis is None else {name: Layout(axis)}
            if name not in computed:
                self._define(name, tensor)

    def _define(self, name: str, tensor: Tensor) -> None:
        self._tensors[name] = self._frame.values[name] = tensor
        self._appender.define(tensor, name)

    def _visit(self, node: NodeProto) -> None:
        batched = [name for name in reads(node) if name in self.layouts]
        try:
            layout = self._adapt(node) if batched else None
            if not batched and node.op_type.startswith(("Random", "Bernoulli")):
                self._draw_for_each(node)
            results = self._frame.build(node, Origins().of(node))
        except GradirError as error:
            cause = error.cause.removeprefix(f"{describe(node)} ({node.op_type}): ")
            raise self._refusal_at(node, f"needs the batch size {self.size}: {cause}") from None
        for name, value in results.items():
            self._frame.values[name] = value
            if isinstance(value, Tensor):
                self._define(name, value)
                if found := layout or self._layout_of(node, value, batched):
                    self.layouts[name] = found
        has_tensors = any(isinstance(value, Tensor) for value in results.values())
        is_lost = has_tensors and self.layouts.keys().isdisjoint(results)
        if batched and is_lost and node.op_type not in _READ_NO_VALUES:
            raise self._refusal_at(node, "takes the batch axis away")

    def _refusal_at(self, node: NodeProto, cause: str) -> FileError:
        return self.refusal(f"{describe(node)} ({node.op_type}) {cause}")

    def _layout_of(self, node: NodeProto, y: Tensor, batched: list[str]) -> Layout | None:
        axes = [axis for axis, dim in enumerate(y.shape) if dim != substitute(dim, {self.name: 1})]
        if not axes:
            return None
        dim = y.shape[axes[0]]
        each = substitute(dim, {self.name: 1})
        if len(axes) > 1 or dim != each * self._batch:
            raise self._refusal_at(node, f"mixes the examples of a batch, into {y.type}")
        for name in batched:
            if self._tensors[name].shape[(layout := self.layouts[name]).axis] == dim:
                return Layout(axes[0], layout.outer, layout.inner)
        return Layout(axes[0], inner=each)

    def _finish(self, original: ModelFile) -> None:
        graph, before = self._model.graph, original.model.graph
        if self.layouts.keys().isdisjoint(y.name for y in graph.output):
            raise self.refusal("none of its outputs has a batch axis")
        self._appender.finish()
        for infos, declared in (
            (graph.value_info, before.value_info),
            (graph.output, before.output),
        ):
            for info, old in zip(infos, declared, strict=True):
                info.CopyFrom(old)
        types = {name: self._tensors[name].type for name in self.layouts}
        declarations = [*graph.input, *graph.value_info, *graph.output]
        editing.declare_changes(declarations, self.original.types, types)
        editing.prune(graph, editing.defined_names(before) - self.original.graph.inputs.keys())
        editing.sort_nodes(graph)
        editing.list_initializers_as_inputs(self._model)

    def _adapt(self, node: NodeProto) -> Layout | None:
        """Replace the operands that are made for the old size. A Reshape also says its layout."""
        is_batched = node.input[0] in self.layouts
        if function_key(node) in self._frame.source.functions:
            return None
        if node.op_type == "Reshape" and is_batched:
            return self._reshape(node)
        if node.op_type in ("Expand", "Resize") and is_batched:
            self._restate_size(node, 1 if node.op_type == "Expand" else 3)
        elif node.op_type == "Squeeze" and not any(node.input[1:]) and not node.attribute:
            self._spare_batch(node)
        elif node.op_type in ("Gather", "GatherND") and is_batched:
            self._offset_indices(node)
        elif node.op_type in _BROADCASTING or node.op_type in _OF_ONE_SHAPE:
            self._spread_operands(node)
        for slot, (rank, axis) in _PER_EXAMPLE.get(node.op_type, {}).items():
            x = self._tensors.get(name := node.input[slot] if slot < len(node.input) else "")
            if (
                x is not None
                and name not in self.layouts
                and x.ndim == rank
                and x.shape[axis] == self.size
            ):
                self._set_operand(node, slot, self._spread(x, Layout(axis)))
        return None

    def _set_operand(self, node: NodeProto, slot: int, tensor: Tensor) -> None:
        node.input[slot] = name = self._appender.value(tensor)
        self._tensors[name] = self._frame.values[name] = tensor

    def _at_old_size(self, shape: Shape) -> Shape:
        return tuple(substitute(dim, {self.name: self.size}) for dim in shape)

    def _stated(self, name: str) -> list[Dim]:
        value = self._frame.source.tracker.value(self._tensors[name])
        return [] if value is None else value.ravel().tolist()

    def _reshape(self, node: NodeProto) -> Layout | None:
        x, layout, stated = (
            self._tensors[node.input[0]],
            self.layouts[node.input[0]],
            self._stated(node.input[1]),
        )
        if not stated:
            return None
        old, target = self._at_old_size(x.shape), self._old_result(node)
        leading = product(old[: layout.axis]) * layout.outer
        candidates = self._places(old, layout, target)
        if not candidates:
            raise GraphError(f"it reshapes {old} to {target}, across the examples")
        hinted = [a for a in candidates if stated[a] == -1 or self._mentions_batch(stated[a])]
        axis = next(iter(hinted if target[candidates[0]] != 1 else []), candidates[0])
        axis = next((a for a in candidates if self._mentions_batch(stated[a])), axis)
        outer = leading // product(target[:axis])
        result = Layout(axis, outer, target[axis] // (outer * self.size))
        is_copied = stated[axis] == 0 and axis == layout.axis
        if stated[axis] != -1 and not is_copied and not self._mentions_batch(stated[axis]):
            self._set_operand(node, 1, dims_tensor(replace_at(target, axis, -1)))
        return result

    def _old_result(self, node: NodeProto) -> Shape:
        """The shape that the node gives in the original."""
        shape = self.original.tensors[node.output[0]].shape
        return self._at_old_size(shape)

    def _mentions_batch(self, dim: Dim) -> bool:
        return dim != substitute(dim, {self.name: 1})

    def _places(self, old: Shape, layout: Layout, target: Shape) -> list[int]:
        """The axes of `target` that could hold the batch, the likeliest first.

        A batch of one lies between two axes, unless an axis of size 1 stands there. It then joins
        the axis after it, as in (batch * heads), unless that has the features: (length * batch).
        """
        before = (*old[: layout.axis], *[layout.outer] * (layout.outer != 1))
        after = (*[layout.inner] * (layout.inner != 1), *old[layout.axis + 1 :])
        found = axis_after_reshape((*before, self.size, *after), len(before), target)
        first = [] if found is None else [found]
        if self.size > 1:
            return first
        leading = product(before)
        around = [
            axis
            for axis in reversed(range(len(target)))
            if leading % product(target[:axis]) == 0 and product(target[: axis + 1]) % leading == 0
        ]
        return first + sorted(around, key=lambda axis: axis == len(target) - 1)

    def _restate_size(self, node: NodeProto, slot: int) -> None:
        """Expand and Resize are told the size of every axis."""
        stated = self._stated(node.input[slot]) if any(node.input[slot : slot + 1]) else []
        x, axis = self._tensors[node.input[0]], self.layouts[node.input[0]].axis
        place = axis + len(stated) - x.ndim
        if place < 0 or editing.attribute(node, "axes") or self._mentions_batch(stated[place]):
            return
        size = 1 if node.op_type == "Expand" else x.shape[axis]
        if stated[place] == self._at_old_size(x.shape)[axis] != size:
            self._set_operand(node, slot, dims_tensor(replace_at(tuple(stated), place, size)))

    def _draw_for_each(self, node: NodeProto) -> None:
        """Noise of a fixed shape would broadcast, and give all examples the same."""
        noise = self.original.tensors[node.output[0]]
        if noise.shape[:1] != (self.size,):
            return
        if node.input:
            like = self._spread(self._tensors[node.input[0]], Layout(0))
        else:
            like = ops.zeros((self._batch, *noise.shape[1:]), noise.dtype)
            node.op_type += "Like"
            node.input.append("")
            editing.set_attributes(node, shape=None)
        self._set_operand(node, 0, like)

    def _spare_batch(self, node: NodeProto) -> None:
        """Told no axes, Squeeze would take that of a batch of one too."""
        axes = [axis for axis, dim in enumerate(self._tensors[node.input[0]].shape) if dim == 1]
        del node.input[1:]
        if not axes:
            node.op_type = "Identity"
        elif self._frame.opsets[""] < 13:
            editing.set_attributes(node, axes=axes)
        else:
            node.input.append("")
            self._set_operand(node, 1, dims_tensor(axes))

    def _spread_operands(self, node: NodeProto) -> None:
        """Constants that were expanded to the old batch, or that must now be: a class token."""
        slots = [i for i in range(len(node.input)) if (node.op_type, i) != ("ScatterND", 1)]
        for leader in (node.input[i] for i in slots if node.input[i] in self.layouts):
            layout, shape = self.layouts[leader], self._at_old_size(self._tensors[leader].shape)
            break
        else:
            return
        from_end, broadcasts = layout.axis - len(shape), node.op_type in _BROADCASTING
        if node.op_type.endswith("MatMul") and from_end >= -2:
            return
        for slot in (slot for slot in slots if node.input[slot] not in self.layouts):
            x = self._tensors[node.input[slot]]
            if x.ndim < -from_end or x.shape[from_end] != shape[from_end]:
                continue
            own = Layout(x.ndim + from_end, layout.outer, layout.inner)
            if not broadcasts or shape[from_end] != self.size:
                self._set_operand(node, slot, self._spread(x, own))
            elif self.size > 1:
                self._set_operand(node, slot, slice_axis(x, own.axis, 0, 1))

    def _spread(self, x: Tensor, layout: Layout) -> Tensor:
        """`x`, with what it has for the first example repeated for each."""
        axis, each = layout.axis, layout.outer * layout.inner
        shape = replace_at(x.shape, axis, each * self._batch)
        if each != 1:
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            x, axis = x.reshape(*before, layout.outer, self.size, layout.inner, *after), axis + 1
        first = slice_axis(x, axis, 0, 1) if self.size > 1 else x
        return ops.broadcast_to(first, replace_at(x.shape, axis, self._batch)).reshape(shape)

    def _offset_indices(self, node: NodeProto) -> None:
        """In `x[arange(batch), j]`, as in transformers' masks, the range became a constant."""
        layout, indices = self.layouts[node.input[0]], self._tensors[node.input[1]]
        is_nd, is_batched = node.op_type == "GatherND", node.input[1] in self.layouts
        axis = editing.attribute(node, "axis", 0) % self._tensors[node.input[0]].ndim
        if layout.axis != axis or layout.outer != 1 or editing.attribute(node, "batch_dims"):
            return
        if indices.ndim <= is_nd or self._at_old_size(indices.shape)[0] != self.size:
            return
        if not is_batched:
            indices = self._spread(indices, Layout(0))
        examples = ops.arange(self._batch).astype(indices.dtype)
        examples = examples.reshape(self._batch, *[1] * (indices.ndim - 1))
        if is_nd:
            is_first = (np.arange(int(indices.shape[-1])) == 0).astype(indices.dtype)
            self._set_operand(node, 1, indices * (1 - is_first) + examples * is_first)
        elif not is_batched or self.size == 1:
            self._set_operand(node, 1, indices % layout.inner + examples * layout.inner)
