"""What `train` writes: the tuned model with its class names, a checkpoint, and the adapter."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from gradir import finetune
from gradir.ir import Graph
from gradir.ir.errors import FileError
from gradir.onnx.loading import ModelFile
from gradir.tools.commands import flags
from gradir.tools.commands.objective import count_classes
from gradir.tools.commands.printing import say
from gradir.tools.commands.writing import require_model_output, require_output, write_checked
from gradir.tools.datasets.classes import Classes, names_in_config, names_in_metadata
from gradir.tools.datasets.sidecars import find_beside, read_settings


def configure(parser: ArgumentParser) -> None:
    flags.add_output(parser, "the tuned model to write")
    help = "with --lora, also write the adapter alone into this folder, in PEFT's format"
    parser.add_argument("--save-adapter", type=Path, metavar="FOLDER", help=help)
    help = "if a wrapper was exported, its attribute that holds the model that PEFT will adapt"
    parser.add_argument("--adapter-root", metavar="NAME", help=help)


def checkpoint_path(args: Namespace) -> Path:
    return Path(args.output.parent, f"{args.output.stem}.checkpoint.safetensors")


def require_paths(source: ModelFile, data: Sequence[Path], args: Namespace) -> None:
    """Call this before the work, so that a bad path costs no time."""
    flags.require_flag(args, "lora", by=["save_adapter"])
    flags.require_flag(args, "save_adapter", by=["adapter_root"])
    inputs = [args.model, *data]
    require_model_output(args.output, source, inputs)
    for path in filter(None, [checkpoint_path(args), args.history]):
        require_output(path, inputs)
    if folder := args.save_adapter:
        existing = next(path for path in [folder, *folder.absolute().parents] if path.exists())
        if not existing.is_dir():
            raise FileError(f"cannot write the adapter into {folder}: {existing} is a file")
        require_output(existing / "adapter_config.json", inputs)


def rehearse_adapter(model: Graph, args: Namespace) -> None:
    """Find out before the training if PEFT's format cannot hold the adapter."""
    if args.save_adapter:
        with TemporaryDirectory() as folder:
            finetune.save_adapter(model, folder, root=args.adapter_root or "")


def known_classes(source: ModelFile, model: Graph, args: Namespace) -> Classes:
    """Those of `model`, with the names that its file or its config.json gives them."""
    count = count_classes(model, args.loss, args.of, args.class_axis)
    if args.head or not count:
        return Classes(count)
    names = names_in_metadata(source.declarations.metadata)
    return Classes(
        count, names or names_in_config(read_settings(find_beside(args.model, "config.json")))
    )


def write(model: Graph, source: ModelFile, classes: Classes, args: Namespace) -> None:
    has_scores = any(len(classes.names) in y.shape for y in model.outputs.values())
    names = classes.names if classes.names and has_scores else None  # --of may be an inner tensor
    write_checked(
        args.output, source, partial(finetune.write_back, source, model, class_names=names)
    )
    if args.save_adapter:
        finetune.save_adapter(model, args.save_adapter, root=args.adapter_root or "")
        say(f"wrote the adapter into {args.save_adapter}")
