"""The flags that watch a run: early stopping, keeping the best weights, and the history file."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from gradir.ir import Graph, OptionError
from gradir.tools.commands import flags
from gradir.tools.commands.objective import ACCURACY, LOSS


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("watching the run").add_argument
    help = "stop after N epochs in a row that are no better than the best"
    add("--early-stopping", "--patience", type=flags.at_least(1), metavar="N", help=help)
    add("--keep-best", action="store_true", help="write the best epoch's weights, not the last's")
    help = "what makes an epoch the best, on the held-out data if there is any (default: loss)"
    add("--monitor", choices=[LOSS, ACCURACY], help=help)
    add("--history", type=Path, metavar="FILE", help="a .csv or .jsonl file of each epoch's means")


def options(step: Graph, is_validated: bool, args: Namespace) -> dict[str, Any]:
    """What the flags say, as arguments of `train`."""
    given = {"patience": args.early_stopping, "keep_best": args.keep_best}
    if args.monitor:
        if not any(given.values()):
            raise OptionError("--monitor applies only with --early-stopping or --keep-best")
        if args.monitor not in step.outputs:
            raise OptionError(f"--monitor {args.monitor} applies only to --loss cross-entropy")
        name = f"validation_{args.monitor}" if is_validated else args.monitor
        given["minimize" if args.monitor == LOSS else "maximize"] = name
    return {**given, "history_file": args.history}
