"""The part of a terminal on which a running tree is drawn, again and again."""

import sys
from typing import TextIO

from rich.console import Console, Group
from rich.live import Live

from nursery_guard._observe.views.history import History
from nursery_guard._observe.views.tree_drawing import footer, tree_lines

REDRAW_EVERY = 0.1
"""Seconds."""
MOST_LINES = 40


class Screen:
    """On anything but a terminal that can move its cursor, it writes nothing."""

    def __init__(self, file: TextIO) -> None:
        self._console = Console(file=file)
        self.usable = (
            file.isatty() and self._console.is_terminal and not self._console.is_dumb_terminal
        )
        self._live: Live | None = None

    def draw(self, history: History, now: float) -> None:
        if not self.usable:
            return
        if self._live is None:
            # Prints and logs then appear above the tree. Those for a pipe must still reach it.
            self._live = Live(
                console=self._console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=_is_terminal(sys.stdout),
                redirect_stderr=_is_terminal(sys.stderr),
            )
            self._live.start()
            self._console.show_cursor()  # or a kill or Ctrl-Z would leave the shell without one
        room = min(MOST_LINES, self._console.height - 2)
        lines = [*tree_lines(history, room, now), footer(history)]
        for line in lines:
            line.no_wrap, line.overflow = True, "ellipsis"
        self._live.update(Group(*lines), refresh=True)

    def clear(self) -> None:
        live, self._live = self._live, None
        if live is not None:
            live.stop()


def _is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()
