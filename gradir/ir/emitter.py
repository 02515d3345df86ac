"""What an op's ONNX lowering may ask of the exporter. Values are ONNX names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from numpy.typing import ArrayLike, DTypeLike

from gradir.ir.dims import Dim
from gradir.ir.types import TensorType

if TYPE_CHECKING:
    from gradir.ir.graph import Graph
    from gradir.ir.tensor import Tensor


class Emitter(Protocol):
    """What `Op.to_onnx` writes its nodes into. Values are ONNX names."""

    def node(self, op_type: str, /, *inputs: str, **attributes: Any) -> str:
        """Append a standard node with one output. A NumPy dtype may stand for ONNX's code."""

    def multi_node(
        self, op_type: str, count: int, /, *inputs: str, **attributes: Any
    ) -> tuple[str, ...]:
        """Append a standard node with `count` outputs."""

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> str:
        """A constant of the graph."""

    def sizes(self, dims: Iterable[Dim]) -> str:
        """An int64 vector: a constant if possible, else computed from the inputs' shapes."""

    def type_of(self, operand: str) -> TensorType:
        """The type of an operand of the op that is being lowered."""

    def inline(self, build: Callable[..., Tensor], *operands: str) -> str:
        """Lower the nodes that `build` makes from tensors standing for `operands`."""

    def multi_inline(
        self, build: Callable[..., Sequence[Tensor]], *operands: str
    ) -> tuple[str, ...]:
        """`inline` for a function with several results."""

    def body(self, graph: Graph, captures: Sequence[str]) -> Any:
        """A body as a graph attribute. Its last inputs are bound to the outer `captures`."""
