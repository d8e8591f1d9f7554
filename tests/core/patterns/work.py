"""Subagents that take one item."""

import trio


async def nap(session, seconds):
    await trio.sleep(seconds)
    return seconds


async def act(session, step):
    """Sleep, and then raise the outcome or return it."""
    seconds, outcome = step
    await trio.sleep(seconds)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
