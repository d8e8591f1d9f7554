"""What the subcommands share."""

from collections.abc import Iterable

from rich.console import Console
from rich.text import Text


class UsageError(Exception):
    """A fault that one line explains."""


def show(lines: Iterable[Text]) -> None:
    Console(soft_wrap=True).print(Text("\n").join(lines))
