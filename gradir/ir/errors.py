"""The errors that gradir raises for a problem with its input."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from gradir.ir.origin import Origin, current_origin


class GradirError(Exception):
    """A cause, and optionally a hint and the place in the user's model."""

    def __init__(self, cause: str, *, hint: str = "", origin: Origin | None = None) -> None:
        self.cause, self.hint, self.origin = cause, hint, origin
        place = str(origin or "")
        lines = [cause, hint and f"hint: {hint}", place and f"  {place}"]
        super().__init__("\n".join(filter(None, lines)))


class BuildError(GradirError):
    """A node cannot be built. The error names the line that tried."""

    def __init__(self, cause: str, *, hint: str = "", origin: Origin | None = None) -> None:
        super().__init__(cause, hint=hint, origin=origin or current_origin())


class ShapeError(BuildError, ValueError):
    """Shapes, axes or indices do not fit together."""


class DTypeError(BuildError, TypeError):
    """An operand has the wrong element type."""


class OptionError(GradirError, ValueError):
    """An argument has a value that is not allowed."""


class GraphError(GradirError, ValueError):
    """A graph as a whole is inconsistent, or cannot be exported or run."""


class FeedError(GradirError, ValueError):
    """The arrays given to a graph do not fit it."""


class FileError(GradirError):
    """A file cannot be read or written."""


class DeviceError(GradirError, RuntimeError):
    """The device that was asked for cannot be used."""


class OutOfMemoryError(GradirError, MemoryError):
    """The machine or the device has no room for a run. The state is as it was."""


class FallbackWarning(RuntimeWarning):
    """A session or `vmap` takes a slower way than it was meant to, or an op's noise may repeat."""


class GradientError(GradirError):
    """A gradient cannot be built."""


class DisconnectedGradientError(GradientError):
    """The result does not depend on the tensor."""


class IntegerGradientError(GradientError):
    """The tensor, or the result, is not floating-point."""


class UnimplementedGradientError(GradientError):
    """An op on the gradient's path has no rule."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A hint for a mistyped name: the closest known ones, or else the first few."""
    names = list(known)
    if close := difflib.get_close_matches(str(name), names, n=3):
        return f"did you mean {' or '.join(map(repr, close))}?"
    listed = ", ".join(map(repr, names[:8])) + (", ..." if len(names) > 8 else "")
    return f"the choices are {listed}" if names else ""


def first_line(error: Exception) -> str:
    """What another library's error says, for use inside a message of one line."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def require_choice(option: str, value: object, choices: Iterable[object]) -> None:
    allowed = list(choices)
    if value not in allowed:
        raise OptionError(f"{option} must be one of {', '.join(map(repr, allowed))}, not {value!r}")
