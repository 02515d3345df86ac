"""Write a model that also gives gradients.

The inputs and outputs stay, and an output NAME_grad is added for each --wrt.
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

import gradir as gr
from gradir.onnx.loading import ModelFile
from gradir.tools.commands import flags
from gradir.tools.commands.objective import chosen_output, select_sources
from gradir.tools.commands.printing import print_table
from gradir.tools.commands.writing import require_model_output, write_optimized


def configure(parser: ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_output(parser, "the model to write")
    help = "inputs, weights or inner tensors to differentiate by; globs are allowed"
    flags.add_list(parser, "--wrt", required=True, metavar="NAME", help=help)
    help = "the tensor whose sum is differentiated (default: the only float output)"
    parser.add_argument("--of", metavar="NAME", help=help)
    help = "add an input, named like a gradient of --of, that weights the sum"
    parser.add_argument("--cotangent", action="store_true", help=help)
    parser.add_argument("--suffix", default="_grad", help="ends the added names (default: _grad)")
    flags.add_precision(parser)
    flags.add_optimization(parser)


def run(args: Namespace) -> None:
    source = ModelFile(args.model)
    require_model_output(args.output, source)
    model = source.load(dropout="stateless")
    of = chosen_output(model, args.of)
    graph = gr.passes.differentiate(
        model,
        of,
        select_sources(model, model.tensor(of), args.wrt),
        cotangent=args.cotangent,
        suffix=args.suffix,
        precision=args.precision,
        loss_scale=args.loss_scale,
    )
    graph = write_optimized(graph, source, args)
    print_table(
        "added inputs", [(k, x.type) for k, x in graph.inputs.items() if k not in model.inputs]
    )
    print_table(
        "added outputs", [(k, y.type) for k, y in graph.outputs.items() if k not in model.outputs]
    )
