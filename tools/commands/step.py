"""The flags that `train-step` and `train` share, and the training step that they describe."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial

import gradir as gr
from gradir import optim
from gradir.finetune.lora import was_frozen
from gradir.ir.caches import without_caches
from gradir.onnx.importer.model import BATCH_NORM_MODES
from gradir.onnx.loading import ModelFile
from gradir.passes.training import is_training_step
from gradir.tools.commands import adapting, flags, schedule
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
    help = "cross-entropy (adds the input labels), mse (adds target), next-token (for a language "
    help += "model), or a scalar of the model"
    add("--loss", required=True, metavar="cross-entropy|mse|next-token|NAME", help=help)
    add("--of", metavar="NAME", help="the prediction for the loss (default: the only float output)")
    help = "for cross-entropy, the axis of the classes; required above rank 2"
    add("--class-axis", type=int, metavar="AXIS", help=help)
    help = "a label, target or token that counts neither in the loss nor in the accuracy"
    add("--ignore-label", type=int, metavar="N", help=help)
    add("--optimizer", required=True, choices=_OPTIMIZERS, help="momentum is SGD with 0.9")
    schedule.configure(parser)
    add("--weight-decay", type=float, metavar="RATE", help="default: 0, or 0.01 for adamw")
    help = "scale the gradients down to at most this norm"
    add("--clip-norm", type=flags.positive, metavar="NORM", help=help)
    flags.add_list(parser, "--freeze", metavar="GLOB", help="parameters to leave as they are")
    help = "train only these parameters (default: all); with --lora, these as well"
    flags.add_list(parser, "--trainable", metavar="GLOB", help=help)
    help = "use each batch's statistics, or the stored ones (default: as the file says)"
    add("--batch-norm", choices=BATCH_NORM_MODES, default="file", help=help)
    help = "seeds new weights and the shuffling"
    add("--seed", type=flags.at_least(0), default=0, metavar="N", help=help)
    flags.add_memory(parser)
    flags.add_precision(parser)
    adapting.configure(parser)


def load_model(source: ModelFile, args: Namespace) -> gr.Graph:
    """The file's model as it is trained, before any new head or adapter."""
    model = source.load(batch_norm=args.batch_norm, update_statistics=True)
    source.warn_of_idle_mode(args.batch_norm)
    if is_training_step(model):
        hint = "give the model that it was made from"
        raise gr.GraphError(f"{args.model} is already a training step", hint=hint)
    if not (model.parameters or args.head or args.lora or args.trainable):
        hint = "quantised weights are tuned with --lora"
        raise gr.GraphError(f"{args.model} has no float weights to train", hint=hint)
    return model


def objective(model: gr.Graph, args: Namespace, *, has_labels: bool) -> gr.Graph:
    """`model` with its loss. `has_labels` is as for `with_loss`."""
    return with_loss(
        without_caches(model),
        args.loss,
        args.of,
        args.class_axis,
        ignore_label=args.ignore_label,
        has_labels=has_labels,
    )


def build(objective: gr.Graph, args: Namespace, steps: int | None = None) -> gr.Graph:
    """`steps` is the length of the run, if it is known."""
    decay = {} if args.weight_decay is None else {"weight_decay": args.weight_decay}
    rate = schedule.learning_rate(args, steps)
    return gr.training_step(
        objective,
        _OPTIMIZERS[args.optimizer](rate, clip_norm=args.clip_norm, **decay),
        LOSS,
        trainable=None if args.lora else args.trainable or None,  # LoRA has taken it
        frozen=args.freeze,
        precision=args.precision,
        loss_scale=args.loss_scale,
        memory=args.memory,
    )


def describe(step: gr.Graph) -> str:
    frozen = [
        k for k, state in step.variables.items() if was_frozen(state) and k not in step.updates
    ]
    sizes = {name: step.state[name].size for name in [*step.parameters, *frozen]}
    trained = [size for name, size in sizes.items() if name in step.updates]
    return (
        f"trains {len(trained)} of {len(sizes)} parameters "
        f"({with_prefix(sum(trained))} of {with_prefix(sum(sizes.values()))} numbers)"
    )
