"""Run a model on data, and print or save its outputs."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping

import numpy as np

import gradir as gr
from gradir.ir import Array
from gradir.ir.types import type_of_array
from gradir.onnx.loading import ModelFile
from gradir.runtime.arrays import require_array_path, write_arrays
from gradir.runtime.bad_indices import rows_of
from gradir.runtime.batches import count_examples, fixed_batch_size, take_rows
from gradir.tools.commands import flags
from gradir.tools.commands.data import add_data, data_paths, read_feeds
from gradir.tools.commands.printing import print_table, say
from gradir.tools.commands.writing import require_output

_SHOWN_ELEMENTS = 8


def configure(parser: ArgumentParser) -> None:
    flags.add_model(parser)
    add_data(parser)
    flags.add_output(parser, "a .npz, .npy or .safetensors file for the outputs", required=False)
    help = "run N examples at a time (default: all, or as many as the model fixes)"
    parser.add_argument("--batch-size", type=flags.at_least(1), metavar="N", help=help)
    flags.add_compilation(parser)
    flags.add_threads(parser)


def run(args: Namespace) -> None:
    source = ModelFile(args.model)
    graph = source.load()
    if args.output:
        require_output(args.output, [*source.paths, *data_paths(args.data)])
        require_array_path(args.output, len(graph.outputs))
    session = gr.compile(graph, threads=args.threads, **flags.compilation(args))
    feeds = read_feeds(graph, args)
    with rows_of(feeds, "the data"):
        outputs = _run_in_batches(session, feeds, args.batch_size)
    title = "outputs" if args.data or not graph.inputs else "outputs, for random inputs"
    print_table(title, [(name, type_of_array(y), _summary(y)) for name, y in outputs.items()])
    if args.output:
        write_arrays(args.output, outputs)
        say(f"wrote {args.output}")


def _run_in_batches(
    session: gr.runtime.Session, feeds: Mapping[str, Array], size: int | None
) -> dict[str, Array]:
    graph = session.graph
    size, fixed = size or fixed_batch_size(graph.inputs), fixed_batch_size(graph.inputs)
    fit_already = all(feeds[k].shape[:1] == x.shape[:1] for k, x in graph.inputs.items())
    if not size or fit_already or not _is_batched(graph, needed=size != fixed):
        return session.run(feeds)
    examples = count_examples(feeds)
    # A model whose batch size is fixed has its last batch filled up with the first examples.
    order = np.arange(-(-examples // size) * size if fixed else examples) % max(examples, 1)
    starts = range(0, max(examples, 1), size)
    parts = [session.run(take_rows(feeds, order[start : start + size])) for start in starts]
    return {k: np.concatenate([part[k] for part in parts])[:examples] for k in graph.outputs}


def _is_batched(graph: gr.Graph, *, needed: bool) -> bool:
    """Whether all inputs and outputs have the same first axis."""
    tensors = [*(x for x in graph.inputs.values() if x.ndim), *graph.outputs.values()]
    odd = [
        tensor for tensor in tensors if not tensor.ndim or tensor.shape[0] != tensors[0].shape[0]
    ]
    if odd and needed:
        raise gr.OptionError(
            f"cannot run in batches: {odd[0].describe()} has no row for each example"
        )
    return not odd


def _summary(array: Array) -> str:
    if array.size <= _SHOWN_ELEMENTS:
        return " ".join(f"{x:.6g}" if array.dtype.kind == "f" else str(x) for x in array.flat)
    with np.errstate(all="ignore"):
        return f"from {array.min():.4g} to {array.max():.4g}, mean {array.mean(dtype=float):.4g}"
