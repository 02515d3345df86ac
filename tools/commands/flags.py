"""The flags that several commands share."""

from __future__ import annotations

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gradir.ir import OptionError, Target
from gradir.passes.pipeline import ATROUS_MODES


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="an ONNX file")


def add_output(parser: ArgumentParser, help: str, *, required: bool = True) -> None:
    parser.add_argument("-o", "--output", type=Path, metavar="OUT", required=required, help=help)


def add_list(parser: ArgumentParser, flag: str, **settings: Any) -> None:
    """A flag that takes several values, and may be repeated."""
    parser.add_argument(flag, nargs="+", action="extend", default=[], **settings)


def add_sizes(parser: ArgumentParser) -> None:
    """`dict(args.size)` is then the named sizes."""
    add_list(parser, "--size", type=_size, metavar="NAME=N", help="fix a named size: batch=32")


def add_device(parser: ArgumentParser) -> None:
    help = "auto, cpu, cuda or cuda:N (default: this machine's)"
    parser.add_argument("--device", type=_device, default="auto", help=help)


def add_threads(parser: ArgumentParser) -> None:
    help = "how many CPU threads to use (default: all cores)"
    parser.add_argument("--threads", type=at_least(1), metavar="N", help=help)


def add_optimization(parser: ArgumentParser) -> None:
    """For the commands that optimise a graph, in order to write it or to run it."""
    add_sizes(parser)
    add_device(parser)
    help = "how to run dilated convolutions (default: the faster way)"
    parser.add_argument("--atrous", choices=ATROUS_MODES, default="auto", help=help)


def optimization(args: Namespace) -> dict[str, Any]:
    """What `add_optimization`'s flags say, as arguments of `gr.optimize` and `gr.compile`."""
    return {"device": args.device, "atrous": args.atrous, "sizes": dict(args.size)}


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return integer


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ArgumentTypeError(f"must be a positive number, not {text}")
    return float(text)


def _size(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal() or not 0 < int(size) < 2**63:
        raise ArgumentTypeError(
            f"expected a name and a positive size, as in batch=32, not {text!r}"
        )
    return name, int(size)


def _device(text: str) -> str:
    try:
        return text if text == "auto" else str(Target.parse(text))
    except OptionError as error:
        raise ArgumentTypeError(str(error)) from None
