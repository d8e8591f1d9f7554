"""Ctrl-C at any call during a map, a race or a retry leaves nothing alive, and loses no result."""

import pytest
import trio

from nursery_guard import Capacity, Limits, events, open_session
from nursery_guard.patterns import Retry, map_subagents, race_subagents
from nursery_guard.testing import assert_no_leaks
from tests.ctrl_c import interrupt_everywhere
from tests.helpers import of_kind


async def flaky(session, item):
    await trio.sleep(item)
    if item == 1 and session.run == 1:
        raise ConnectionError
    return item


async def scenario(facts):
    facts.update(seen=[], saved={})
    options = {"capacity": Capacity(total=1), "observers": [facts["seen"].append]}
    async with open_session(Limits(breadth=2), **options) as facts["root"]:
        root, save = facts["root"], facts["saved"].__setitem__
        try:
            await map_subagents(root, flaky, [1, 2, 3], retry=Retry(), name=str, on_result=save)
            await race_subagents(root, flaky, [1, 2, 3], accept=bool, name="contender")
        finally:
            facts["alive"] = dict(root._run.children)  # a call here would be interrupted too


def check(facts):
    if "root" not in facts:
        return
    assert_no_leaks(facts["root"])
    assert not facts.get("alive")
    names = {each.session_id: each.name for each in of_kind(facts["seen"], events.Admitted)}
    ends = of_kind(facts["seen"], events.Ended)
    completed = {names[each.session_id] for each in ends if each.state == "completed"}
    # Ctrl-C may fall on `on_result` itself, which is the user's code, and it then hears no more.
    assert len(completed - {"contender"} - set(map(str, facts["saved"]))) <= 1


@pytest.mark.parametrize("every", [40, pytest.param(1, marks=pytest.mark.integration)])
def test_ctrl_c_anywhere(every):
    assert interrupt_everywhere(scenario, check, every=every) > 10
