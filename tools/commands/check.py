"""Check a model's gradients against finite differences, and onnxruntime's against float64."""

from __future__ import annotations

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

import gradir as gr
from gradir.ir import Array, evaluate
from gradir.ir.binding import bind, recurrent_states
from gradir.ops.quantization import without_rounding
from gradir.passes.pipeline import fix_sizes
from gradir.runtime.batches import fixed_batch_size, take_rows
from gradir.runtime.reference import in_float64, with_fixed_noise, with_observed_sizes
from gradir.tools.commands import flags
from gradir.tools.commands.data import add_data, read_feeds
from gradir.tools.commands.objective import float_sources, select_sources
from gradir.tools.commands.printing import print_table, say

_SAMPLED_PARAMETERS, _EXAMPLES = 6, 4
_COMPILED_TOLERANCE = 1e-2  # float32 rounding moves a few inputs of a relu across its kink
_NEGLIGIBLE = 1e-3  # of the largest gradient: a bias before a normalisation has only noise
_NEARBY_POINTS, _NUDGE = 2, 1e-2
_RANDOM_HINT = "random inputs may not suit this model: give --data"


def configure(parser: ArgumentParser) -> None:
    flags.add_model(parser)
    help = "the tensors to check by (default: the float inputs, and parameters from all depths)"
    flags.add_list(parser, "--wrt", metavar="NAME", help=help)
    parser.add_argument("--of", metavar="NAME", help="the tensor (default: each float output)")
    help = "the largest relative error against finite differences (default: 1e-4)"
    parser.add_argument("--tolerance", type=flags.positive, metavar="ERROR", help=help)
    add_data(parser)
    flags.add_compilation(parser)


class _Errors(NamedTuple):
    differences: float
    compiled: float
    is_right: bool


def run(args: Namespace) -> None:
    graph = gr.load(args.model)
    feeds = _first_examples(fix_sizes(graph, dict(args.size)), read_feeds(graph, args))
    graph = with_fixed_noise(graph, feeds)
    if (smooth := without_rounding(graph)) is not graph:
        say("the straight-through gradient is checked on the model without its rounding")
        graph = smooth
    names = _checked_names(graph, _result(graph, args.of), args.wrt)
    found, tolerance = _measure(graph, feeds, names, args)
    verdicts = {name: "ok" if errors.is_right else "WRONG" for name, errors in found.items()}
    # On a kink or a tie, a gradient is a convention. A wrong rule is wrong beside it too.
    generator = np.random.default_rng(0)
    for _ in range(_NEARBY_POINTS):
        suspects = [name for name, errors in found.items() if not errors.is_right]
        if args.data:  # a gradient that is not finite on real data would ruin training
            suspects = [name for name in suspects if math.isfinite(found[name].differences)]
        if not suspects:
            break
        weights = _nudged({name: graph.state[name] for name in graph.parameters}, generator)
        again, _ = _measure(graph.with_state(weights), _nudged(feeds, generator), suspects, args)
        for name, errors in again.items():
            if errors.is_right:
                found[name], verdicts[name] = errors, "ok, off a kink or a tie"
    if failed := sum(not errors.is_right for errors in found.values()):
        _require_finite_result(graph, feeds, args)
    rows = [(k, f"{e.differences:.1e}", f"{e.compiled:.1e}", verdicts[k]) for k, e in found.items()]
    print_table("relative errors", [("by", "differences", "onnxruntime", ""), *rows])
    if failed:
        raise gr.GradientError(
            f"{failed} of {len(rows)} gradients are off by more than {tolerance:g} from "
            f"finite differences, or by more than {_COMPILED_TOLERANCE:g} in onnxruntime",
            hint="" if args.data else _RANDOM_HINT,
        )
    say(f"all {len(rows)} gradients are right")


def _result(graph: gr.Graph, of: str | None) -> gr.Tensor:
    ys = [graph.tensor(of)] if of else [y for y in graph.outputs.values() if y.type.is_float]
    if not ys:
        raise gr.GraphError("the model has no float output", hint="name a tensor with --of")
    return ys[0] if len(ys) == 1 else gr.concatenate([y.astype("float32").reshape(-1) for y in ys])


