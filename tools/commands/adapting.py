"""The flags that change a model before it is trained: a free batch size, a new head, and LoRA."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from gradir import finetune
from gradir.finetune.batching import with_dynamic_batch
from gradir.ir import Graph
from gradir.onnx.loading import ModelFile
from gradir.tools.commands import flags


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("changes to the model").add_argument
    add("--dynamic-batch", action="store_true", help="free a batch size that the export fixed")
    help = "replace the last layer by a new one with this many outputs"
    add("--head", type=flags.at_least(1), metavar="CLASSES", help=help)
    help = "train adapters of this rank, and freeze all else but a new head"
    add("--lora", type=flags.at_least(1), metavar="RANK", help=help)
    help = "the weights or modules to adapt (default: all linear layers but the head)"
    add("--lora-targets", nargs="+", action="extend", metavar="GLOB", help=help)
    help = "adapters are scaled by ALPHA / RANK (default: twice the rank)"
    add("--lora-alpha", type=flags.positive, metavar="ALPHA", help=help)


def prepared(source: ModelFile, args: Namespace) -> ModelFile:
    flags.require_flag(args, "lora", by=["lora_targets", "lora_alpha"])
    return with_dynamic_batch(source) if args.dynamic_batch else source


def adapted(model: Graph, args: Namespace) -> Graph:
    """The new weights depend on --seed alone, so every call and every rank gets the same."""
    if args.head:
        output = args.of if args.of in model.outputs else None
        model = finetune.replace_head(model, args.head, output=output, seed=args.seed)
    if args.lora:
        model = finetune.add_lora(
            model,
            args.lora_targets,
            args.lora,
            args.lora_alpha,
            trainable=args.trainable,
            seed=args.seed,
        )
    return model


def lora_flags(args: Namespace) -> str:
    """The flags that give the adapters' rank and scale, with the default spelled out."""
    if not args.lora:
        return ""
    return f"--lora {args.lora} --lora-alpha {args.lora_alpha or 2 * args.lora:g}"
