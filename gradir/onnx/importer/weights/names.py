"""Recovers a module's name for a weight that its exporter called `val_12` or `onnx::MatMul_7`."""

from __future__ import annotations

import re
from collections.abc import Iterator

from gradir.onnx.importer.weights.pytorch import Record, call_of, module_of
from gradir.onnx.importer.weights.stored import Contents, FlatNode

_GENERATED = re.compile(r"(val_|_v_|const_fold_opt__|Constant_?)?\d+(_\d+)?|onnx::.*|.*_output_\d+")
_QUANTIZED = re.compile(r"_(quantized|(DQ_)?Q\d|bnb4)$", re.IGNORECASE)
_OF_QUANTIZED = re.compile(r"_(scale|zero_point)s?$")
_OF_MODULE = re.compile(r"(.+)\.(weight|bias)")
_PASSING = {"Cast", "DequantizeLinear", "Identity", "QuantizeLinear", "Transpose"}
_PRODUCTS = {"MatMul", "FusedMatMul", "MatMulInteger", "MatMulNBits", "MatMulBnb4"}
_ROLES: dict[str, dict[int, str]] = {
    **{op: {1: "weight"} for op in [*_PRODUCTS, "ConvInteger", "Mul", "PRelu", "RMSNormalization"]},
    **{
        op: {1: "weight", 2: "bias"}
        for op in ["Conv", "ConvTranspose", "FusedConv", "FusedGemm", "Gemm", "GroupNormalization"]
    },
    **{f"{kind}Normalization": {1: "weight", 2: "bias"} for kind in ["Batch", "Instance", "Layer"]},
    **{op: {1: "weight_ih", 2: "weight_hh", 3: "bias"} for op in ["GRU", "LSTM", "RNN"]},
    **{op: {3: "weight", 8: "bias"} for op in ["QLinearConv", "QLinearMatMul"]},
    **{op: {0: "weight"} for op in ["Gather", "GatherBlockQuantized"]},
    "Add": {0: "bias", 1: "bias"},
}


def is_generated(name: str) -> bool:
    """Whether an exporter made the name up."""
    return bool(_GENERATED.fullmatch(name))


def is_attribute_path(name: str) -> bool:
    """Whether it reads like `blocks.0.gain`. Tools number the values that they add."""
    return bool(re.fullmatch(r"(\w+\.)*[^\W\d]\w*(?<!\d)", name))


class ModuleNames:
    def __init__(self, contents: Contents, record: Record | None) -> None:
        self._contents, self._record = contents, record
        self._modules: dict[str, str] = {}
        """The path of the module for each scope. A scope lacks the modules that were not called."""
        for name in contents.weights:
            if named := _OF_MODULE.fullmatch(name):
                for node, _ in self._layers(name):
                    self._learn(_scope(node), named[1])

    def of(self, name: str) -> tuple[str, ...]:
        """The names that the model's source has for a weight, best first. Empty if only its own."""
        if _OF_QUANTIZED.search(name) and is_generated(name):
            return ()
        plain = _QUANTIZED.sub("", name)
        if self._record and (recorded := self._record.tensors_behind(plain)):
            # A tied weight has the name of one of its modules, and the others' nodes read it.
            others = (n for n in self._by_readers(name) if n in self._record.parameters)
            found = [*recorded, *others]
        elif is_generated(plain):
            found = list(self._by_readers(name))
        else:
            found = [plain]
        return () if set(found) <= {name} else tuple(dict.fromkeys(found))

    def _by_readers(self, name: str) -> Iterator[str]:
        for node, role in self._layers(name):
            if "batch_norm" in call_of(node.proto)[0] and node.op_type != "BatchNormalization":
                continue  # a layer that has taken in the norm after it, along with its scope
            if module := module_of(node.proto):
                yield f"{module}.{role}"
            elif bias := self._bias_after(node):
                yield bias.removesuffix("bias") + "weight"
            elif scope := _scope(node):
                yield f"{self._module(scope)}.{role}"

    def _layers(self, name: str) -> Iterator[tuple[FlatNode, str]]:
        """The nodes that have the value as a weight or a bias, and as which of the two."""
        pending = [name]
        while pending:
            for node, slot in self._contents.readers[pending.pop()]:
                if node.op_type in _PASSING and slot == 0:
                    pending += filter(None, node.outputs)
                elif role := _ROLES.get(node.op_type, {}).get(slot):
                    yield node, role

    def _bias_after(self, product: FlatNode) -> str:
        """A linear layer's bias keeps its name, even in files whose nodes have no scopes."""
        if product.op_type not in _PRODUCTS or not product.outputs:
            return ""
        sums = [n for n, _ in self._contents.readers[product.outputs[0]] if n.op_type == "Add"]
        terms = (x for node in sums if _scope(node) == _scope(product) for x in node.inputs)
        return next((x for x in terms if x in self._contents.weights and x.endswith("bias")), "")

    def _learn(self, scope: str, module: str) -> None:
        while scope and scope.rpartition(".")[2] == module.rpartition(".")[2]:
            self._modules.setdefault(scope, module)
            scope, module = scope.rpartition(".")[0], module.rpartition(".")[0]

    def _module(self, scope: str) -> str:
        outer = scope
        while outer and outer not in self._modules:
            outer = outer.rpartition(".")[0]
        return self._modules.get(outer, "") + scope.removeprefix(outer)


def _scope(node: FlatNode) -> str:
    """`layer1.0.conv` for a node named `/layer1/layer1.0/conv/Conv`."""
    parts = [part for part in node.proto.name.split("/")[:-1] if part]
    inner = [*parts[1:], ""]
    return ".".join(a for a, b in zip(parts, inner, strict=False) if not b.startswith(f"{a}."))
