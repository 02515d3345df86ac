"""Describe a model: inputs, outputs, parameters, FLOPs, memory, and what blocks a gradient."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator, Mapping

import gradir as gr
from gradir.autodiff import pull_back
from gradir.autodiff.reverse import seed_for
from gradir.ir.dims import substitute
from gradir.ir.naming import aliases
from gradir.passes import peak_memory, schedule
from gradir.passes.flops import count_flops
from gradir.passes.memory.modes import format_size
from gradir.tools.commands import flags
from gradir.tools.commands.guesses import print_guesses
from gradir.tools.commands.printing import print_table, say, with_prefix
from gradir.tools.commands.sizes import example_sizes

_SHOWN_NAMES = 5
_PLAN_FLAGS = ("device", "atrous", "forms", "kernels")


def configure(parser: ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_sizes(parser)
    view = parser.add_mutually_exclusive_group()
    help = "also list the inner tensors, whose names --wrt and --of take"
    view.add_argument("--tensors", action="store_true", help=help)
    help = "list instead what a session would launch on --device, which need not be present"
    view.add_argument("--plan", action="store_true", help=help)
    flags.add_device(parser)
    flags.add_forms(parser)
    flags.add_kernels(parser)


def run(args: Namespace) -> None:
    flags.require_defaults(args, _PLAN_FLAGS, unless="plan")
    graph = gr.load(args.model)
    if args.plan:
        sizes = example_sizes(graph, dict(args.size), batch=1)
        plan = gr.plan(graph, sizes=sizes, **{name: getattr(args, name) for name in _PLAN_FLAGS})
        summary, *launches = str(plan).splitlines()
        say("\n".join([_at(sizes, summary), *launches]))
    else:
        _describe(graph, dict(args.size), with_inner=args.tensors)


def _describe(graph: gr.Graph, given: Mapping[str, int], *, with_inner: bool) -> None:
    totals = list(_totals(graph, given))
    state = {k: tensor for k, tensor in graph.variables.items() if k not in graph.parameters}
    _print_tensors("inputs", graph.inputs)
    _print_tensors("outputs", graph.outputs)
    _print_tensors("parameters", graph.parameters)
    _print_tensors("other state", state)
    if with_inner:
        outer = {*graph.inputs, *graph.outputs, *graph.variables}
        inner = [(k, t) for k, t in graph.named_tensors.items() if k not in outer and t.inputs]
        print_table("inner tensors", [(name, t.type, t.op.kind) for name, t in inner])
    print_table("totals", totals)
    print_guesses(graph)
    say("gradients")
    for line in _gradient_findings(graph):
        say(f"  {line}")


def _print_tensors(title: str, tensors: Mapping[str, gr.Tensor]) -> None:
    print_table(title, [(name, x.type, _other_names(x)) for name, x in tensors.items()])


def _other_names(tensor: gr.Tensor) -> str:
    return ", ".join(alias for alias in aliases(tensor) if alias != tensor.name)


def _totals(graph: gr.Graph, given: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    kinds = Counter(node.op.kind for node in graph.nodes if node.inputs)
    commonest = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common(_SHOWN_NAMES))
    yield "ops", f"{kinds.total()} ({commonest}{', ...' if len(kinds) > _SHOWN_NAMES else ''})"
    numbers = sum(graph.state[name].size for name in graph.parameters)
    yield "parameters", f"{numbers:,} numbers in {len(graph.parameters)} tensors"
    try:
        sizes = example_sizes(graph, given, batch=1)
    except gr.FeedError as error:  # the rest still tells which sizes there are to give
        yield "FLOPs, memory", f"unknown: {error.cause}; {error.hint}"
        return
    flops = substitute(count_flops(graph.nodes), sizes)
    amount = with_prefix(flops) if isinstance(flops, int) else "depends on the data"
    yield "FLOPs", _at(sizes, amount)
    peak = f"about {format_size(peak_memory(schedule(graph), sizes))} beyond inputs and state"
    yield "peak memory", _at(sizes, peak)


def _at(sizes: Mapping[str, int], figure: str) -> str:
    given = ", ".join(f"{name}={size}" for name, size in sizes.items())
    return f"{figure} at {given}" if given else figure


def _gradient_findings(graph: gr.Graph) -> Iterator[str]:
    sources = {k: x for k, x in {**graph.inputs, **graph.parameters}.items() if x.type.is_float}
    seeds = [(y, seed_for(y)) for y in graph.outputs.values() if y.type.is_float]
    if not seeds or not sources:
        yield f"none: there is no float {'input or parameter' if seeds else 'output'}"
        return
    try:
        found = pull_back(seeds, list(sources.values()))
    except gr.GradientError as error:
        yield from error.cause.splitlines()
        return
    if cut := [name for name, dx in zip(sources, found, strict=True) if dx is None]:
        listed = ", ".join(cut[:_SHOWN_NAMES]) + (", ..." if len(cut) > _SHOWN_NAMES else "")
        yield f"none reaches {len(cut)} of {len(sources)} float inputs and parameters: {listed}"
    else:
        yield "nothing blocks them: they reach every float input and parameter"
