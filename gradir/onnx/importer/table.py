"""The import table: for each standard ONNX op, the function that builds it from gradir's ops."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, TypeAlias, TypeVar

NEWEST_KNOWN_OPSET = 29
"""An op that changed after this opset may mean something that its converter does not know."""

Converter: TypeAlias = Callable[..., Any]
AnyConverter = TypeVar("AnyConverter", bound=Converter)

_converters: dict[str, Converter] = {}


class UntranslatableError(Exception):
    """A valid node that has no translation as it stands. It is carried as an opaque op."""


def imports(*op_types: str) -> Callable[[AnyConverter], AnyConverter]:
    """Register `convert(node, *inputs)`, in which an omitted input is None.

    It returns the result, or a tuple that covers at least the outputs that the node asks for.
    """

    def register(convert: AnyConverter) -> AnyConverter:
        _converters.update(dict.fromkeys(op_types, convert))
        return convert

    return register


def registered_converters() -> Mapping[str, Converter]:
    return MappingProxyType(_converters)
