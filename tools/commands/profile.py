"""Show where the time of a model or a training step goes, by op and by layer."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping

import gradir as gr
from gradir.tools.commands import flags
from gradir.tools.commands.data import add_data, read_feeds
from gradir.tools.commands.printing import print_table, say


def configure(parser: ArgumentParser) -> None:
    flags.add_model(parser)
    add_data(parser)
    count = flags.at_least(1)
    parser.add_argument(
        "--runs", type=count, default=10, metavar="N", help="how many runs to time (default: 10)"
    )
    parser.add_argument("--depth", type=count, metavar="N", help="join the scopes below this level")
    parser.add_argument(
        "--top", type=count, default=15, metavar="N", help="rows in each table (default: 15)"
    )
    flags.add_compilation(parser)
    flags.add_threads(parser)


def run(args: Namespace) -> None:
    graph = gr.load(args.model)
    session = gr.compile(graph, threads=args.threads, **flags.compilation(args))
    feeds = read_feeds(graph, args)
    found = gr.runtime.profile(session, feeds, runs=args.runs)
    shapes = "".join(f", {name}{list(array.shape)}" for name, array in feeds.items())
    say(f"{found.total * 1e3:.3f} ms in {len(found.kernels)} kernels on {session.device}{shapes}")
    if session.device != "cpu":
        say("GPU kernels run asynchronously: these are the times of their launches")
    tables = {"op": found.by_op(), "layer": found.by_scope(args.depth)}
    if any(role in found.by_role() for role in ("gradient", "update")):
        tables["role"] = found.by_role()
    for title, seconds in tables.items():
        print_table(f"by {title}", _rows(seconds, args.top))


def _rows(seconds: Mapping[str, float], top: int) -> list[tuple[str, str, str]]:
    entries, total = list(seconds.items()), sum(seconds.values()) or 1
    if rest := entries[top:]:
        entries[top:] = [(f"({len(rest)} more)", sum(time for _, time in rest))]
    return [
        (f"{t * 1e3:9.3f} ms", f"{t / total:6.1%}", name or "(no scope)") for name, t in entries
    ]
