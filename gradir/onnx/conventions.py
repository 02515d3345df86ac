"""What a gradir file promises: versions, names and metadata keys. Saved files depend on these."""

from __future__ import annotations

from pathlib import Path

OPSET = 21  # from 22 on, several ops lack CUDA kernels
IR_VERSION = 10
FORMAT_VERSION = 1
WEIGHT_RULES = 3  # the version of the rules that choose a foreign file's parameters
RESERVED_DOMAIN_PREFIX = "gradir."  # of the custom ops in a session, which no file may use

# Of the model. The two lists are JSON arrays of names.
FORMAT_KEY = "gradir.format"
DEVICE_KEY = "gradir.device"
PARAMETERS_KEY = "gradir.parameters"
STATE_KEY = "gradir.state"
# JSON objects with a list of texts for some state tensors. Either may be absent.
ALIASES_KEY = "gradir.aliases"
GUESSES_KEY = "gradir.guesses"

# Of a node: the fields of its origin, and the gradir op that it is a part of.
SCOPE_KEY = "gradir.scope"
SOURCE_KEY = "gradir.source"
SITE_KEY = "gradir.site"
ROLE_KEY = "gradir.role"
REGION_KEY = "gradir.region"
CALL_KEY = "gradir.call"
LAYER_KEY = "gradir.layer"
OP_KEY = "gradir.op"


def next_name(state: str) -> str:
    """The output that holds the next value of a state tensor."""
    return f"{state}.next"


def state_path(model: Path) -> Path:
    """The file beside a training step that holds its initial state."""
    return model.with_suffix(".safetensors")