def _measure(
    graph: gr.Graph, feeds: Mapping[str, Array], names: Sequence[str], args: Namespace
) -> tuple[dict[str, _Errors], float]:
    """The errors of the gradients by `names`, and the tolerance for the differences."""
    y, xs = _result(graph, args.of), [graph.tensor(name) for name in names]
    check = gr.check_gradients(
        y, xs, feeds, directions=1, tolerance=args.tolerance, raise_on_failure=False
    )
    compiled = _compiled_errors(graph, y, xs, feeds, args)
    found = {
        name: _Errors(error, drift, error <= check.tolerance and drift <= _COMPILED_TOLERANCE)
        for name, error, drift in zip(names, check.errors.values(), compiled, strict=True)
    }
    return found, check.tolerance


def _nudged(arrays: Mapping[str, Array], generator: np.random.Generator) -> dict[str, Array]:
    """The floats, each moved by a small share of its size. Zeros move too."""
    moved = dict(arrays)
    for name, array in arrays.items():
        if array.dtype.kind == "f":
            shift = generator.uniform(0.5, 1, array.shape) * _NUDGE
            sizes = np.where(np.isfinite(array) & (array != 0), abs(array), 1)
            moved[name] = np.asarray(array + shift * sizes, array.dtype)
    return moved


def _require_finite_result(graph: gr.Graph, feeds: Mapping[str, Array], args: Namespace) -> None:
    result = gr.Graph({"checked result": _result(graph, args.of)}, inputs=graph.inputs.values())
    (values,) = gr.compile(result, device=args.device, kernels="portable").run(feeds).values()
    if not np.isfinite(values).all():
        cause = "the model's own result is not finite on these inputs, so nothing can be checked"
        raise gr.FeedError(cause, hint="" if args.data else _RANDOM_HINT)


def _first_examples(graph: gr.Graph, feeds: dict[str, Array]) -> dict[str, Array]:
    """A whole data set would take hours in float64, and show no more."""
    states = recurrent_states(graph.inputs)
    if len({array.shape[name in states] for name, array in feeds.items() if array.ndim}) > 1:
        return feeds
    return take_rows(feeds, slice(fixed_batch_size(graph.inputs) or _EXAMPLES), states)


def _checked_names(graph: gr.Graph, y: gr.Tensor, patterns: Sequence[str]) -> list[str]:
    if patterns:
        return select_sources(graph, y, patterns)
    reached = set(float_sources(graph, y))
    inputs = [name for name in graph.inputs if name in reached]
    parameters = [name for name in graph.parameters if name in reached]
    if not inputs and not parameters:
        raise gr.GraphError("no float input or parameter leads to the result")
    count = min(len(parameters), _SAMPLED_PARAMETERS)
    return [*inputs, *(parameters[round(i)] for i in np.linspace(0, len(parameters) - 1, count))]


def _compiled_errors(
    model: gr.Graph,
    y: gr.Tensor,
    xs: Sequence[gr.Tensor],
    feeds: Mapping[str, Array],
    args: Namespace,
) -> list[float]:
    """How far the optimised gradients that onnxruntime computes are from the float64 ones."""
    cotangent = gr.sin(gr.arange(y.size).astype("float32")).astype(y.dtype).reshape(y.shape) + 0.5
    found = gr.gradients(y, xs, cotangent, unconnected="zero")
    outputs = {f"gradient {index}": dx for index, dx in enumerate(found)}
    graph = gr.Graph(outputs, inputs=model.inputs.values())
    exact_products = gr.runtime.CudaOptions(tf32=False)
    actual = gr.compile(graph, cuda=exact_products, **flags.compilation(args)).run(feeds)
    expected = evaluate(in_float64(with_observed_sizes(graph, *bind(graph.inputs, feeds))), feeds)
    norms = {name: float(np.linalg.norm(value)) for name, value in expected.items()}
    least = _NEGLIGIBLE * max(filter(math.isfinite, norms.values()), default=0) or 1
    with np.errstate(all="ignore"):
        return [
            float(np.linalg.norm(actual[k] - expected[k])) / max(norms[k], least) for k in outputs
        ]
