"""What all layers and models share: a name, a seed, an element type, and parameters."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gradir import ops
from gradir.ir import FLOAT32, DType, OptionError, ShapeError, Tensor, Variable, scope
from gradir.ir.options import require_count
from gradir.ir.origin import scoped_name
from gradir.ir.types import as_dtype
from gradir.nn.initializers import Initializer

Initial: TypeAlias = Initializer | ArrayLike

_defaults: ContextVar[tuple[int, DType]] = ContextVar("defaults", default=(0, FLOAT32))


class Layer:
    """The base of layers and models. Parameters are named `<scope>/<name>/<role>`.

    Their initial values depend on that name and on `seed` alone, not on the order of building.
    `seed` and `dtype` default to those of the layer that is `building` this one, or 0 and float32.
    """

    def __init__(
        self, name: str, *, seed: int | None = None, dtype: DTypeLike | None = None
    ) -> None:
        if not isinstance(name, str) or not name:
            raise OptionError(f"a layer's first argument must be its name, not {name!r:.60}")
        outer_seed, outer_dtype = _defaults.get()
        self.name, self._path = name, scoped_name(name)
        self.seed = outer_seed if seed is None else require_count("seed", seed, least=0)
        self.dtype = outer_dtype if dtype is None else as_dtype(dtype)

    @contextmanager
    def building(self) -> Iterator[None]:
        """Layers made inside are named after this one, and inherit its seed and element type."""
        token = _defaults.set((self.seed, self.dtype))
        try:
            with scope(self.name):
                yield
        finally:
            _defaults.reset(token)

    def parameter(
        self, role: str, shape: tuple[int, ...], initial: Initial, dtype: DTypeLike | None = None
    ) -> Tensor:
        """A new parameter. `initial` is an initializer, a number, or an array of that shape."""
        name = f"{self._path}/{role}"
        shape = tuple(require_count(f"each size of {name!r}", size) for size in shape)
        if callable(initial):
            initial = initial(shape, np.random.default_rng([self.seed, zlib.crc32(name.encode())]))
        value = np.asarray(initial)
        if value.shape not in [(), shape]:
            raise ShapeError(f"{name!r} has shape {shape}, but its initial value {value.shape}")
        with scope(self.name):
            return ops.parameter(name, np.broadcast_to(value, shape), dtype or self.dtype)

    def state(self, role: str, value: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        """New state that optimizers leave alone."""
        with scope(self.name):
            return ops.state(f"{self._path}/{role}", value, dtype or self.dtype)

    @property
    def parameters(self) -> dict[str, Tensor]:
        """The parameters in the attributes, also within other layers, lists and dicts, by name."""
        found: dict[str, Tensor] = {}
        pending: list[object] = [self]
        seen: set[Layer] = set()
        while pending:
            match pending.pop():
                case Tensor(Variable(name=name, trainable=True)) as tensor:
                    found[name] = tensor
                case Layer() as layer if layer not in seen:
                    seen.add(layer)
                    pending.append(vars(layer))
                case dict() as members:
                    pending.extend(reversed(members.values()))
                case list() | tuple() as items:
                    pending.extend(reversed(items))
        return found

    def __repr__(self) -> str:
        count = sum(int(tensor.size) for tensor in self.parameters.values())
        return f"<{type(self).__name__} {self._path!r}, {count:,} parameters>"
