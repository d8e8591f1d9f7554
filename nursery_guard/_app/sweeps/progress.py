"""One line that shows how far a sweep is, in a terminal or a notebook."""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator

import trio
from rich.console import Console
from rich.live import Live
from rich.text import Text

from nursery_guard import Session
from nursery_guard._app.sweeps.tally import Tally
from nursery_guard._observe.views import duration
from nursery_guard._util.amounts import dollars
from nursery_guard._util.interrupts import protected_contextmanager

REDRAW_EVERY = 0.5
"""Seconds."""
WIDTH = 100
"""In a notebook, each line is padded to this, so that it covers the line before it."""


@protected_contextmanager
def showing_progress(top: Session, tallies: list[Tally]) -> Iterator[None]:
    """However the block ends, its last line stays."""
    console, began, redrawing = Console(stderr=True), trio.current_time(), trio.CancelScope()
    if not (console.is_jupyter or console.file.isatty()):
        yield
        return

    def draw(is_last: bool) -> None:
        with contextlib.suppress(OSError):  # a terminal that has gone must not end the sweep
            show(_line(tallies, trio.current_time() - began, is_last))

    async def redraw() -> None:
        with redrawing:
            while True:
                draw(is_last=False)
                await trio.sleep(REDRAW_EVERY)

    with _notebook_line() if console.is_jupyter else _terminal_line(console) as show:
        top.start_soon(redraw)
        try:
            yield
        finally:
            redrawing.cancel()
            draw(is_last=True)


def _line(tallies: list[Tally], seconds: float, is_last: bool) -> str:
    states = Counter(tally.row.state for tally in tallies)
    ended = states.total() - states["not_started"]
    replayed = sum(tally.replayed_usd for tally in tallies)
    paid = max(0, round(sum(tally.usd for tally in tallies) - replayed, 10))
    parts = [f"{states['completed']:,} of {len(tallies):,} done", f"{states['failed']:,} failed"]
    if states["cancelled"]:
        parts.append(f"{states['cancelled']:,} cancelled")
    if is_last and ended < len(tallies):
        parts.append(f"{len(tallies) - ended:,} not started")
    at_least = "at least " * any(tally.is_unpriced for tally in tallies)
    parts += [f"{at_least}{dollars(paid)} paid", f"{dollars(replayed)} replayed"]
    if is_last:
        parts.append(f"in {duration(seconds)}")
    elif ended:
        parts.append(f"{duration(seconds / ended * (len(tallies) - ended))} left")
    return ", ".join(parts)


@protected_contextmanager
def _notebook_line() -> Iterator[Callable[[str], None]]:
    """There, rich would need ipywidgets, and standard error is shown in red."""
    try:
        yield lambda line: print(f"\r{line:{WIDTH}}", end="", flush=True)
    finally:
        print()


@protected_contextmanager
def _terminal_line(console: Console) -> Iterator[Callable[[str], None]]:
    # Prints then appear above the line. Those for a pipe must still reach it.
    with Live(console=console, auto_refresh=False, redirect_stdout=sys.stdout.isatty()) as live:
        console.show_cursor()  # or a kill would leave the shell without one
        yield lambda line: live.update(Text(line), refresh=True)
