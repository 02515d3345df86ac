"""Fine-tune a model on data, and write it with the tuned weights and its own interface.

A checkpoint is kept beside OUT. Under mpiexec, the ranks share each batch.
"""

from __future__ import annotations

import hashlib
import time
import warnings
from argparse import ArgumentParser, Namespace
from typing import Any

import gradir as gr
from gradir.onnx.loading import ModelFile
from gradir.ops.random import COUNTER, SEED
from gradir.passes.pipeline import fix_sizes
from gradir.runtime import ShardedSession, train
from gradir.runtime.batches import Batch, fixed_batch_size
from gradir.runtime.ranks import Ranks
from gradir.tools.commands import data, flags, step
from gradir.tools.commands.objective import with_loss
from gradir.tools.commands.printing import say
from gradir.tools.commands.writing import require_model_output, require_output, write_model

# Most errors strike every rank. Rank 0 then ends the job before the others repeat its message.
_SECONDS_FOR_FIRST_RANK = 5


def configure(parser: ArgumentParser) -> None:
    flags.add_model(parser)
    flags.add_output(parser, "the tuned model to write")
    data.add_data(parser, required=True)
    help = "held-out data to measure after each epoch (default: arrays named like x_val or x_test)"
    flags.add_list(parser, "--validation", metavar=data.METAVAR, help=help)
    step.configure(parser)
    add, count = parser.add_argument, flags.at_least(1)
    add("--epochs", type=count, default=1, metavar="N", help="passes over the data (default: 1)")
    help = "examples in a step, over all ranks (default: 32, or what the model fixes)"
    add("--batch-size", type=count, metavar="N", help=help)
    help = "work through each batch in N parts, to save memory"
    add("--accumulate", type=count, default=1, metavar="N", help=help)
    add("--seed", type=flags.at_least(0), default=0, metavar="N", help="seeds the shuffling")
    add("--resume", action="store_true", help="continue from the checkpoint, if there is one")
    help = "write the checkpoint every N steps (default: by the clock)"
    add("--checkpoint-every", type=count, metavar="N", help=help)
    flags.add_compilation(parser)
    flags.add_threads(parser)


def run(args: Namespace) -> None:
    ranks = Ranks.of_launcher()
    try:
        _train(args, ranks)
    except BaseException:
        ranks.abort_at_exit()
        if not ranks.is_first:
            time.sleep(_SECONDS_FOR_FIRST_RANK)
        raise


def _train(args: Namespace, ranks: Ranks) -> None:
    checkpoint = args.output.parent / f"{args.output.stem}.checkpoint.safetensors"
    source = ModelFile(args.model)
    inputs = [args.model, *data.data_paths([*args.data, *args.validation])]
    require_model_output(args.output, source, inputs)
    require_output(checkpoint, inputs)
    objective = step.load_objective(source, args)
    examples, held_out = _read_data(objective, args)
    graph = step.build(objective, args)
    options: dict[str, Any] = {"threads": args.threads, **flags.compilation(args)}
    session: gr.runtime.Session
    fixed = fixed_batch_size(fix_sizes(objective, options["sizes"]).inputs)
    if ranks.is_first:
        flags.warn_of_idle_forms(args, graph)
        if fixed and args.batch_size and args.accumulate > 1:
            cause = f"the model works through each batch in parts of {fixed} anyway"
            warnings.warn(f"--accumulate has no effect: {cause}", stacklevel=2)
    if ranks.size > 1 or args.accumulate > 1 or 0 < fixed < (args.batch_size or 0):
        session = ShardedSession(graph, ranks.communicator, accumulate=args.accumulate, **options)
    else:
        session = gr.compile(graph, **options)
    validation = None
    if held_out:
        inference = with_loss(_for_inference(source), args.loss, args.of, args.class_axis)
        options |= {"device": session.device, "threads": session.settings.threads}
        validation = gr.compile(inference, **options), held_out
    if ranks.is_first:
        say(step.describe(graph))
    train(
        session,
        examples,
        epochs=args.epochs,
        batch_size=args.batch_size,
        seed=args.seed,
        validation=validation,
        checkpoint=checkpoint,
        checkpoint_every=args.checkpoint_every,
        resume=args.resume,
        source=_digest(objective),
    )
    if ranks.is_first:
        write_model(_for_inference(source).with_state(session.state), source, args)


def _digest(model: gr.Graph) -> str:
    """Of its weights, so that a model may be renamed or exported again."""
    digest = hashlib.sha256()
    for name in sorted(model.state.keys() - {SEED, COUNTER}):
        digest.update(model.state[name].tobytes())
    return digest.hexdigest()


def _for_inference(source: ModelFile) -> gr.Graph:
    return source.load(batch_norm="inference", dropout="off")


def _read_data(objective: gr.Graph, args: Namespace) -> tuple[Batch, Batch]:
    """The examples to train on, and those held out, of which there may be none."""
    pool, held_out = data.split_held_out(data.read_data(args.data, objective.inputs))
    if args.validation:
        held_out = data.read_data(args.validation, objective.inputs)
        held_out = data.split_held_out(held_out)[1] or held_out
    return data.match(objective.inputs, pool), held_out and data.match(objective.inputs, held_out)
