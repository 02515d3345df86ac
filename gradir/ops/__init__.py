"""The ops, a file for each family, and NumPy-style functions over them."""

from gradir.ops import (
    activation,
    batched_control,
    batched_convolution,
    blocking,
    calling,
    convolution,
    fence,
    nonlinear,
    normalization,
    pooling,
    random,
    replacing,
    resampling,
)
from gradir.ops.accumulation import cumsum, prod
from gradir.ops.arithmetic import (
    abs,
    add,
    ceil,
    clip,
    divide,
    floor,
    floor_divide,
    maximum,
    minimum,
    mod,
    multiply,
    negative,
    power,
    round,
    sign,
    square,
    subtract,
)
from gradir.ops.branching import cond
from gradir.ops.contraction import einsum
from gradir.ops.creation import (
    arange,
    as_operands,
    as_tensor,
    constant,
    input,
    parameter,
    scalar_value,
    state,
)
from gradir.ops.effects import assign, check
from gradir.ops.elementwise import (
    cast,
    equal,
    greater,
    greater_equal,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    not_equal,
    stop_gradient,
    where,
)
from gradir.ops.gather import take, take_along_axis
from gradir.ops.indexing import getitem
from gradir.ops.looping import scan
from gradir.ops.mapping import vmap
from gradir.ops.products import matmul
from gradir.ops.reduction import all, any, argmax, argmin, max, mean, min, sum, sum_to
from gradir.ops.scatter import scatter_add
from gradir.ops.shape import (
    broadcast_to,
    expand_dims,
    full,
    moveaxis,
    ones,
    ones_like,
    reshape,
    squeeze,
    swapaxes,
    transpose,
    zeros,
    zeros_like,
)
from gradir.ops.slicing import concatenate, flip, pad, split, stack
from gradir.ops.sorting import argsort, sort, top_k
from gradir.ops.statistics import logsumexp, norm, std, var
from gradir.ops.transcendental import cos, erf, exp, log, sigmoid, sin, sqrt, tanh
from gradir.ops.trigonometry import (
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctan2,
    arctanh,
    cosh,
    sinh,
    tan,
)
from gradir.ops.while_loops import while_loop
