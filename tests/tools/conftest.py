from tests.support.commands import command_line  # noqa: F401
