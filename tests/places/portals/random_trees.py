"""Seeded trees whose subagents run in mixed places, and the code that plays them."""

import contextlib
import random

import attrs
import trio

from nursery_guard import NurseryGuardError, Session, spawn_subagent, start_subagent
from nursery_guard.portals import in_process, in_thread, on_asyncio, on_ray
from tests.places.portals.far_code import as_plain, cleanup, nap, sleep


@attrs.frozen
class Node:
    place: str
    how: str
    """What its parent does with it: spawn, start, start and cancel, or spawn with a timeout."""
    end: str
    reserves: bool
    children: tuple


class Planned(Exception):
    pass


def grow(rng: random.Random, places, levels):
    return Node(
        place=rng.choice(places),
        how=rng.choice(["spawn", "spawn", "start", "cancel", "timeout"]),
        end=rng.choice(["return", "return", "wait", "raise", "cancel itself"]),
        reserves=rng.random() < 0.3,
        children=tuple(
            grow(rng, places, levels - 1) for _ in range(rng.randint(1, 3) * (levels > 1))
        ),
    )


def function_of(node):
    return {
        "trio": lambda: play_at_home,
        "asyncio": lambda: on_asyncio(play),
        "thread": lambda: in_thread(as_plain(play)),
        "process": lambda: in_process(as_plain(play)),
        "process-trio": lambda: in_process(play),
        "ray": lambda: on_ray(play),
    }[node.place]()


def start(session, node):
    child = start_subagent(session, function_of(node), node)
    if node.how == "cancel":
        session.start_soon(cancel_soon, child)


async def cancel_soon(child):
    await trio.sleep(0.001)
    child.cancel()


async def run_child(session, node):
    with contextlib.suppress(NurseryGuardError, Planned):
        if node.how in ("start", "cancel"):
            start(session, node)
        else:
            timeout = 0.003 if node.how == "timeout" else None
            await spawn_subagent(session, function_of(node), node, timeout=timeout)


async def play_at_home(session, node):
    try:
        session.charge(usd=1)
        for child in node.children:
            await run_child(session, child)
    finally:
        session.charge(tokens=1)


def holds_a_permit(session):
    holders = session.capacity.statistics().pools[None].holders
    return session.id in holders


async def play(portal, node):
    """Charges a dollar as it begins, and a token as its very last act."""
    try:
        portal.charge(usd=1)
        async with contextlib.AsyncExitStack() as stack:
            if node.reserves:
                await stack.enter_async_context(portal.enter(Session.reserve, tokens=5))
            for child in node.children:
                await _run_far_child(portal, child)
                assert await portal.call(holds_a_permit)
            if node.end == "raise":
                raise Planned
            if node.end == "cancel itself":
                await portal.call(Session.cancel)
            if node.end != "return":
                await portal.call(sleep, 0.002)
    finally:
        try:
            with cleanup():
                await nap(0.0005)
        finally:  # asyncio's one cancel may land in that nap
            portal.charge(tokens=1)


async def _run_far_child(portal, node):
    if node.place == "trio":
        await portal.call(run_child, node)
        return
    with contextlib.suppress(NurseryGuardError, Planned):
        if node.how in ("start", "cancel"):
            handle = await portal.start(function_of(node), node)
            if node.how == "cancel":
                handle.cancel()
                await handle.wait()
        else:
            timeout = 0.003 if node.how == "timeout" else None
            await portal.spawn(function_of(node), node, timeout=timeout)
