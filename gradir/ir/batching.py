"""The registry of batching rules, which apply an op to many examples at once."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from gradir.ir.op import Op
from gradir.ir.tensor import Tensor

Batcher: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]
AnyBatcher = TypeVar("AnyBatcher", bound=Batcher)


@dataclass(frozen=True)
class BatchingRule:
    build: Batcher
    takes_mapped: bool

    @classmethod
    def of(cls, build: Batcher) -> BatchingRule:
        return cls(build, "mapped" in inspect.signature(build).parameters)


_rules: dict[type[Op], BatchingRule] = {}


def register_batching(*kinds: type[Op]) -> Callable[[AnyBatcher], AnyBatcher]:
    """Register `rule(op, *operands)`, which `vmap` uses for op classes and their subclasses.

    Each operand has one more axis, in front, for the examples, and so must each result. A rule with
    the keyword parameter `mapped` is told which operands differ by example. It gets the others
    without that axis, and may leave the axis out of a result that all examples share.
    """

    def register(rule: AnyBatcher) -> AnyBatcher:
        _rules.update(dict.fromkeys(kinds, BatchingRule.of(rule)))
        return rule

    return register


def registered_batching(kind: type[Op]) -> BatchingRule | None:
    return next((_rules[base] for base in kind.__mro__ if base in _rules), None)
