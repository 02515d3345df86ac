"""List the ONNX ops that gradir reads, and its own ops with their gradients."""

from __future__ import annotations

import textwrap
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator

from gradir.ir import Op
from gradir.ir.registry import gradient_rule
from gradir.onnx.importer.coverage import extension_ops, standard_ops
from gradir.tools.commands.printing import say

_TREATMENTS = {
    "translated": "translated",
    "expanded": "expanded from their definitions",
    "carried": "carried as they are, and block a gradient",
}


def configure(parser: ArgumentParser) -> None:
    """There are no flags."""


def run(args: Namespace) -> None:
    standard = standard_ops()
    for treatment, meaning in _TREATMENTS.items():
        _list(f"ONNX ops that are {meaning}", (k for k in standard if standard[k] == treatment))
    for domain, names in extension_ops().items():
        _list(f"{domain} ops that are translated", names)
    own = set(_concrete_ops())
    _list("gradir ops with a gradient rule", (op.__name__ for op in own if gradient_rule(op)))
    _list("gradir ops without one", (op.__name__ for op in own if not gradient_rule(op)))


def _concrete_ops() -> Iterator[type[Op]]:
    """The ops that can be exported, and are not just the base of others."""
    pending = Op.__subclasses__()
    while pending:
        op = pending.pop()
        variants = [kind for kind in op.__subclasses__() if not kind.__name__.startswith("_")]
        pending += variants
        if op.to_onnx is not Op.to_onnx and (not variants or "expression" in vars(op)):
            yield op


def _list(title: str, names: Iterable[str]) -> None:
    ordered = sorted(names)
    say(f"{title} ({len(ordered)})")
    say(textwrap.fill(" ".join(ordered), 100, initial_indent="  ", subsequent_indent="  "))
