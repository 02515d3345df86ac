"""Picks a branch for each If that tests a size and whose branches differ in rank."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from gradir.ir import Symbolic
from gradir.ir.dims import substitute
from gradir.ir.errors import FileError

Result = TypeVar("Result")

_TYPICAL_SIZE = 64
_MOST_ATTEMPTS = 16


class Guesses:
    """A test comes out as it does for typical sizes, unless it is among the `reversed` ones."""

    def __init__(self, reversed: frozenset[Symbolic] = frozenset()) -> None:
        self.reversed = reversed
        self.tests: dict[Symbolic, None] = {}
        """Those that were asked about, in order."""

    def holds(self, test: Symbolic) -> bool:
        self.tests[test] = None
        typical = bool(substitute(test, {name.text: _TYPICAL_SIZE for name in test.names}))
        return typical != (test in self.reversed)

    def backtrack(self) -> Guesses | None:
        """The next guesses to try: the last test that is still open is reversed."""
        tests = list(self.tests)
        while tests and tests[-1] in self.reversed:
            tests.pop()
        if not tests:
            return None
        return Guesses(self.reversed.intersection(tests) | {tests[-1]})


def with_guesses(attempt: Callable[[Guesses], Result]) -> Result:
    """The first import that works, as later nodes may take only one rank; else the first error."""
    guesses: Guesses | None = Guesses()
    errors: list[FileError] = []
    while guesses is not None and len(errors) < _MOST_ATTEMPTS:
        try:
            return attempt(guesses)
        except FileError as error:
            errors.append(error)
            guesses = guesses.backtrack()
    raise errors[0]
