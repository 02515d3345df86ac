"""What import does with each of the standard's ops, and which others it knows."""

from __future__ import annotations

from onnx import defs

from gradir.onnx.importer.table import MICROSOFT, registered_converters, registered_extensions


def standard_ops() -> dict[str, str]:
    """For each op, in alphabetical order: "translated" by a converter, "expanded" into the ops by
    which the standard defines it, or "carried" as an opaque op, which has no gradient.
    """
    schemas = {schema.name: schema for schema in defs.get_all_schemas() if not schema.domain}
    return {name: _treatment(schemas[name]) for name in sorted(schemas)}


def extension_ops() -> dict[str, list[str]]:
    """For each other domain, the ops that are translated."""
    domains: dict[str, list[str]] = {}
    for domain, op_type in sorted(registered_extensions()):
        # onnxruntime has a few of its own ops in the standard's domain.
        domains.setdefault(domain or MICROSOFT, []).append(op_type)
    return domains


def _treatment(schema: defs.OpSchema) -> str:
    if schema.name in registered_converters():
        return "translated"
    has_body = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
    return "expanded" if has_body else "carried"
