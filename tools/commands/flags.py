"""The flags that several commands share."""

from __future__ import annotations

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from gradir.ir import Graph, OptionError, Target
from gradir.passes import idle_options
from gradir.passes.memory.modes import parse_memory
from gradir.passes.pipeline import ATROUS_MODES, FORM_MODES, KERNEL_MODES
from gradir.passes.precision import PRECISIONS
from gradir.passes.precision.options import as_loss_scale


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
    parser.add_argument(
        "--device",
        type=_checked(lambda text: text == "auto" or Target.parse(text)),
        default="auto",
        help=help,
    )


def add_threads(parser: ArgumentParser) -> None:
    help = "how many CPU threads to use (default: all cores that the process may use)"
    parser.add_argument("--threads", type=at_least(1), metavar="N", help=help)


def add_forms(parser: ArgumentParser) -> None:
    help = "how to run dilated convolutions (default: the faster way)"
    parser.add_argument("--atrous", choices=ATROUS_MODES, default="auto", help=help)
    help = "direct keeps ONNX's own convolutions (default: the fastest form)"
    parser.add_argument("--forms", choices=FORM_MODES, default="auto", help=help)


def add_kernels(parser: ArgumentParser) -> None:
    help = "generated fuses ops, portable uses onnxruntime's own (default: generated where it pays)"
    parser.add_argument("--kernels", choices=KERNEL_MODES, default="auto", help=help)


def add_optimization(parser: ArgumentParser) -> None:
    """For the commands that optimise a graph, in order to write it or to run it."""
    add_sizes(parser)
    add_device(parser)
    add_forms(parser)
    help = "time the forms of each convolution on the device, and cache the results"
    parser.add_argument("--tune", action="store_true", help=help)


def optimization(args: Namespace) -> dict[str, Any]:
    """What `add_optimization`'s flags say, as arguments of `gr.optimize`."""
    same = {name: getattr(args, name) for name in ("device", "atrous", "forms", "tune")}
    return {**same, "sizes": dict(args.size)}


def warn_of_idle_forms(args: Namespace, graph: Graph) -> None:
    """For a command that does not pass the flags to `gr.optimize`, `gr.plan` or `gr.compile`."""
    idle_options.warn_of_idle_forms(graph, args.atrous, args.forms, args.tune)


def add_compilation(parser: ArgumentParser) -> None:
    """For the commands that run a graph."""
    add_optimization(parser)
    add_kernels(parser)


def compilation(args: Namespace) -> dict[str, Any]:
    """What `add_compilation`'s flags say, as arguments of `gr.compile`."""
    return {**optimization(args), "kernels": args.kernels}


def require_defaults(args: Namespace, names: Iterable[str], *, unless: str) -> None:
    """Refuse flags that would do nothing without the flag `unless`. Their default is "auto"."""
    for name in names:
        if getattr(args, name) != "auto" and not getattr(args, unless):
            raise OptionError(f"--{name} applies only with --{unless}")


def require_flag(args: Namespace, needed: str, *, by: Iterable[str]) -> None:
    """Refuse the flags `by` unless the flag `needed` is given too. Their default is None."""
    for name in by:
        if getattr(args, name) is not None and not getattr(args, needed):
            raise OptionError(f"--{name} applies only with --{needed}".replace("_", "-"))


def add_precision(parser: ArgumentParser) -> None:
    help = "the half types compute in 16 bits and keep float32 weights (default: float32)"
    parser.add_argument("--precision", choices=PRECISIONS, default="float32", help=help)
    parser.add_argument(
        "--loss-scale",
        type=_checked(lambda text: as_loss_scale(text, has_float16=True)),
        default="auto",
        metavar="none|NUMBER|dynamic|adaptive",
        help="keeps float16 gradients in range (default: adaptive for float16, else none)",
    )


def add_memory(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--memory",
        type=_checked(parse_memory),
        default="store",
        metavar="store|reversible|checkpoint|SIZE",
        help="keep activations (the default), invert or recompute them, or stay within e.g. 512MiB",
    )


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


def finite(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ArgumentTypeError(f"must be a finite number, not {text}")
    return float(text)


def _size(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal() or not 0 < int(size) < 2**63:
        raise ArgumentTypeError(
            f"expected a name and a positive size, as in batch=32, not {text!r}"
        )
    return name, int(size)


def _checked(check: Callable[[str], object]) -> Callable[[str], str]:
    """Keep a flag's text, but call it bad usage if the library would refuse it."""

    def checked(text: str) -> str:
        try:
            check(text)
        except OptionError as error:
            raise ArgumentTypeError(error.cause) from None
        return text

    return checked
