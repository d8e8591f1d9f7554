"""Histories to look at: of real trees, and of made-up events."""

import trio

from nursery_guard import Limits, events, open_session, spawn_subagent, start_subagent
from nursery_guard._observe.views.history import History
from nursery_guard.testing import run_seeded
from tests.helpers import sleep


def plain(lines):
    return [line.plain for line in lines]


def history_of(body, limits=None, seed=0, observers=(), **options):
    history = History()

    async def main():
        async with open_session(
            limits or Limits(), id="root", observers=[history, *observers], **options
        ) as root:
            await body(root)

    run_seeded(main, seed=seed)
    return history


def folded(*told):
    history = History()
    for event in told:
        history(event)
    return history


def opened(id="root"):
    return events.Opened(session_id=id, time=0, limits=Limits())


def admitted(id, parent, time):
    counts = {"depth": 2, "running": 1, "live": 1, "started": 1, "monitors": 0}
    return events.Admitted(
        session_id=id,
        time=time,
        parent_id=parent,
        parent_run=1,
        name=f"job {id}",
        model=None,
        is_monitor=False,
        **counts,
    )


async def waits_behind_a_hog(root):
    async def lead(session):
        quick = start_subagent(session, sleep, 1, name="quick")
        start_subagent(root, sleep, 60, name="hog")
        await quick.result()
        await trio.sleep(1)

    await spawn_subagent(root, lead, name="lead")
