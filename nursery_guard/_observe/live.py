"""The code behind `nursery_guard.live`."""

import contextlib
import sys
from collections.abc import AsyncIterator, Callable
from typing import TextIO

import trio

from nursery_guard._observe.views.history import History
from nursery_guard._observe.views.screen import REDRAW_EVERY, Screen
from nursery_guard._util.extras import check_in_trio
from nursery_guard._util.interrupts import protected, protected_asynccontextmanager
from nursery_guard._util.logs import logger
from nursery_guard.approval import Answered, Asked
from nursery_guard.events import Event


@protected_asynccontextmanager
async def open_live_view(file: TextIO | None = None) -> AsyncIterator[Callable[[Event], None]]:
    """Give an observer that draws its tree on a terminal, ten times a second.

    Give it to `open_session`, and to one tree at a time: it learns the limits from the first
    event. A big tree is folded to the window, with what is alive shown first, and memory stays
    flat. Prints and logs appear above the drawing, which makes way while an approver is asking.
    It obeys `NO_COLOR`. However the block ends, the drawing is erased.

    Args:
        file: Where to draw. The default is standard error. Nothing is written to a pipe or a file.

    Example:
        ```python
        async with open_live_view() as view, open_session(observers=[view]) as root:
            await spawn_subagent(root, work)
        ```
    """
    check_in_trio("open_live_view", "nursery_guard.aio.enter(open_live_view())")
    view = _View(Screen(file or sys.stderr))
    await trio.lowlevel.checkpoint()
    if not view.screen.usable:
        yield lambda event: None
        return
    # A nursery would wrap the block's exception in a group, and stop drawing during an abort.
    trio.lowlevel.spawn_system_task(view.redraw)
    try:
        yield view
    finally:
        view.scope.cancel()
        view.clear()


@protected
class _View:
    def __init__(self, screen: Screen) -> None:
        self.screen, self.scope = screen, trio.CancelScope()
        self._history = History(whole=False)
        self._questions = 0

    def __call__(self, event: Event) -> None:
        self._history(event)
        if isinstance(event, Asked):
            self._questions += 1
            self.clear()  # now, since the question is printed before this task next yields
        elif isinstance(event, Answered):
            self._questions -= 1

    async def redraw(self) -> None:
        with self.scope:
            while not self.scope.cancel_called:
                try:
                    if self._questions <= 0:
                        self.screen.draw(self._history, trio.current_time())
                except Exception:  # from a system task, it would end the whole program
                    logger.exception("the live view cannot be drawn, and has stopped")
                    return
                await trio.sleep(REDRAW_EVERY)

    def clear(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # the terminal has gone
            self.screen.clear()
