"""The origin of an imported node: from gradir's metadata, PyTorch's, or else the node's name."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from contextlib import suppress

from onnx import NodeProto

from gradir.ir import Origin, Role
from gradir.ir.errors import FileError
from gradir.ir.origin import new_site
from gradir.onnx import conventions
from gradir.onnx.importer.structure import describe

_TORCH_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
_TORCH_NO_SCOPE = "_empty_nn_module_stack_from_metadata_hook"
_NODE_SOURCE = re.compile(r"""(?:node|the node that gives) ('(?:[^'\\]|\\.)*'|"[^"]*")""")


class Origins:
    def __init__(self) -> None:
        self._sites: dict[str, int] = defaultdict(new_site)

    def of(self, node: NodeProto) -> Origin:
        entries = {entry.key: entry.value for entry in node.metadata_props}
        if conventions.SITE_KEY not in entries:
            return Origin(scope_of(node), describe(node), new_site(), call=node.op_type)
        role = entries.get(conventions.ROLE_KEY, Role.FORWARD)
        if role not in list(Role):
            raise FileError(f"{describe(node)} has the unknown role {role!r}")
        return Origin(
            scope=scope_of(node),
            source=entries.get(conventions.SOURCE_KEY, ""),
            site=self._sites[entries[conventions.SITE_KEY]],
            role=Role(role),
            region=entries.get(conventions.REGION_KEY, ""),
            call=entries.get(conventions.CALL_KEY, ""),
            layer=entries.get(conventions.LAYER_KEY, ""),
        )


def imported_name(origin: Origin) -> str:
    """The name of the ONNX node that `origin` leads to, or else of its result; "" for no node."""
    if quoted := _NODE_SOURCE.fullmatch(origin.source):
        with suppress(SyntaxError, ValueError):
            return str(ast.literal_eval(quoted[1]))
    return ""


def scope_of(node: NodeProto) -> str:
    entries = {entry.key: entry.value for entry in node.metadata_props}
    if conventions.SITE_KEY in entries:
        return entries.get(conventions.SCOPE_KEY, "")
    # PyTorch lists the modules around the node, as in ['', 'layer1', 'layer1.0', 'conv2d'].
    if modules := re.findall(r"'([^']*)'", entries.get(_TORCH_SCOPES_KEY, ""))[:-1]:
        return "" if modules[-1] == _TORCH_NO_SCOPE else str(modules[-1]).replace(".", "/")
    return "/".join(filter(None, node.name.split("/")[:-1]))
