"""Draw a model as one offline HTML page, or as SVG or DOT.

The page has blocks that open and close, links each gradient to its forward node, and steps through
the optimiser's passes. It holds no weights and makes no network request.
"""

from __future__ import annotations

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path

from gradir.tools.commands import data, flags
from gradir.tools.commands.printing import say
from gradir.tools.commands.writing import require_output
from gradir.tools.viewer.subjects import open_subject
from gradir.tools.viewer.views import view_subjects


def configure(parser: ArgumentParser) -> None:
    flags.add_model(parser)
    help = "an .html, .svg or .dot file (default: MODEL's name with .html, in this folder)"
    flags.add_output(parser, help, required=False)
    help = "show what changed from MODEL to this file"
    parser.add_argument("--diff", type=Path, metavar="OTHER", help=help)
    help = "run on these arrays, and show each node's time, live memory and values"
    flags.add_list(parser, "--inputs", metavar=data.METAVAR, help=help)
    help = "step through the optimiser's passes (default: for graphs of up to 5,000 nodes)"
    parser.add_argument("--passes", action=BooleanOptionalAction, help=help)
    help = "show the file's own ONNX nodes, without importing it"
    parser.add_argument("--raw", action="store_true", help=help)
    flags.add_compilation(parser)


def run(args: Namespace) -> None:
    flags.require_defaults(args, ["kernels"], unless="inputs")
    output = args.output or Path(f"{args.model.stem}.html")
    others = [args.diff] if args.diff else []
    require_output(output, [args.model, *others, *data.data_paths(args.inputs)])
    subject = open_subject(args.model, raw=args.raw)
    other = open_subject(args.diff, raw=args.raw) if args.diff else None
    feeds, options = None, flags.optimization(args)
    if args.inputs:
        inputs = subject.require_graph("run").inputs
        feeds = data.match(inputs, data.read_data(args.inputs, inputs))
        options = flags.compilation(args)
    view_subjects(subject, other, output, feeds, args.passes, options)
    for note in subject.notes + (other.notes if other else []):
        say(note)
    say(f"wrote {output}")
