"""The ops into which onnxruntime's optimisers fuse products, norms and activations."""

from __future__ import annotations

from typing import Any

from gradir import ops
from gradir.ir import Tensor
from gradir.ir.types import normalize_axis
from gradir.onnx.importer.converters.quantized import WINDOW, to_floats
from gradir.onnx.importer.matching import assume_sizes, stretch_like
from gradir.onnx.importer.node import OnnxNode
from gradir.onnx.importer.table import MICROSOFT, UntranslatableError, imports_from
from gradir.onnx.reading import element_type
from gradir.ops import nonlinear, normalization
from gradir.ops.quantization import INT32
from gradir.ops.slicing import slice_axis
from gradir.ops.statistics import widened

_ACTIVATION_ATTRIBUTES = {
    **dict.fromkeys(["Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"], ()),
    **dict.fromkeys(["LeakyRelu", "Elu", "ThresholdedRelu"], ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}
_GEMM = ("alpha", "beta", "transA", "transB")
_OF_ACTIVATION = ("activation_alpha", "activation_beta", "activation_gamma")


@imports_from(MICROSOFT, "Gelu", "BiasGelu", "FastGelu")
def _gelu(node: OnnxNode, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return nonlinear.gelu(_plus(x, bias), approximate=node.op_type == "FastGelu")


@imports_from(MICROSOFT, "QuickGelu", alpha=1.702)
def _quick_gelu(node: OnnxNode, x: Tensor) -> Tensor:
    return nonlinear.silu(x, node["alpha"])


@imports_from(MICROSOFT, "GemmFastGelu")
def _product_and_gelu(node: OnnxNode, x: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return nonlinear.gelu(_plus(node.standard("MatMul", x, w), bias), approximate=True)


@imports_from(MICROSOFT, "BiasSplitGelu")
def _gated_gelu(node: OnnxNode, x: Tensor, bias: Tensor) -> Tensor:
    values, gates = ops.split(_plus(x, bias), 2, -1)
    return values * nonlinear.gelu(gates)


@imports_from(MICROSOFT, "TransposeMatMul", alpha=1.0, transA=0, transB=0)
@imports_from(MICROSOFT, "FusedMatMul", alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0)
def _fused_matmul(node: OnnxNode, a: Tensor, b: Tensor) -> Tensor:
    def transposed(x: Tensor, side: str) -> Tensor:
        x = ops.moveaxis(x, 0, -2) if node.get(f"transBatch{side}") else x
        return ops.swapaxes(x, -1, -2) if node[f"trans{side}"] and x.ndim > 1 else x

    y = node.standard("MatMul", transposed(a, "A"), transposed(b, "B"))
    return y if node["alpha"] == 1 else y * node["alpha"]


@imports_from(MICROSOFT, "FusedGemm", **dict.fromkeys(["activation", *_GEMM, *_OF_ACTIVATION]))
def _fused_gemm(node: OnnxNode, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    given = node.attributes(*_OF_ACTIVATION)
    values = {name.removeprefix("activation_"): value for name, value in given.items()}
    y = node.standard("Gemm", a, b, c, **node.attributes(*_GEMM))
    return node.standard(_activation(node), y, **values)


@imports_from(MICROSOFT, "FusedConv", **dict.fromkeys(["activation", "activation_params", *WINDOW]))
def _fused_conv(
    node: OnnxNode, x: Tensor, w: Tensor, bias: Tensor | None = None, addend: Tensor | None = None
) -> Tensor:
    y = _plus(node.standard("Conv", x, w, bias, **node.attributes(*WINDOW)), addend)
    values = node.get("activation_params", [])
    if node.get("activation") == "Clip":
        low, high = values
        return ops.clip(y, low, high)
    if not node.get("activation"):
        return y
    names = _ACTIVATION_ATTRIBUTES[_activation(node)]
    return node.standard(
        _activation(node), y, **dict(zip(names, values[: len(names)], strict=True))
    )


@imports_from("", "SimplifiedLayerNormalization", axis=-1, epsilon=1e-5, stash_type=1)
def _rms_norm(node: OnnxNode, x: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
    y, inverse = _normalized_by_rms(x, gamma, normalize_axis(node["axis"], x.ndim), node["epsilon"])
    return y, inverse.astype(element_type(node["stash_type"], "its statistics"))


@imports_from(MICROSOFT, "SkipSimplifiedLayerNormalization", epsilon=1e-12)
def _skip_rms_norm(
    node: OnnxNode, x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    total = _plus(_plus(x, bias), skip)
    y, inverse = _normalized_by_rms(total, gamma, x.ndim - 1, node["epsilon"])
    return y, ops.zeros_like(inverse), inverse, total


@imports_from(MICROSOFT, "SkipLayerNormalization", epsilon=1e-12)
def _skip_layer_norm(
    node: OnnxNode,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    total = _plus(_plus(x, bias), skip)
    _, inverse = normalization.Standardize((x.ndim - 1,), node["epsilon"]).apply(total)
    mean = widened(total).mean(-1, keepdims=True)
    return _layer_norm(node, total, gamma, beta), mean, widened(inverse), total


@imports_from(MICROSOFT, "EmbedLayerNormalization", epsilon=1e-12, mask_index_type=None)
def _embed(
    node: OnnxNode,
    tokens: Tensor,
    segments: Tensor | None = None,
    of_tokens: Tensor | None = None,
    of_positions: Tensor | None = None,
    of_segments: Tensor | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`mask_index_type` only says whether the node has the second output, the rows' lengths."""
    if of_tokens is None or of_positions is None or gamma is None or beta is None:
        raise ValueError("it lacks a table of embeddings, gamma or beta")
    if positions is None:
        placed = slice_axis(of_positions, 0, 0, tokens.shape[1])
    else:
        placed = ops.take(of_positions, positions, 0)
    total = _plus(ops.take(of_tokens, tokens, 0), placed)
    if segments is not None and of_segments is not None:
        total = _plus(total, ops.take(of_segments, segments, 0))
    lengths = (
        ops.zeros(tokens.shape[:1], INT32)
        if mask is None
        else ops.equal(mask, 1).astype(INT32).sum(1)
    )
    return _layer_norm(node, total, gamma, beta), lengths, total


@imports_from(MICROSOFT, "QEmbedLayerNormalization", epsilon=1e-12)
def _quantized_embed(node: OnnxNode, *operands: Any) -> tuple[Tensor, ...]:
    ids, tables, mask = operands[:2], operands[2:7], operands[7]
    triples = zip(tables, operands[8:13], operands[13:], strict=True)
    floats = [None if triple[0] is None else to_floats(*triple) for triple in triples]
    return _embed(node, *ids, *floats, mask=mask)[:2]  # type: ignore[misc]


def _activation(node: OnnxNode) -> str:
    if (name := node["activation"]) not in _ACTIVATION_ATTRIBUTES:
        raise UntranslatableError(f"gradir has no rule for its activation {name!r}")
    return str(name)


def _plus(x: Tensor, term: Tensor | None) -> Tensor:
    """The sum has the shape of `x`."""
    return x if term is None else _fitted(x, term) + stretch_like(term, _fitted(x, term).shape)


def _fitted(x: Tensor, other: Tensor) -> Tensor:
    """`x` with the fixed sizes of `other` in the place of its own named ones."""
    sizes = enumerate(other.shape, x.ndim - other.ndim)
    return assume_sizes(x, {axis: n for axis, n in sizes if isinstance(n, int) and n != 1})


def _layer_norm(node: OnnxNode, x: Tensor, gamma: Tensor, beta: Tensor | None) -> Tensor:
    return normalization.layer_norm(_fitted(x, gamma), [-1], gamma, beta, node["epsilon"])


def _normalized_by_rms(
    x: Tensor, gamma: Tensor, axis: int, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The result, in the type of `gamma`, and the inverse of the root mean square."""
    wide = widened(_fitted(x, gamma))
    inverse = 1 / ops.sqrt(ops.square(wide).mean(range(axis, x.ndim), keepdims=True) + epsilon)
    return (wide * inverse).astype(gamma.dtype) * gamma, inverse
