"""Text for the terminal. Names come from files, so they are never read as markup or as codes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich.cells import cell_len


def printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def say(text: str = "") -> None:
    print(printable(text))


def print_table(title: str, rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns under a title. Nothing is cut or wrapped, so that names can be copied."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    if not cells:
        return
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    say(title)
    for row in cells:
        padded = (cell + " " * (n - cell_len(cell)) for cell, n in zip(row, widths, strict=True))
        print(f"  {'  '.join(padded)}".rstrip())


def with_prefix(count: float) -> str:
    """A count with three digits and a metric prefix, such as 25.6 M."""
    for prefix in ("", " k", " M", " G", " T"):
        if count < 999.5:
            return f"{count:.3g}{prefix}"
        count /= 1000
    return f"{count:.3g} P"
