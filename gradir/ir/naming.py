"""The names of state tensors, of which one that was imported may have several."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from gradir.ir.errors import OptionError, suggest
from gradir.ir.leaves import Variable
from gradir.ir.tensor import Tensor


def aliases(tensor: Tensor) -> tuple[str, ...]:
    return tensor.op.aliases if isinstance(tensor.op, Variable) else ()


def module_name(tensor: Tensor) -> str:
    """What the model's source calls a weight, such as `fc.weight` for `val_12`."""
    return (*aliases(tensor), str(tensor.name))[0]


def matching(pattern: str, tensors: Mapping[str, Tensor]) -> list[str]:
    """The keys of the tensors that a glob matches by key or alias. A name means only itself."""
    if pattern in tensors:
        return [pattern]
    return [key for key, tensor in tensors.items() if pattern in aliases(tensor)] or [
        key
        for key, tensor in tensors.items()
        if any(fnmatchcase(name, pattern) for name in (key, *aliases(tensor)))
    ]


def select_tensors(
    patterns: str | Iterable[str], tensors: Mapping[str, Tensor], what: str
) -> list[str]:
    """The keys of the tensors that match. Each pattern must match one."""
    selected: list[str] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (matches := matching(pattern, tensors)):
            known = [name for key, tensor in tensors.items() for name in (key, *aliases(tensor))]
            raise OptionError(f"no {what} matches {pattern!r}", hint=suggest(pattern, known))
        selected += matches
    return list(dict.fromkeys(selected))
