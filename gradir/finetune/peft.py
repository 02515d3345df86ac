"""Writes adapters as a folder in the format of Hugging Face's PEFT."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from gradir.files import PathLike, write_atomically
from gradir.finetune.adapters import DOWN, UP, Adapter, find_adapters
from gradir.finetune.head import is_new_head
from gradir.finetune.layers import Layer, find_layers, rearrangements
from gradir.ir import Array, Graph, GraphError, OptionError, Tensor
from gradir.ir.errors import FileError
from gradir.ir.evaluate import evaluate_tensors
from gradir.ir.graph import require_graph
from gradir.ir.naming import module_name
from gradir.ops.products import MatMul

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."


def save_adapter(model: Graph, folder: PathLike, *, base_model: str = "", root: str = "") -> None:
    """Write the adapters and any other parameters of `model`, as `PeftModel.from_pretrained` reads.

    `base_model` is recorded as the model's name on the hub. If a wrapper was exported, `root` is
    its attribute that holds that model, and is left out of the modules' names.
    """
    require_graph(model, "saved")
    if not (adapters := find_adapters(model)):
        raise GraphError("the model has no adapters to save", hint="add_lora adds them")
    tensors: dict[str, Array] = {}
    for adapter in adapters:
        _require_known_to_peft(adapter)
        tensors |= {adapter.module + DOWN: adapter.down, adapter.module + UP: adapter.up}
    whole = _whole_modules(
        model, [x for name, x in model.parameters.items() if name not in tensors]
    )
    config = _config(adapters, root) | {
        "base_model_name_or_path": base_model or None,
        "modules_to_save": sorted({_within(root, x).rpartition(".")[0] for x in whole}) or None,
    }
    arrays = {
        _PREFIX + _within(root, k): np.ascontiguousarray(v) for k, v in (tensors | whole).items()
    }
    folder = Path(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"cannot make the folder {folder}: {error.strerror}") from None
    write_atomically(
        {
            folder / WEIGHTS: safetensors.numpy.save(arrays, {"format": "pt"}),
            folder / CONFIG: f"{json.dumps(config, indent=2)}\n".encode(),
        }
    )


def _require_known_to_peft(adapter: Adapter) -> None:
    if f"{adapter.module}.weight" not in adapter.layer.names:
        raise GraphError(
            f"PEFT could not find the layer {adapter.module!r}: "
            "the model does not say which PyTorch module it is",
            hint="optimisers and fused nodes lose the names; write_back needs none",
        )
    if getattr(adapter.layer.node.op, "groups", 1) > 1:
        raise GraphError(
            f"PEFT adapts the grouped convolution {adapter.module!r} in another way",
            hint="leave it out of the targets, or use write_back",
        )
    if adapter.layer.is_convolution and _has_taken_in_norm(adapter.layer):
        raise GraphError(
            f"the exporter has folded a batch norm into {adapter.module!r}, "
            "so its adapter does not fit PyTorch's module",
            hint="leave it out of the targets, or use write_back",
        )


def _has_taken_in_norm(convolution: Layer) -> bool:
    """The older exporter then renames the weight, and the newer one gives the norm's scope."""
    module, scope = convolution.module, convolution.node.origin.scope
    is_in_module = not scope or scope.endswith(module.rpartition(".")[2])
    return not (is_in_module and str(convolution.stored.name).startswith(f"{module}.weight"))


def _config(adapters: Sequence[Adapter], root: str) -> dict[str, Any]:
    ranks = {_within(root, adapter.module): adapter.rank for adapter in adapters}
    # The scale is a float32, so more digits would show its rounding.
    alphas = {_within(root, a.module): float(f"{a.scale * a.rank:.7g}") for a in adapters}
    rank, alpha = (Counter(values.values()).most_common(1)[0][0] for values in (ranks, alphas))
    return {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": list(ranks),
        "rank_pattern": {f"^{re.escape(k)}": r for k, r in ranks.items() if r != rank},
        "alpha_pattern": {f"^{re.escape(k)}": a for k, a in alphas.items() if a != alpha},
        "fan_in_fan_out": all(_has_inputs_first(adapter.layer) for adapter in adapters),
        "inference_mode": True,
    }


def _has_inputs_first(layer: Layer) -> bool:
    """Whether PyTorch itself stores the weight so, as GPT-2 does. A folded transpose is renamed."""
    is_own = layer.stored.name == f"{layer.module}.weight" and isinstance(layer.node.op, MatMul)
    return is_own and layer.output_axis == 1 and len(rearrangements(layer.weight)) == 1


def _whole_modules(model: Graph, trained: Sequence[Tensor]) -> dict[str, Array]:
    """The state of every module that has one of `trained`, by PyTorch's names and in its layout."""
    modules = set()
    for parameter in trained:
        module, _, role = module_name(parameter).rpartition(".")
        if role not in ("weight", "bias"):
            raise GraphError(
                f"PEFT could not find the parameter {parameter.name!r}, which is trained too: "
                "the model does not say which PyTorch module it belongs to",
                hint="write_back needs no such name",
            )
        modules.add(module)
    layers: Mapping[Tensor, Layer] = {layer.stored: layer for layer in find_layers(model)}
    arrays = {}
    for name, state in model.variables.items():
        if module_name(state).rpartition(".")[0] in modules and state.type.is_float:
            value, layer = model.state[name], layers.get(state)
            if layer and layer.weight.size == state.size:
                (value,) = evaluate_tensors([layer.weight], {})
                is_conv1d = _has_inputs_first(layer) and not is_new_head(state)
                value = value.T if layer.output_axis and not is_conv1d else value
            arrays[module_name(state)] = value
    return arrays


def _within(root: str, name: str) -> str:
    if root and not name.startswith(f"{root}."):
        raise OptionError(f"{name!r} does not lie in the module {root!r}")
    return name.removeprefix(f"{root}.") if root else name
