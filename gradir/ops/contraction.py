"""Einstein summation, as transposes and batched matrix products."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from gradir.ir import Dim, OptionError, ShapeError, Tensor, TensorLike, product
from gradir.ops.creation import arange, as_operands
from gradir.ops.gather import take
from gradir.ops.products import MatMul
from gradir.ops.shape import broadcast_to, transpose

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"


@dataclass(frozen=True)
class _Term:
    """A tensor with a label for each axis. The axes of an ellipsis count down to "1"."""

    tensor: Tensor
    labels: Sequence[str]

    def sizes(self, labels: Sequence[str]) -> list[Dim]:
        return [self.tensor.shape[self.labels.index(label)] for label in labels]

    def arranged(self, labels: Sequence[str]) -> Tensor:
        return transpose(self.tensor, [self.labels.index(label) for label in labels])

    def summed_to(self, needed: Collection[str]) -> _Term:
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        return _Term(self.tensor.sum(axes), [label for label in self.labels if label in needed])

    def diagonal(self) -> _Term:
        """The elements at which axes with one label have one index."""
        for label, count in Counter(self.labels).items():
            if count > 1:
                axes = sorted(range(len(self.labels)), key=lambda a: self.labels[a] == label)
                x, (n,) = transpose(self.tensor, axes), self.sizes([label])
                stride = sum(product([n] * power) for power in range(count))
                flat = x.reshape(*x.shape[:-count], product(x.shape[-count:]))
                labels = [self.labels[axis] for axis in axes[:-count]]
                return _Term(take(flat, arange(n) * stride, -1), [*labels, label]).diagonal()
        return self


def einsum(equation: str, *operands: TensorLike) -> Tensor:
    """NumPy's `einsum`. Several operands are contracted from left to right."""
    tensors = as_operands(*operands)
    terms, result = _parse(equation, tensors)
    terms = [term.diagonal() for term in _broadcast(equation, terms)]
    total = terms[0]
    for index, term in enumerate(terms[1:], 2):
        needed = {*result, *(label for later in terms[index:] for label in later.labels)}
        left = total.summed_to({*needed, *term.labels})
        total = _contract(left, term.summed_to({*needed, *left.labels}), needed)
    return total.summed_to(result).arranged(result)


def _contract(a: _Term, b: _Term, needed: Collection[str]) -> _Term:
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def matrices(term: _Term, first: list[str], second: list[str]) -> Tensor:
        shape = [*term.sizes(batch), product(term.sizes(first)), product(term.sizes(second))]
        return term.arranged(batch + first + second).reshape(shape)

    left, right = matrices(a, rows, inner), matrices(b, inner, columns)
    result = MatMul()(left, right) if inner else left * right
    return _Term(result.reshape(a.sizes(batch + rows) + b.sizes(columns)), batch + rows + columns)


def _parse(equation: str, tensors: Sequence[Tensor]) -> tuple[list[_Term], list[str]]:
    text = equation.replace(" ", "") if isinstance(equation, str) else "?"
    if not re.fullmatch(f"{_TERM}(,{_TERM})*(->{_TERM})?", text):
        raise OptionError(f"{equation!r:.60} is not an equation such as 'ij,jk->ik'")
    inputs, arrow, output = text.partition("->")
    if inputs.count(",") + 1 != len(tensors):
        raise ShapeError(f"{equation!r} has {inputs.count(',') + 1} operands, not {len(tensors)}")
    terms = []
    for subscripts, tensor in zip(inputs.split(","), tensors, strict=True):
        labels = axis_labels(subscripts, tensor.ndim - len(subscripts.replace("...", "")))
        if len(labels) != tensor.ndim:
            raise ShapeError(f"the subscripts {subscripts!r} do not fit {tensor.type}")
        terms.append(_Term(tensor, labels))
    counts = Counter(label for term in terms for label in term.labels)
    if not arrow:
        output = "..." + "".join(sorted(k for k, n in counts.items() if n == 1 and k.isalpha()))
    result = axis_labels(output, sum(label.isdigit() for label in counts))
    if len(set(result)) < len(result) or not counts.keys() >= set(result):
        raise ShapeError(f"the result of {equation!r} must name axes of the operands, each once")
    return terms, result


def axis_labels(subscripts: str, spare: int) -> list[str]:
    before, ellipsis, after = subscripts.partition("...")
    return [*before, *map(str, range(spare if ellipsis else 0, 0, -1)), *after]


def _broadcast(equation: str, terms: Sequence[_Term]) -> list[_Term]:
    sizes: dict[str, Dim] = {}
    for term in terms:
        for label, size in zip(term.labels, term.tensor.shape, strict=True):
            if size != 1 and sizes.setdefault(label, size) != size:
                name = repr(label) if label.isalpha() else "the ellipsis"
                raise ShapeError(f"in {equation!r}, {name} has sizes {sizes[label]} and {size}")
    return [
        _Term(broadcast_to(term.tensor, [sizes.get(k, 1) for k in term.labels]), term.labels)
        for term in terms
    ]
