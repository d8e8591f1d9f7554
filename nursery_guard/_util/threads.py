"""The checks that keep other threads, and other event loops, away from the library's state."""

import threading

import trio

from nursery_guard._util.ownership import wrong_thread


def check_thread(owner: int, what: str) -> None:
    """Raise unless the caller is in the thread `owner`, as `threading.get_ident` names it."""
    if threading.get_ident() != owner:
        raise wrong_thread(what)


def check_in_trio(what: str, way_out: str) -> None:
    """Under asyncio, trio's own errors would not say what is wrong."""
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError(
            f"{what} needs trio: start the program with trio.run, or under asyncio use {way_out}"
        )
