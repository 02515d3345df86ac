"""The flags of the learning rate."""

from __future__ import annotations

import warnings
from argparse import ArgumentParser, Namespace

from gradir import optim
from gradir.ir import OptionError
from gradir.optim.schedules import Rate
from gradir.tools.commands import flags

_DECAYS = {"linear": optim.linear_decay, "cosine": optim.cosine_decay}
_ASSUMED_STEPS = 1000


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--lr", required=True, type=flags.positive, metavar="RATE", help="the learning rate")
    help = "how the rate falls to 0 after the warm-up (default: constant)"
    add("--schedule", choices=["constant", *_DECAYS], default="constant", help=help)
    help = "raise the rate in a straight line over the first STEPS steps"
    add("--warmup", type=flags.at_least(0), default=0, metavar="STEPS", help=help)
    help = "the steps after the warm-up in which the rate falls (default: the rest of the run)"
    add("--decay-steps", type=flags.at_least(1), metavar="STEPS", help=help)


def learning_rate(args: Namespace, steps: int | None) -> Rate:
    """`steps` is the length of the run, if it is known."""
    rate: Rate = args.lr
    if args.schedule in _DECAYS:
        rate = _DECAYS[args.schedule](args.lr, args.decay_steps or _rest_of_run(args, steps))
    elif args.decay_steps:
        raise OptionError(f"--decay-steps applies only with --schedule {' or '.join(_DECAYS)}")
    if steps is not None and args.warmup > steps:
        cause = f"the run has only {steps} steps, so it ends during --warmup {args.warmup}"
        warnings.warn(cause, stacklevel=2)
    return optim.warmup(rate, args.warmup) if args.warmup else rate


def _rest_of_run(args: Namespace, steps: int | None) -> int:
    if steps is None:
        cause = f"the rate will reach 0 in {_ASSUMED_STEPS} steps after any warm-up"
        warnings.warn(f"{cause}; give your run's number with --decay-steps", stacklevel=2)
        return _ASSUMED_STEPS
    return int(max(steps - args.warmup, 1))
