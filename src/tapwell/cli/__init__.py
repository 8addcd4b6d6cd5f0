"""The command line: it reads its input, calls `Project` and shows the result."""

from tapwell.cli.commands import main

__all__ = ["main"]
