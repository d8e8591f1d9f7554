"""How the commands that run a tree let it be seen: a trace, a live view and a closing summary.

Each is imported only when it is wanted, since `guard` must start quickly.
"""

import argparse
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TextIO

from nursery_guard._app.cli.common import UsageError, refuse_to_overwrite, show
from nursery_guard._util.interrupts import protected_contextmanager
from nursery_guard.events import Event


def add_trace_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trace", metavar="FILE", help="write every event there, as JSON Lines")
    parser.add_argument(
        "--trace-append", action="store_true", help="keep the runs that are already in that file"
    )
    parser.add_argument(
        "--trace-content",
        action="store_true",
        help="put prompts, replies and partial work in it too",
    )


@asynccontextmanager
async def open_observers(
    args: argparse.Namespace, shown_on: TextIO | None
) -> AsyncIterator[list[Callable[[Event], object]]]:
    """The observers for one tree. However it ends, its summary follows on `shown_on`."""
    if args.trace is None and args.trace_content:
        raise UsageError("--trace-content needs --trace")
    if args.trace is None and args.trace_append:
        raise UsageError("--trace-append needs --trace")
    refuse_to_overwrite("--trace", args.trace, args.config)
    async with AsyncExitStack() as stack:
        observers: list[Callable[[Event], object]] = []
        if args.trace is not None:
            from nursery_guard.trace import open_trace

            trace = open_trace(args.trace, content=args.trace_content, append=args.trace_append)
            observers.append(await stack.enter_async_context(trace))
        if shown_on is not None:
            from nursery_guard.live import open_live_view

            observers.append(stack.enter_context(_summarising(shown_on)))
            observers.append(await stack.enter_async_context(open_live_view(shown_on)))
        yield observers


@protected_contextmanager
def _summarising(file: TextIO) -> Iterator[Callable[[Event], object]]:
    from rich.text import Text

    from nursery_guard._observe.views import History, spending, summary_lines, tree_lines

    history = History()
    try:
        yield history
    finally:
        if history.roots:
            held = Text(f"Slots still held: {history.live + history.monitors}")
            spent = [Text(f"Spent: {spending(history.usage)}")] if history.usage else []
            show([*tree_lines(history, 30), *summary_lines(history), held, *spent], file)
