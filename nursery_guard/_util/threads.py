"""Keeping other threads away from state that one trio thread is using.

From another thread a change would fail half way, and leave the counts wrong.
"""

import threading
from typing import Protocol

_claiming = threading.Lock()


def wrong_thread(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} can be used only in its own trio thread: go through "
        "trio.from_thread.run_sync, or from asyncio through portal.call, "
        "nursery_guard.aio.run or nursery_guard.bridge.to_trio"
    )


def check_thread(owner: int, what: str) -> None:
    """Raise unless the caller is in the thread `owner`, as `threading.get_ident` names it."""
    if threading.get_ident() != owner:
        raise wrong_thread(what)


class _Session(Protocol):
    @property
    def is_in_this_thread(self) -> bool: ...


def check_tree_thread(session: _Session, what: str) -> None:
    if not session.is_in_this_thread:
        raise wrong_thread(what)


class ThreadOwner:
    """Gives a shared object to one thread for as long as that thread has any claim on it."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._thread = 0
        self._claims = 0

    def check(self) -> None:
        if self._claims:
            check_thread(self._thread, f"another thread is using this {self._what}, which")

    def claim(self) -> None:
        with _claiming:
            self.check()
            self._thread = threading.get_ident()
            self._claims += 1

    def release(self) -> None:
        self._claims -= 1
