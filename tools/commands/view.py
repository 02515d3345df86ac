"""Draw a model as one offline HTML page, or as SVG or DOT.

The page opens on the model's layers, links each gradient to its forward node, and has tabs for the
optimiser's passes and the plan. It holds no weights and makes no network request.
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
    help = "show what changed from MODEL to this file, and whether its meaning did"
    parser.add_argument("--diff", type=Path, metavar="OTHER", help=help)
    help = "run on these arrays, and show each node's time, live memory and values"
    flags.add_list(parser, "--inputs", metavar=data.METAVAR, help=help)
    help = "show the optimiser's passes and the plan (default: for graphs of up to 5,000 nodes)"
    parser.add_argument("--passes", action=BooleanOptionalAction, help=help)
    help = "show only the file's own ONNX nodes"
    parser.add_argument("--raw", action="store_true", help=help)
    flags.add_compilation(parser)


def run(args: Namespace) -> None:
    output = args.output or Path(f"{args.model.stem}.html")
    others = [args.diff] if args.diff else []
    require_output(output, [args.model, *others, *data.data_paths(args.inputs)])
    subject = open_subject(args.model, raw=args.raw)
    other = open_subject(args.diff, raw=args.raw) if args.diff else None
    feeds = None
    if args.inputs:
        inputs = subject.require_graph("run").inputs
        feeds = data.match(inputs, data.read_data(args.inputs, inputs))
    view = view_subjects(subject, other, output, feeds, args.passes, flags.compilation(args))
    for remark in view._remarks:
        say(remark)
    say(f"wrote {output}")
