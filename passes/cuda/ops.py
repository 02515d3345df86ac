"""The ops that only plans for CUDA hold, with their operands in the layouts of its fast kernels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from gradir import ops
from gradir.ir import FLOAT32, Array, Composite, Op, Tensor, TensorType, Trait
from gradir.ops.attention import Attention, AttentionGradient
from gradir.ops.convolution import Convolution
from gradir.ops.gather import ScatterAdd
from gradir.ops.kernel import Kernel
from gradir.ops.products import MatMul
from gradir.ops.slicing import replace_at

if TYPE_CHECKING:
    from gradir.onnx.writer import GraphWriter


class CudnnOp(Kernel, Composite):
    """Base of the ops that cuDNN runs."""


@dataclass(frozen=True)
class CudnnConvolution(CudnnOp):
    """One of the convolution trio, on channels-last images and (O, *kernel, I) filters."""

    convolution: Convolution

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        first = [x.with_shape((x.shape[0], x.shape[-1], *x.shape[1:-1])) for x in (a, b)]
        y: TensorType = self.convolution.infer(*first)
        return y.with_shape((y.shape[0], *y.shape[2:], y.shape[1]))

    def expand(self, a: Tensor, b: Tensor) -> Tensor:
        return channels_last(self.convolution(channels_first(a), channels_first(b)))

    def describe(self) -> str:
        return f"cuDNN {self.convolution.kind}"


@dataclass(frozen=True)
class CudnnAttention(CudnnOp):
    """`Attention` on (batch, length, heads, features). The log-sum-exp and bias keep their axes."""

    scale: float
    causal: bool

    def infer(
        self, q: TensorType, k: TensorType, v: TensorType, *bias: TensorType
    ) -> tuple[TensorType, TensorType]:
        batch, queries, heads, _ = q.shape
        y = q.with_shape((batch, queries, heads, v.shape[-1]))
        return y, TensorType(FLOAT32, (batch, heads, queries, 1))

    def expand(self, q: Tensor, k: Tensor, v: Tensor, *bias: Tensor) -> tuple[Tensor, Tensor]:
        y, log_sums = Attention(self.scale, self.causal).apply(*map(swap_heads, (q, k, v)), *bias)
        return swap_heads(y), log_sums

    def describe(self) -> str:
        return "cuDNN Attention"


@dataclass(frozen=True)
class CudnnAttentionGradient(CudnnOp):
    """`AttentionGradient` by q, k and v, in the layout of `CudnnAttention`."""

    scale: float
    causal: bool

    def infer(self, g: TensorType, *others: TensorType) -> tuple[TensorType, ...]:
        return others[:3]

    def expand(self, *operands: Tensor) -> tuple[Tensor, ...]:
        gradient = AttentionGradient(self.scale, self.causal)
        return tuple(map(swap_heads, gradient.apply(*map(swap_heads, operands[:5]), *operands[5:])))

    def describe(self) -> str:
        return "cuDNN AttentionGradient"


@dataclass(frozen=True)
class FixedPointScatterAdd(Kernel, Composite):
    """`ScatterAdd` with the same bits in every run. A vector of indices names whole slices."""

    axis: int
    size: int

    @property
    def launches(self) -> int:
        return 5

    def infer(self, updates: TensorType, indices: TensorType) -> TensorType:
        return updates.with_shape(replace_at(updates.shape, self.axis, self.size))

    def expand(self, updates: Tensor, indices: Tensor) -> Tensor:
        if indices.ndim == 1:
            indices = indices.reshape(replace_at([1] * updates.ndim, self.axis, indices.size))
        return ScatterAdd(self.axis, self.size)(updates, ops.broadcast_to(indices, updates.shape))


@dataclass(frozen=True)
class TransposedMatMul(Op):
    """A batched `MatMul` as onnxruntime's own op, which reads transposed operands in place."""

    traits = Trait.CONTRACTS
    product: MatMul

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        return self.product.infer(a, b)

    def evaluate(self, a: Array, b: Array) -> Array:
        return self.product.evaluate(a, b)

    def to_onnx(self, emit: GraphWriter, a: str, b: str) -> str:
        flags = {"transA": int(self.product.transpose_a), "transB": int(self.product.transpose_b)}
        result = emit.node("FusedMatMul", a, b, **flags)
        emit.proto.node[-1].domain = "com.microsoft"
        emit.names.opsets["com.microsoft"] = 1
        return result


def channels_last(x: Tensor) -> Tensor:
    return ops.transpose(x, (0, *range(2, x.ndim), 1))


def channels_first(x: Tensor) -> Tensor:
    return ops.transpose(x, (0, x.ndim - 1, *range(1, x.ndim - 1)))


def swap_heads(x: Tensor) -> Tensor:
    """Between (batch, heads, length, features) and (batch, length, heads, features)."""
    return ops.swapaxes(x, 1, 2)
