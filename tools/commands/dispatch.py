"""Parses the arguments, runs a command, and turns its failure into a message and a status."""

from __future__ import annotations

import argparse
import importlib
import os
import re
import sys
import warnings
from collections.abc import Sequence
from functools import partial

from gradir.ir.errors import GradirError
from gradir.passes.idle_options import IdleOptionWarning
from gradir.release import release
from gradir.runtime.loading import MEMORY_HINT
from gradir.tools.commands.printing import printable

COMMANDS = [
    "grad",
    "train-step",
    "train",
    "optimize",
    "run",
    "inspect",
    "view",
    "profile",
    "check",
    "ops",
    "doctor",
]
_BAD_INPUT, _INTERRUPTED, _PIPE_CLOSED = 1, 130, 141  # argparse exits with 2 on bad usage


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gradir",
        description="Gradients and whole training steps of any ONNX model, as standard ONNX.",
        allow_abbrev=False,  # a new flag must never change what an old command line means
    )
    parser.add_argument("--version", action="version", version=f"gradir {release()}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"{__package__}.{name.replace('-', '_')}")
        text = module.__doc__ or ""
        summary = text.partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=text, allow_abbrev=False)
        module.configure(command)
        command.set_defaults(run=module.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = partial(_show_warning, set())
            args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `gradir ops | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except GradirError as error:
        _report("error", GradirError(error.cause, hint=_in_flags(error.hint), origin=error.origin))
        return _BAD_INPUT
    except OSError as error:
        _report("error", error)
        return _BAD_INPUT
    except MemoryError:
        _report("error", GradirError("this machine ran out of memory", hint=_in_flags(MEMORY_HINT)))
        return _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def _in_flags(hint: str) -> str:
    """The library's hints speak of keyword arguments."""
    hint = hint.replace("with output=", "with --of")
    return re.sub(
        r"""\b(atrous|device|kernels|memory|precision)=["']([\w-]+)["']""", r"--\1 \2", hint
    )


def _show_warning(shown: set[str], message: Warning | str, *_: object, **__: object) -> None:
    """Each once, though a command may compile a model several times."""
    if isinstance(message, IdleOptionWarning):
        message = f"--{message.option.replace('_', '-')} has no effect: {message.cause}"
    if str(message) not in shown:
        shown.add(str(message))
        _report("warning", message)


def _report(kind: str, message: object) -> None:
    print(f"gradir: {kind}: {printable(str(message))}", file=sys.stderr)
