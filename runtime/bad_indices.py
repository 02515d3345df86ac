"""Finds the label or index that made a run fail. Nothing here runs unless one has failed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gradir.ir import Array, Check, Graph, Input, Node, Tensor, Trait, upstream
from gradir.ir.binding import bind, size_names
from gradir.ir.effects import Effect
from gradir.ir.errors import FeedError
from gradir.ir.evaluate import evaluate_tensors
from gradir.nn.lookup import range_checked_by
from gradir.ops.elementwise import Cast, Where
from gradir.passes.lowering.bounds import bounds_check, indexed_size
from gradir.runtime.dlpack import to_host


@dataclass(frozen=True)
class _BadIndex:
    message: str
    value: int
    count: int
    input: str
    """The input that holds the value as it is, if there is one."""
    is_placed: bool = False
    """Whether its row is that of the user's own arrays, and not of a batch cut from them."""

    def error(self, array: Array, where: str) -> BadIndexError:
        """`array` holds the value, and `where` says what it is."""
        position = [int(i) for i in np.unravel_index(np.argmax(array == self.value), array.shape)]
        place = f"row {position[0]} of {where}" if position else where
        place += f", at {position}" if len(position) > 1 else ""
        starts_at_one = (array.min(), array.max()) == (1, self.count)
        hint = "they seem to be numbered from 1: subtract 1" if starts_at_one else ""
        error = BadIndexError(f"{self.message}: {self.value}, in {place}", hint=hint)
        error.index = self
        return error


class BadIndexError(FeedError):
    """A label, an id or an index is out of range."""

    index: _BadIndex


class _Range(NamedTuple):
    message: str
    indices: Tensor
    low: int
    end: int


def find_bad_index(
    graph: Graph, failed: Check | None, feed: Callable[[str], Array]
) -> BadIndexError | None:
    """Compute again the indices that follow from the inputs alone."""
    if size_names(graph.inputs):
        graph = graph.with_sizes(bind(graph.inputs, {name: feed(name) for name in graph.inputs})[1])
    for message, indices, low, count in _ranges(graph, failed):
        nodes = upstream([indices])
        if not all(node.op.foldable or isinstance(node.op, Input | Effect) for node in nodes):
            continue
        reached = set(nodes)
        inputs = {name: x for name, x in graph.inputs.items() if x.node in reached}
        (values,) = evaluate_tensors([indices], {x: feed(name) for name, x in inputs.items()})
        if (outside := values[(values < low) | (values >= count)]).size:
            index = _BadIndex(message, int(outside[0]), count, "")
            copied = set(upstream([indices], operands=_copied_operands))
            for name, x in inputs.items():
                if x.node in copied and (feed(name) == index.value).any():
                    return replace(index, input=name).error(feed(name), repr(name))
            return index.error(values, "the values that the graph computes")
    return None


@contextmanager
def rows_of(arrays: Mapping[str, Any], title: str = "") -> Iterator[None]:
    """Name a bad index's row in these arrays, from which the batches are cut.

    With a `title`, such as "the data", they are the user's own, and no outer context changes it.
    """
    try:
        yield
    except BadIndexError as error:
        index = error.index
        if index.is_placed or index.input not in arrays:
            error.index = replace(index, is_placed=index.is_placed or bool(title))
            raise
        where = f"{index.input!r} in {title}" if title else repr(index.input)
        array = to_host(where, arrays[index.input])
        raise replace(index, is_placed=bool(title)).error(array, where) from None


def _ranges(graph: Graph, failed: Check | None) -> Iterator[_Range]:
    """Those of the failed check if it is the graph's own, and otherwise those of its gathers."""
    conditions = [condition for check, condition in graph.checks if check == failed]
    if failed and conditions:
        for indices, end in filter(None, map(range_checked_by, conditions)):
            yield _Range(failed.message, indices, 0, end)
        return
    for node in graph.nodes:
        if (size := indexed_size(node)) is not None:
            yield _Range(bounds_check(size).message, node.inputs[1], -int(size), int(size))


def _copied_operands(node: Node) -> tuple[Tensor, ...]:
    if isinstance(node.op, Where):
        return node.inputs[1:]
    copies = isinstance(node.op, Cast) or node.op.traits & (Trait.MOVES_DATA | Trait.VIEW)
    return node.inputs if copies else ()
