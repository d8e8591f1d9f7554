"""Code that reports faster than home reads."""

import threading

from nursery_guard import Usage, events, start_subagent
from nursery_guard._places.crossing.call_client import MOST_UNREAD
from tests.helpers import of_kind
from tests.places.portals.places import ASYNCIO, THREAD, each_of, reaches, tree

pytestmark = each_of(THREAD, ASYNCIO)


async def test_reports_are_merged_and_no_cent_or_last_partial_is_lost(place):
    home_is_blocked, flood_is_over = threading.Event(), threading.Event()

    async def agent(portal):
        portal.heartbeat("ready")
        home_is_blocked.wait()
        for number in range(5000):
            portal.heartbeat(number)
            portal.heartbeat()
            portal.charge(usd=0.001, tokens=1, model="a")
            portal.charge(usd=0.002, model="b")
        flood_is_over.set()

    trace = []
    async with tree(observers=[trace.append]) as root:
        child = start_subagent(root, place(agent))
        await reaches(child, "ready")
        home_is_blocked.set()
        assert flood_is_over.wait(60)
    charges = of_kind(trace, events.Charged)
    assert len(charges) + len(of_kind(trace, events.Progress)) <= MOST_UNREAD + 1
    assert child.partial == 4999
    assert root.statistics().subtree == Usage(15, 5000)
    assert round(sum(each.usd for each in charges if each.model == "a"), 9) == 5
