"""The intermediate representation: types, nodes, graphs, and the drivers that walk them."""

from gradir.ir.batching import register_batching
from gradir.ir.composite import Composite
from gradir.ir.dims import Dim, DimLike, Shape, Symbolic, as_dim, as_shape, ceil_divide, product
from gradir.ir.effects import Assign, Check
from gradir.ir.emitter import Emitter
from gradir.ir.errors import DTypeError, GraphError, OptionError, ShapeError, require_choice
from gradir.ir.evaluate import evaluate
from gradir.ir.graph import Graph
from gradir.ir.indices import Index, Indices
from gradir.ir.leaves import Constant, Input, Variable
from gradir.ir.op import Op
from gradir.ir.origin import Origin, Role, derived_from, scope
from gradir.ir.registry import Masked, register_gradient, register_zero_gradient
from gradir.ir.rewrite import Rule, rebuild, rewrite, rewrites, transform
from gradir.ir.scalars import Operand, Scalar
from gradir.ir.target import CPU, CUDA, Target
from gradir.ir.tensor import Axes, Node, Tensor, TensorLike
from gradir.ir.traits import INDEX_MAP, Trait
from gradir.ir.traversal import upstream
from gradir.ir.types import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT64,
    Array,
    DType,
    TensorType,
)
