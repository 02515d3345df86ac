"""Write one step of training as a model, and beside it the initial state as safetensors.

Each state tensor s is an input s and an output s.next, so any onnxruntime can train it.
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from gradir.onnx.loading import ModelFile
from gradir.tools.commands import adapting, flags, step
from gradir.tools.commands.guesses import say_guesses
from gradir.tools.commands.objective import LOSS
from gradir.tools.commands.printing import print_table, say
from gradir.tools.commands.writing import require_model_output, write_optimized


def configure(parser: ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_output(parser, "the training step to write")
    step.configure(parser)
    flags.add_optimization(parser)


def run(args: Namespace) -> None:
    source = ModelFile(args.model)
    require_model_output(args.output, source)
    model = adapting.adapted(step.load_model(adapting.prepared(source, args), args), args)
    # No token is negative, so such a label can only be meant for an input of labels.
    objective = step.objective(model, args, has_labels=(args.ignore_label or 0) < 0)
    graph = step.build(objective.replace(outputs={LOSS: objective.outputs[LOSS]}), args)
    graph = write_optimized(graph, source, args)
    print_table("inputs, besides the state", [(k, x.type) for k, x in graph.inputs.items()])
    say(step.describe(graph))
    say_guesses(graph)
