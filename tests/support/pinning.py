"""Writes the public surface into tests/fixtures/surface.txt and docs/api.md: `make surface`.

It refuses if a line that is pinned would no longer work.
"""

import argparse
import ast
import sys
from itertools import groupby
from pathlib import Path

from gradir.tools.commands.dispatch import build_parser
from tests.support.surface import entries

ROOT = Path(__file__).parents[2]
PINNED, REFERENCE = ROOT / "tests/fixtures/surface.txt", ROOT / "docs/api.md"
_INTRODUCTION = """\
# API reference

What is listed here, and the [commands](commands.md), will keep working. Every other name is
internal, even without an underscore. `help()` has the rest of each description. A default that is
code is shown as `...`. `make surface` writes this page from the docstrings.

Tensors also have NumPy's operators and indexing. `GradientCheck` and `View` are what
`check_gradients` and `view` return. `gradir.__version__` is the installed version.
"""


def surface_lines():
    """A line for each name, base of an error, flag, and choice of a flag."""
    for entry in entries():
        yield f"{entry.module}.{entry.name}{entry.signature}"
        yield from (f"{entry.module}.{entry.name} is a {base}" for base in entry.bases)
    yield from _flag_lines(build_parser())


def _flag_lines(parser):
    yield parser.prog
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from _flag_lines(command)
        elif not isinstance(action, argparse._HelpAction):
            values = {None: " VALUE", 0: "", "?": " [VALUE]"}.get(action.nargs, " VALUE...")
            is_unset = str(action.default) in ("None", "False", "[]", "()", argparse.SUPPRESS)
            default = "" if is_unset else f", default {action.default}"
            required = ", required" if action.required else ""
            for flag in action.option_strings:
                yield f"{parser.prog} {flag}{values}{default}{required}"
                yield from (f"{parser.prog} {flag} {choice}" for choice in action.choices or ())
            if not action.option_strings:
                yield f"{parser.prog}{values}{default}{required}"


def broken(pinned, present):
    """The pinned lines that `present` does not honour, and the new flags that old commands need."""
    functions = {line.partition("(")[0]: line for line in present if line.endswith(")")}
    lost = [
        line
        for line in pinned
        if line not in present
        and line.removesuffix(", required") not in present
        and not _extends(functions.get(line.partition("(")[0]), line)
    ]
    demanded = [line for line in present if line.endswith(", required") and line not in pinned]
    return lost + [line for line in demanded if " ".join(line.split()[:2]) in pinned]


def _extends(new, old):
    """Whether `new` is the signature `old` with further optional parameters."""
    if new is None or not old.endswith(")"):
        return False
    (old_order, old_named), (new_order, new_named) = _parameters(old), _parameters(new)
    added = [*new_order[len(old_order) :], *(new_named - old_named)]
    return (
        new_order[: len(old_order)] == old_order
        and old_named <= new_named
        and all("=" in text or text.startswith("*") for text in added)
    )


def _parameters(line):
    """Those that have a position, in order, and the others."""
    found = ast.parse(f"def f{line[line.index('(') :]}: ...").body[0].args
    names = [f"/{a.arg}" for a in found.posonlyargs] + [a.arg for a in found.args]
    defaults = [None] * (len(names) - len(found.defaults)) + found.defaults
    ordered = list(map(_with_default, names, defaults))
    named = set(map(_with_default, [a.arg for a in found.kwonlyargs], found.kw_defaults))
    return ordered + ["*"] * bool(found.vararg), named | ({"**"} if found.kwarg else set())


def _with_default(name, default):
    return name if default is None else f"{name}={ast.unparse(default)}"


def reference_page():
    """A table for each module. Members without a description share their class's row."""
    parts = [_INTRODUCTION]
    by_module = {}
    for entry in entries():
        by_module.setdefault(entry.module, []).append(entry)
    for module, found in by_module.items():
        rows, plain = ["| Name | Description |", "|---|---|"], []
        for _, (owner, *members) in groupby(found, lambda entry: entry.name.partition(".")[0]):
            bare = [m.name.partition(".")[2] + m.signature for m in members if not m.summary]
            text = owner.summary + (f" Members: {_code(bare)}." if bare else "")
            if text:
                rows.append(_row(owner, text))
            else:
                plain.append(owner.name + owner.signature)
            rows += [_row(member, member.summary) for member in members if member.summary]
        rest = f"\nThese do what their names say: {_code(plain)}.\n" if plain else ""
        parts.append(f"## {module}\n\n" + "\n".join(rows) + "\n" + rest)
    return "\n".join(parts)


def _row(entry, text):
    return (
        "| " + " | ".join([_code([entry.name + entry.signature]), text.replace("|", r"\|")]) + " |"
    )


def _code(texts):
    return ", ".join(f"`{text}`" for text in texts)


if __name__ == "__main__":
    lines = list(surface_lines())
    if lost := broken(PINNED.read_text(encoding="utf-8").splitlines(), lines):
        sys.exit("\n".join(["These would break programs that work today:", *lost]))
    PINNED.write_text("\n".join(lines) + "\n", encoding="utf-8")
    REFERENCE.write_text(reference_page(), encoding="utf-8")
