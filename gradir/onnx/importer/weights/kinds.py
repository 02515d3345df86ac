"""Decides which stored arrays are parameters: by the exporter's record, or use, name and value.

A decision that the file does not settle comes with its reason, which users are shown as a guess.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from gradir.ir import Array
from gradir.ir.arrays import release
from gradir.ir.types import is_float
from gradir.onnx.importer.weights import regularity
from gradir.onnx.importer.weights.names import is_attribute_path, is_generated
from gradir.onnx.importer.weights.pytorch import Record
from gradir.onnx.importer.weights.stored import Contents, Kind, Weight
from gradir.onnx.importer.weights.uses import SLOTS, Use, find_uses

WEIGHT_NAME = re.compile(r"(weight|bias|kernel|gamma|beta)(:0)?$")
STATISTIC_NAME = re.compile(r"(running|moving)_(mean|var)")
# These two are matched against the words of a name's last part.
_LEARNED_WORDS = re.compile(
    r"\b(weights?|bias|kernel|gamma|beta|embed\w*|emb|tokens?|cls|gain|lambda\d?|[wb] \d+)\b"
    r"|\b(layer|logit) scale\b"
)
_BUFFER_WORDS = re.compile(
    r"\b(inv freq|freqs|rope|rotary|(cos|sin) cached?|sinusoid\w*|alibi|anchors?|grid|strides?"
    r"|priors|mel|fbanks?|filterbank|basis|buffer|blur)\b|\b(window|mask|mean|std)$"
)
_CONSTANT_NODE_NAME = re.compile(r"(^|/)Constant(OfShape)?(_\d+)?_output_0$")
_NORMS = {"InstanceNormalization", "LayerNormalization", "GroupNormalization", "RMSNormalization"}
_COLOURS = 4


class Decision(NamedTuple):
    kind: Kind
    guess: str = ""


_CONSTANT, _STATE, _PARAMETER = map(Decision, (Kind.CONSTANT, Kind.STATE, Kind.PARAMETER))


def classify(contents: Contents, record: Record | None) -> None:
    """Set the kind of each weight, and the reason if that is a guess."""
    classifier = _Classifier(contents, record)
    for name, weight in contents.weights.items():
        if is_float(weight.array.dtype) and weight.array.size:
            weight.kind, weight.guess = classifier.decide(name, weight)
            release(weight.array)


class _Classifier:
    def __init__(self, contents: Contents, record: Record | None) -> None:
        self.contents, self.record = contents, record
        self.uses = find_uses(contents.nodes, contents.weights, SLOTS)
        self.producers = {name: node for node in contents.nodes for name in node.outputs}
        self.is_pytorch = contents.model.producer_name == "pytorch"
        is_newer = record or any(node.proto.name.startswith("node_") for node in contents.nodes)
        self.names_module_tensors = self.is_pytorch and not is_newer
        """PyTorch's older exporter gives parameters and buffers their names, and nothing else."""
        layers = [w for name, w in contents.weights.items() if Use.WEIGHT in self.uses[name]]
        self.has_initializers = any(weight.is_initializer for weight in layers)
        tables = [name for name, weight in contents.weights.items() if weight.array.ndim]
        self.in_tables = {t for name in tables if record for t in record.tensors_behind(name)}

    def decide(self, name: str, weight: Weight) -> Decision:
        uses, array = self.uses[name], weight.array
        if Use.STATISTIC in uses and Use.WEIGHT not in uses:
            return _STATE
        if uses == {Use.SETTING}:
            return _CONSTANT
        if self.record and (decision := self._as_recorded(name, array, self.record)):
            return decision
        if not weight.is_initializer or _CONSTANT_NODE_NAME.search(name):
            return self._of_constant_node(name, array)
        if weight.places[0].bodies and not self.is_pytorch:  # where tools put a body's constants
            return self._of_constant_node(name, array)
        return self._by_evidence(name, array)

    def _as_recorded(self, name: str, array: Array, record: Record) -> Decision | None:
        sources = record.sources.get(name, ())
        if learned := record.parameters.intersection([name, *sources]):
            if not array.ndim and name not in learned:
                return self._of_folded_number(learned)
            # The record does not say which parameters were frozen. These two kinds usually are.
            if Use.WEIGHT not in self.uses[name] and regularity.is_sinusoidal(array):
                return _fixed("its values are sinusoids")
            if self._is_read_by(name, "Conv") and regularity.is_counting(array):
                return _fixed("its values count up from 0")
            return _PARAMETER
        if name in record.buffers or (sources and not any(map(WEIGHT_NAME.search, sources))):
            return self._unlearned(name, array)
        return None

    def _of_folded_number(self, learned: frozenset[str]) -> Decision:
        """A number may have been folded from no more than a weight's type or shape."""
        if learned & self.in_tables or learned & self.contents.weights.keys():
            return _CONSTANT
        return Decision(Kind.PARAMETER, f"the exporter computed it from {min(learned)}")

    def _unlearned(self, name: str, array: Array) -> Decision:
        """A buffer is state that `trainable=` can name. Numbers and masks are better folded."""
        uses = self.uses[name]
        is_table = array.size > 1 and Use.OTHER in uses and not regularity.is_mask(array)
        return _STATE if array.ndim and (is_table or uses & {Use.WEIGHT, Use.BIAS}) else _CONSTANT

    def _of_constant_node(self, name: str, array: Array) -> Decision:
        """Some exporters keep all weights in nodes. PyTorch's do so only for frozen modules."""
        uses = self.uses[name]
        is_in_layer = bool(uses & {Use.WEIGHT, Use.BIAS})
        if not array.ndim:
            return _CONSTANT
        is_plain = regularity.has_round_values(array) or regularity.is_uniform(array)
        is_ones_and_zeros = regularity.is_uniform(array) or regularity.is_mask(array)
        if self.is_pytorch and self.has_initializers:
            is_table = Use.WEIGHT in uses and not is_ones_and_zeros
            return _fixed("PyTorch exported it as a constant") if is_table else _CONSTANT
        if is_plain and not _has_learned_name(name):
            is_a_weight = is_in_layer or self._scales_or_shifts_norm(name)
            if not is_a_weight or (self.has_initializers and is_ones_and_zeros):
                return _CONSTANT
        return self._by_evidence(name, array)

    def _by_evidence(self, name: str, array: Array) -> Decision:
        uses, has_weight_name = self.uses[name], bool(WEIGHT_NAME.search(name))
        is_of_module = self.names_module_tensors and is_attribute_path(name)
        if not array.ndim and not is_of_module:
            return _CONSTANT
        if Use.WEIGHT not in uses:
            if STATISTIC_NAME.search(name):
                return _STATE
            is_filling = array.size == 1 and array.item() <= regularity.MASKED_OUT
            if is_filling or regularity.is_mask(array):
                return _CONSTANT
        if reason := self._reason_to_fix(name, array, has_weight_name):
            return _fixed(reason)
        if has_weight_name or Use.BIAS in uses or self._scales_or_shifts_norm(name):
            return _PARAMETER
        if uses.isdisjoint({Use.WEIGHT, Use.OTHER}):
            is_kept = is_of_module or array.size > _COLOURS
            return _fixed("it is not the operand of a layer") if is_kept else _CONSTANT
        if Use.WEIGHT not in uses and array.size == 1 and not is_of_module:
            return _CONSTANT
        if _has_learned_name(name) or (Use.WEIGHT in uses and not is_of_module):
            return _PARAMETER
        if array.size == 1:
            return _fixed("it is a single number")
        if self._is_read_by(name, "Gather", slot=0) and not is_of_module:
            return _PARAMETER
        return Decision(Kind.PARAMETER, "neither its name nor its values mark it as a buffer")

    def _reason_to_fix(self, name: str, array: Array, has_weight_name: bool) -> str:
        is_in_layer, is_filter = Use.WEIGHT in self.uses[name], self._is_read_by(name, "Conv")
        if not _has_learned_name(name) and _BUFFER_WORDS.search(_words(name)):
            return "it is named like a buffer"
        if self._is_placeholder_of_norm(name, array):
            return "it stands in for the weights that a norm lacks"
        if regularity.is_sinusoidal(array):
            return "its values are sinusoids"
        if regularity.is_filter_bank(array):
            return "its values are bands of a filter bank"
        if is_filter and regularity.is_counting(array):
            return "its values count up from 0"
        if is_filter and regularity.is_fixed_filter(array):
            return "its kernels are symmetric, like a blur or an edge filter"
        if has_weight_name:
            return ""
        if regularity.is_uniform(array):
            readers = {node.op_type for node, _ in self.contents.readers[name]}
            return "it is where a loop starts" if readers and readers <= {"Loop", "Scan"} else ""
        if regularity.is_geometric(array):
            return "its values fall by a fixed ratio"
        if regularity.is_window(array):
            return "its values are a window function"
        # Whoever writes a model by hand gives its layers round weights.
        is_exported = self.is_pytorch or not (is_in_layer or Use.BIAS in self.uses[name])
        if is_exported and array.size > _COLOURS and regularity.has_round_values(array):
            return "its values are round numbers"
        return ""

    def _is_placeholder_of_norm(self, name: str, array: Array) -> bool:
        """A group norm is written as an instance norm, with ones and zeros, between reshapes."""
        if (
            _has_learned_name(name)
            or not regularity.is_uniform(array)
            or array.flat[0] not in (0, 1)
        ):
            return False
        readers = [node for node, slot in self.contents.readers[name] if slot]
        if not readers or any(node.op_type not in _NORMS for node in readers):
            return False
        is_grouped = all(
            node.op_type == "InstanceNormalization" and self._op_of(node.inputs[0]) == "Reshape"
            for node in readers
        )
        return is_grouped or (self.is_pytorch and is_generated(name))

    def _scales_or_shifts_norm(self, name: str) -> bool:
        """Whether it multiplies, or is added to, what a norm gives."""
        for node, slot in self.contents.readers[name]:
            other = node.inputs[1 - slot] if node.op_type in ("Mul", "Add") and slot < 2 else ""
            for _ in range(2):  # past the scale, and a group norm's reshape
                if self._op_of(other) in ("Mul", "Reshape"):
                    other = next(iter(self.producers[other].inputs), "")
            if self._op_of(other) in _NORMS:
                return True
        return False

    def _is_read_by(self, name: str, prefix: str, slot: int = 1) -> bool:
        reads = self.contents.readers[name]
        return any(node.op_type.startswith(prefix) and at == slot for node, at in reads)

    def _op_of(self, value: str) -> str:
        return self.producers[value].op_type if value and value in self.producers else ""


def _fixed(reason: str) -> Decision:
    return Decision(Kind.STATE, reason)


def _has_learned_name(name: str) -> bool:
    return bool(WEIGHT_NAME.search(name) or _LEARNED_WORDS.search(_words(name)))


def _words(name: str) -> str:
    """The last part of a path, as in "inv freq" for `rotary.inv_freq`."""
    last = re.split(r"[./]", name.removesuffix(":0"))[-1]
    return re.sub(r"[\W_]+", " ", last).lower().strip()
