"""Rewrite a model to run faster, with the same inputs, outputs and values."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

import gradir as gr
from gradir.onnx.loading import ModelFile
from gradir.tools.commands import flags
from gradir.tools.commands.printing import say
from gradir.tools.commands.writing import require_model_output, write_optimized


def configure(parser: ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_output(parser, "the model to write")
    flags.add_optimization(parser)


def run(args: Namespace) -> None:
    source = ModelFile(args.model)
    require_model_output(args.output, source)
    report = gr.Report()
    write_optimized(source.load(dropout="stateless"), source, args, report)
    say(str(report))
