"""Fine-tune a model on data, and write the tuned weights back into its own nodes.

A checkpoint is kept beside OUT. Under mpiexec, the ranks share each batch.
"""

from __future__ import annotations

import hashlib
import time
import warnings
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import gradir as gr
from gradir.ir import Array, Graph
from gradir.ir.arrays import blocks
from gradir.ir.errors import FileError
from gradir.onnx.conventions import WEIGHT_RULES
from gradir.onnx.loading import ModelFile
from gradir.ops.random import COUNTER, SEED
from gradir.passes.pipeline import fix_sizes
from gradir.runtime import Metric, Session, ShardedSession, train
from gradir.runtime.batches import fixed_batch_size
from gradir.runtime.checkpoints import Checkpoint
from gradir.runtime.epochs import DEFAULT_BATCH_SIZE
from gradir.runtime.ranks import Ranks
from gradir.runtime.resuming import weight_rules
from gradir.tools.commands import adapting, flags, monitoring, results, step, training_data
from gradir.tools.commands.data import data_paths
from gradir.tools.commands.examples import Examples
from gradir.tools.commands.guesses import say_guesses
from gradir.tools.commands.objective import NEXT_TOKEN
from gradir.tools.commands.printing import say

# Most errors strike every rank. Rank 0 then ends the job before the others repeat its message.
_SECONDS_FOR_FIRST_RANK = 5


def configure(parser: ArgumentParser) -> None:
    flags.add_model(parser)
    results.configure(parser)
    training_data.configure(parser)
    step.configure(parser)
    add, count = parser.add_argument, flags.at_least(1)
    add("--epochs", type=count, default=1, metavar="N", help="passes over the data (default: 1)")
    help = "examples in a step, over all ranks (default: 32, 8 for next-token on text, or what the "
    add("--batch-size", type=count, metavar="N", help=help + "model fixes)")
    help = "work through each batch in N parts, to save memory"
    add("--accumulate", type=count, default=1, metavar="N", help=help)
    add("--resume", action="store_true", help="continue from the checkpoint, if there is one")
    help = "write the checkpoint every N steps (default: by the clock)"
    add("--checkpoint-every", type=count, metavar="N", help=help)
    monitoring.configure(parser)
    flags.add_compilation(parser)
    flags.add_threads(parser)


def run(args: Namespace) -> None:
    ranks = Ranks.of_launcher()
    try:
        _tune(args, ranks)
    except BaseException:
        ranks.abort_at_exit()
        if not ranks.is_first:
            time.sleep(_SECONDS_FOR_FIRST_RANK)
        raise


def _tune(args: Namespace, ranks: Ranks) -> None:
    checkpoint = results.checkpoint_path(args)
    rules = weight_rules(checkpoint) if args.resume else WEIGHT_RULES
    if args.resume:
        _require_same_adapters(checkpoint, args)
    source = ModelFile(args.model, weight_rules=rules)
    results.require_paths(source, data_paths([*args.data, *args.validation]), args)
    source = adapting.prepared(source, args)
    original = step.load_model(source, args)
    model = inference = adapting.adapted(original, args)
    if original.updates:  # it drops activations, or normalises by the batch
        inference = adapting.adapted(source.load(batch_norm="inference", dropout="off"), args)
    objective = step.objective(model, args, has_labels=True)
    classes = results.known_classes(source, model, args)
    results.rehearse_adapter(inference, args)
    with warnings.catch_warnings(action=None if ranks.is_first else "ignore"):
        examples = training_data.read(fix_sizes(objective, dict(args.size)), classes, args)
    tuned = _train(objective, inference, examples, _digest(original), ranks, args)
    if ranks.is_first:
        results.write(inference.with_state(tuned), source, examples.classes, args)


def _train(
    objective: Graph,
    inference: Graph,
    examples: Examples,
    digest: str,
    ranks: Ranks,
    args: Namespace,
) -> dict[str, Array]:
    """The state of `inference` that has changed. The sessions' memory is free afterwards."""
    options: dict[str, Any] = {"threads": args.threads, **flags.compilation(args)}
    fixed = fixed_batch_size(fix_sizes(objective, options["sizes"]).inputs)
    shards = ranks.size * args.accumulate
    batch_size = args.batch_size or fixed * shards or examples.batch_size or DEFAULT_BATCH_SIZE
    used = len(examples) - len(examples) % (fixed or 1)
    graph = step.build(objective, args, args.epochs * -(-used // batch_size))
    monitors = monitoring.options(graph, bool(examples.held_out), args)
    if ranks.is_first:
        flags.warn_of_idle_forms(args, graph)
        if fixed and args.batch_size and args.accumulate > 1:
            cause = f"the model works through each batch in parts of {fixed} anyway"
            warnings.warn(f"--accumulate has no effect: {cause}", stacklevel=2)
    session: Session
    if shards > 1 or 0 < fixed < batch_size:
        session = ShardedSession(graph, ranks.communicator, accumulate=args.accumulate, **options)
    else:
        session = gr.compile(graph, **options)
    validation = None
    if examples.held_out:
        options |= {"device": session.device, "threads": session.settings.threads}
        measured = step.objective(inference, args, has_labels=True)
        validation = gr.compile(measured, **options), examples.held_out
    if ranks.is_first:
        say("\n".join([*examples.describe(), step.describe(graph)]))
        say_guesses(graph)
    train(
        session,
        examples.training,
        epochs=args.epochs,
        batch_size=batch_size,
        seed=args.seed,
        validation=validation,
        metrics={"perplexity": Metric.perplexity()} if args.loss == NEXT_TOKEN else None,
        checkpoint=results.checkpoint_path(args),
        checkpoint_every=args.checkpoint_every,
        resume=args.resume,
        source=f"{digest} {adapting.lora_flags(args)}".rstrip(),
        save_frozen=False,
        **monitors,
    )
    state = session._views()
    return {name: state[name] for name in graph.updates if name in inference.variables}


def _require_same_adapters(checkpoint: Path, args: Namespace) -> None:
    """Their scale is no part of the state, so the checkpoint's source states it."""
    run = Checkpoint.read(checkpoint).run if checkpoint.exists() else {}
    before, now = run.get("source", "").partition(" ")[2], adapting.lora_flags(args)
    if before.startswith("--lora") and before != now:
        cause = f"{checkpoint} is of a run with {before}"
        raise FileError(cause, hint="resume with those flags, or choose another path")


def _digest(model: Graph) -> str:
    """Of its weights, so that a model may be renamed or exported again."""
    digest = hashlib.sha256()
    for name in sorted(model.state.keys() - {SEED, COUNTER}):
        for block in blocks(model.state[name]):
            digest.update(block.view("uint8").data)
    return digest.hexdigest()
