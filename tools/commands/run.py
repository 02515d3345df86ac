"""Run a model on data, and print or save its outputs."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

import numpy as np

import gradir as gr
from gradir.ir import Array
from gradir.ir.types import type_of_array
from gradir.runtime.arrays import require_array_path, write_arrays
from gradir.tools.commands import flags
from gradir.tools.commands.data import add_data, data_paths, read_feeds
from gradir.tools.commands.printing import print_table, say
from gradir.tools.commands.writing import model_files, require_output

_SHOWN_ELEMENTS = 8


def configure(parser: ArgumentParser) -> None:
    flags.add_model(parser)
    add_data(parser, required=False)
    flags.add_output(parser, "a .npz, .npy or .safetensors file for the outputs", required=False)
    flags.add_optimization(parser)
    flags.add_threads(parser)


def run(args: Namespace) -> None:
    graph = gr.load(args.model)
    if args.output:
        require_output(args.output, [*model_files(args.model), *data_paths(args.data)])
        require_array_path(args.output, len(graph.outputs))
    session = gr.compile(graph, threads=args.threads, **flags.optimization(args))
    outputs = session.run(read_feeds(graph, args))
    title = "outputs" if args.data or not graph.inputs else "outputs, for random inputs"
    print_table(title, [(name, type_of_array(y), _summary(y)) for name, y in outputs.items()])
    if args.output:
        write_arrays(args.output, outputs)
        say(f"wrote {args.output}")


def _summary(array: Array) -> str:
    if array.size <= _SHOWN_ELEMENTS:
        return " ".join(f"{x:.6g}" if array.dtype.kind == "f" else str(x) for x in array.flat)
    with np.errstate(all="ignore"):
        return f"from {array.min():.4g} to {array.max():.4g}, mean {array.mean(dtype=float):.4g}"
