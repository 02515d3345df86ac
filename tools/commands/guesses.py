"""Tells the user which of a model's arrays are trained, tied or kept fixed only by a guess."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container

from gradir.finetune.lora import was_frozen
from gradir.ir import Graph, Variable
from gradir.tools.commands.printing import print_table, say

_SHOWN_NAMES = 3
_HINT = "--trainable and --freeze overrule these: --trainable '*' NAME trains NAME as well"


def print_guesses(model: Graph) -> None:
    """A table of all of them."""
    rows = [(op.name, _fate(op), op.guess) for op in _guessed(model, model.variables)]
    print_table("guesses", rows)
    if rows:
        say(f"  {_HINT}")


def say_guesses(step: Graph) -> None:
    """A line for each reason. A parameter that the user has frozen is no longer a guess."""
    frozen = step.parameters.keys() - step.updates.keys()
    frozen |= {k for k, x in step.variables.items() if was_frozen(x) and k not in step.updates}
    groups = defaultdict(list)
    for op in _guessed(step, step.variables.keys() - frozen):
        groups[_fate(op), op.guess].append(op.name)
    for (fate, reason), names in groups.items():
        more = f" and {len(names) - _SHOWN_NAMES} more" if names[_SHOWN_NAMES:] else ""
        say(f"guess: {', '.join(names[:_SHOWN_NAMES])}{more}: {fate} ({reason})")
    if groups:
        say(_HINT)


def _guessed(graph: Graph, names: Container[str]) -> list[Variable]:
    ops = (tensor.op for name, tensor in graph.variables.items() if name in names)
    return [op for op in ops if isinstance(op, Variable) and op.guess]


def _fate(op: Variable) -> str:
    return "trained" if op.trainable else "kept fixed"
