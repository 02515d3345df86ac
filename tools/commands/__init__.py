"""The command line.

A command is a module of this package: its docstring is its help, `configure(parser)` adds its
flags, and `run(args)` does the work and raises a `GradirError` for any problem with the input.
"""

from gradir.tools.commands.dispatch import main

__all__ = ["main"]
