"""The flags that `train-step` and `train` share, and the training step that they describe."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial

import gradir as gr
from gradir import optim
from gradir.onnx.importer.model import BATCH_NORM_MODES
from gradir.onnx.loading import ModelFile
from gradir.passes.training import is_training_step
from gradir.tools.commands import flags
from gradir.tools.commands.objective import LOSS, with_loss
from gradir.tools.commands.printing import with_prefix

_OPTIMIZERS: dict[str, Callable[..., optim.Optimizer]] = {
    "sgd": optim.SGD,
    "momentum": partial(optim.SGD, momentum=0.9),
    "adam": optim.Adam,
    "adamw": optim.AdamW,
}


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    help = "cross-entropy (adds the input labels), mse (adds target), or a scalar of the model"
    add("--loss", required=True, metavar="cross-entropy|mse|NAME", help=help)
    add("--of", metavar="NAME", help="the prediction for the loss (default: the only float output)")
    help = "for cross-entropy, the axis of the classes; required above rank 2"
    add("--class-axis", type=int, metavar="AXIS", help=help)
    add("--optimizer", required=True, choices=_OPTIMIZERS, help="momentum is SGD with 0.9")
    add("--lr", required=True, type=flags.positive, metavar="RATE", help="the learning rate")
    add("--weight-decay", type=float, metavar="RATE", help="default: 0, or 0.01 for adamw")
    help = "scale the gradients down to at most this norm"
    add("--clip-norm", type=flags.positive, metavar="NORM", help=help)
    flags.add_list(parser, "--freeze", metavar="GLOB", help="parameters to leave as they are")
    help = "train only these parameters (default: all)"
    flags.add_list(parser, "--trainable", metavar="GLOB", help=help)
    help = "use each batch's statistics, or the stored ones (default: as the file says)"
    add("--batch-norm", choices=BATCH_NORM_MODES, default="file", help=help)
    flags.add_memory(parser)
    flags.add_precision(parser)


def load_objective(source: ModelFile, args: Namespace) -> gr.Graph:
    """The model with its loss."""
    model = source.load(batch_norm=args.batch_norm, update_statistics=True)
    source.warn_of_idle_mode(args.batch_norm)
    if is_training_step(model):
        hint = "give the model that it was made from"
        raise gr.GraphError(f"{args.model} is already a training step", hint=hint)
    if not model.parameters:
        raise gr.GraphError(f"{args.model} has no float weights to train")
    return with_loss(model, args.loss, args.of, args.class_axis)


def build(objective: gr.Graph, args: Namespace) -> gr.Graph:
    decay = {} if args.weight_decay is None else {"weight_decay": args.weight_decay}
    return gr.training_step(
        objective,
        _OPTIMIZERS[args.optimizer](args.lr, clip_norm=args.clip_norm, **decay),
        LOSS,
        trainable=args.trainable or None,
        frozen=args.freeze,
        precision=args.precision,
        loss_scale=args.loss_scale,
        memory=args.memory,
    )


def describe(step: gr.Graph) -> str:
    sizes = {name: step.state[name].size for name in step.parameters}
    trained = [size for name, size in sizes.items() if name in step.updates]
    return (
        f"trains {len(trained)} of {len(sizes)} parameters "
        f"({with_prefix(sum(trained))} of {with_prefix(sum(sizes.values()))} numbers)"
    )
