"""Tells a language model's inputs apart by their names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from gradir.ir import Tensor
from gradir.ir.errors import GraphError

# A padding mask marks the opposite of what an attention mask does.
_ROLES = {"mask": "^(?!.*pad).*mask", "positions": "position|^pos(_|$)", "types": "type|segment"}


@dataclass(frozen=True)
class TokenInputs:
    """The names of the inputs of shape (batch, sequence). A model may have only the first."""

    ids: str
    mask: str | None = None
    positions: str | None = None
    types: str | None = None

    @classmethod
    def among(cls, inputs: Mapping[str, Tensor]) -> TokenInputs:
        free, roles = [name for name, x in inputs.items() if x.ndim == 2], {}
        for role, pattern in _ROLES.items():
            if len(found := [name for name in free if re.search(pattern, name.lower())]) == 1:
                roles[role] = free.pop(free.index(found[0]))
        ids = [name for name in free if inputs[name].dtype.kind in "iu"]
        if "input_ids" not in ids and len(ids) != 1:
            listed = ", ".join(f"{name!r} ({x.type})" for name, x in inputs.items()) or "none"
            raise GraphError(
                f"no input clearly takes token ids; the model has {listed}",
                hint="they are integers of shape (batch, sequence), usually called input_ids",
            )
        return cls("input_ids" if "input_ids" in ids else ids[0], **roles)
