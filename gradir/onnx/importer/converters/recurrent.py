"""RNN, GRU and LSTM, as a scan over the steps. The inputs are projected before it, all at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gradir import ops
from gradir.ir import Tensor
from gradir.onnx.importer.matching import assume_sizes
from gradir.onnx.importer.node import OnnxNode
from gradir.onnx.importer.table import imports
from gradir.ops import nonlinear
from gradir.ops.activation import Relu
from gradir.ops.products import MatMul

Activation = Callable[[Tensor], Tensor]
State = list[Tensor]

# Each function, and the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (Relu(), ()),
    "tanh": (ops.tanh, ()),
    "sigmoid": (ops.sigmoid, ()),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "leakyrelu": (nonlinear.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: ops.where(x > alpha, x, 0), (1.0,)),
    "scaledtanh": (lambda x, alpha, beta: ops.tanh(x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: ops.clip(x * alpha + beta, 0, 1), (0.2, 0.5)),
    "elu": (nonlinear.elu, (1.0,)),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (nonlinear.softplus, ()),
}


@dataclass(frozen=True)
class _Cell:
    """One direction's recurrence. Each method takes the step's projected input and the state."""

    node: OnnxNode
    weights: Tensor
    bias: Tensor
    peepholes: Tensor | None
    activations: Sequence[Activation]

    def rnn(self, x: Tensor, h: Tensor) -> State:
        return [self._activate(0, x + self._project(h, slice(None)))]

    def gru(self, x: Tensor, h: Tensor) -> State:
        gates, new = slice(2 * h.shape[1]), slice(2 * h.shape[1], None)
        update, reset = ops.split(self._activate(0, x[:, gates] + self._project(h, gates)), 2, 1)
        if self.node["linear_before_reset"]:
            recurrent = reset * self._project(h, new)
        else:
            recurrent = self._project(reset * h, new)
        candidate = self._activate(1, x[:, new] + recurrent)
        return [candidate + update * (h - candidate)]

    def lstm(self, x: Tensor, h: Tensor, c: Tensor) -> State:
        def gate(total: Tensor, index: int, cell: Tensor) -> Tensor:
            if self.peepholes is not None:
                total = total + cell * ops.split(self.peepholes, 3)[index]
            return self._activate(0, total)

        write, read, keep, candidate = ops.split(x + self._project(h, slice(None)), 4, 1)
        write = gate(write, 0, c)
        keep = 1 - write if self.node["input_forget"] else gate(keep, 2, c)
        c = keep * c + write * self._activate(1, candidate)
        return [gate(read, 1, c) * self.activations[2](c), c]

    def _project(self, h: Tensor, rows: slice) -> Tensor:
        return MatMul(transpose_b=True)(h, self.weights[rows]) + self.bias[rows]

    def _activate(self, index: int, x: Tensor) -> Tensor:
        limit = self.node.get("clip")
        return self.activations[index](x if limit is None else ops.clip(x, -limit, limit))


# The step, the default activations, and how many tensors the state has.
_KINDS: dict[str, tuple[Callable[..., State], list[str], int]] = {
    "RNN": (_Cell.rnn, ["Tanh"], 1),
    "GRU": (_Cell.gru, ["Sigmoid", "Tanh"], 1),
    "LSTM": (_Cell.lstm, ["Sigmoid", "Tanh", "Tanh"], 2),
}


@imports(*_KINDS)
def _recurrent(
    node: OnnxNode,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
) -> tuple[Tensor, ...]:
    advance, defaults, count = _KINDS[node.op_type]
    order = (1, 0, 2) if node.get("layout") else (0, 1, 2)
    x = assume_sizes(x.transpose(order), {2: w.shape[2]})
    steps, batch, _ = x.shape
    reversals = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    directions = reversals[node["direction"]]
    shape = (len(directions), batch, r.shape[2])
    firsts = [
        ops.zeros(shape, x.dtype) if state is None else state.transpose(order).reshape(shape)
        for state in (h, c)[:count]
    ]
    biases = ops.zeros((len(directions), 2 * w.shape[1]), x.dtype) if bias is None else bias
    activations = _activations(node, defaults * len(directions))
    running = None
    if lengths is not None:
        running = ops.arange(steps)[:, None, None] < lengths.astype("int64").reshape(batch, 1)

    def run(index: int) -> tuple[Tensor, ...]:
        input_bias, state_bias = ops.split(biases[index], 2)
        peeping = None if peepholes is None else peepholes[index]
        cell = _Cell(node, r[index], state_bias, peeping, activations[index * len(defaults) :])

        def step(state: State, given: tuple[Tensor, Tensor | None]) -> tuple[State, Tensor]:
            projected, is_running = given
            new = advance(cell, projected, *state)
            if is_running is None:
                return new, new[0]
            kept = [ops.where(is_running, *pair) for pair in zip(new, state, strict=True)]
            return kept, ops.where(is_running, new[0], 0)

        projected = MatMul(transpose_b=True)(x, w[index]) + input_bias
        first = [state[index] for state in firsts]
        last, ys = ops.scan(step, first, (projected, running), reverse=directions[index])
        if running is not None:  # as in onnxruntime, an empty sequence ends in zeros
            last = [ops.where(running[0], state, 0) for state in last]
        return ys, *last

    ys, *lasts = zip(*map(run, range(len(directions))), strict=True)
    y = ops.stack(ys, 1)
    y = y.transpose(2, 0, 1, 3) if node.get("layout") else y
    return y, *(ops.stack(states).transpose(order) for states in lasts)


def _activations(node: OnnxNode, defaults: list[str]) -> list[Activation]:
    """The lists of alphas and betas have entries only for the functions that take them."""
    settings = [iter(node.get(f"activation_{name}", [])) for name in ("alpha", "beta")]

    def configured(name: str) -> Activation:
        function, usual = _ACTIVATIONS[name.lower()]
        values = [next(given, value) for given, value in zip(settings, usual, strict=False)]
        return lambda x: function(x, *values)

    return [configured(name) for name in node.get("activations") or defaults]
