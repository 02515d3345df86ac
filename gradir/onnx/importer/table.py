"""The import table: for each ONNX op, the function that builds it from gradir's ops."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, TypeAlias, TypeVar

from onnx import AttributeProto, helper

NEWEST_KNOWN_OPSET = 29
"""An op that changed after this opset may mean something that its converter does not know."""
MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"

Converter: TypeAlias = Callable[..., Any]
AnyConverter = TypeVar("AnyConverter", bound=Converter)


@dataclass(frozen=True)
class Extension:
    """An op outside ONNX's main standard, and what its converter knows of it."""

    convert: Converter
    defaults: Mapping[str, AttributeProto]
    """Every attribute that the converter heeds. One without a default has no type."""


_converters: dict[str, Converter] = {}
_extensions: dict[tuple[str, str], Extension] = {}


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


def imports_from(
    domain: str, /, *op_types: str, **defaults: Any
) -> Callable[[AnyConverter], AnyConverter]:
    """As `imports`, for ops of another domain. `defaults` lists their attributes; None has none.

    A node with another attribute, with more inputs than `convert` takes, or with an output that it
    does not return, is not translated.
    """
    attributes = {
        name: AttributeProto() if value is None else helper.make_attribute(name, value)
        for name, value in defaults.items()
    }

    def register(convert: AnyConverter) -> AnyConverter:
        _extensions.update({(domain, name): Extension(convert, attributes) for name in op_types})
        return convert

    return register


def registered_extensions() -> Mapping[tuple[str, str], Extension]:
    """By domain and op."""
    return MappingProxyType(_extensions)


def registered_converters() -> Mapping[str, Converter]:
    return MappingProxyType(_converters)
