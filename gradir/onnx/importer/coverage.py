"""What import does with each of the standard's ops."""

from __future__ import annotations

from onnx import defs

from gradir.onnx.importer.table import registered_converters


def standard_ops() -> dict[str, str]:
    """For each op, in alphabetical order: "translated" by a converter, "expanded" into the ops by
    which the standard defines it, or "carried" as an opaque op, which has no gradient.
    """
    schemas = {schema.name: schema for schema in defs.get_all_schemas() if not schema.domain}
    return {name: _treatment(schemas[name]) for name in sorted(schemas)}


def _treatment(schema: defs.OpSchema) -> str:
    if schema.name in registered_converters():
        return "translated"
    has_body = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
    return "expanded" if has_body else "carried"
