"""Where a node comes from: its scope, the user's line, and its part in a training step."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from enum import StrEnum
from types import FrameType


class Role(StrEnum):
    FORWARD = "forward"
    GRADIENT = "gradient"
    RECOMPUTE = "recompute"
    UPDATE = "update"


@dataclass(frozen=True, slots=True)
class Origin:
    """`site` numbers a node that the user built. Every node derived from that one shares it.

    A number, unlike a reference, still links a gradient to its forward node once passes have
    replaced both. `region` labels the nodes that stand together for one rewritten form.
    Regions nest as scopes do, with slashes. Unless `rounds` is set, a device without half
    arithmetic may hand a result on in float32.
    """

    scope: str
    source: str
    site: int
    role: Role = Role.FORWARD
    region: str = ""
    rounds: bool = True
    call: str = ""
    """What the user wrote: a function of gradir's, such as `relu`, or an imported node's op."""
    layer: str = ""
    """What a convolution was before a pass gave it another form, as in `Conv 3x3, 8 to 16`."""

    def as_role(self, role: Role) -> Origin:
        return replace(self, role=role)

    def __str__(self) -> str:
        parts = [self.scope and f"in {self.scope}", self.source and f"built at {self.source}"]
        return ", ".join(filter(None, parts))


SHARED_SITE = -1
"""The site of nodes that are built once, on first use, and then belong to all graphs."""

_FUNCTION_MODULES = ("gradir.ir.", "gradir.ops.", "gradir.nn.")
_LAYER_MODULES = "gradir.nn.layers."

_sites = itertools.count()
_scope: ContextVar[str] = ContextVar("scope", default="")
_inherited: ContextVar[Origin | None] = ContextVar("origin", default=None)


@contextmanager
def scope(name: str) -> Iterator[None]:
    """Group the nodes built inside under `name`. Scopes nest, as in `encoder/dense_1`."""
    token = _scope.set(scoped_name(name))
    try:
        yield
    finally:
        _scope.reset(token)


def scoped_name(name: str) -> str:
    """`name` behind the current scope."""
    return "/".join(filter(None, [_scope.get(), name]))


class derived_from:  # noqa: N801 - a class because drivers enter it once per node
    """Give `origin` to every node built inside."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin

    def __enter__(self) -> None:
        self._token = _inherited.set(self._origin)

    def __exit__(self, *exception: object) -> None:
        _inherited.reset(self._token)


def new_site() -> int:
    return next(_sites)


def current_origin() -> Origin:
    """The origin of a node built now."""
    return _inherited.get() or _origin_on_stack()


def _origin_on_stack() -> Origin:
    """The call is the outermost public function on the way to the user's line, or to a layer."""
    frame: FrameType | None = sys._getframe(1)
    call, is_in_call = "", True
    while frame and (module := frame.f_globals.get("__name__", "")).startswith("gradir."):
        is_in_call &= module.startswith(_FUNCTION_MODULES) and not module.startswith(_LAYER_MODULES)
        name = frame.f_code.co_qualname
        if is_in_call and name.isidentifier() and name[0] != "_" and module != __name__:
            call = name
        frame = frame.f_back
    # The folder stays out: origins are saved, and files must not reveal the user's paths.
    line = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""
    return Origin(_scope.get(), line, new_site(), call=call)
