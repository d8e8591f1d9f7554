"""A real model that runs away. Opt-in: docs/loop.md says which server it needs."""

import os
from collections import Counter
from urllib.parse import urlsplit

import pytest
import trio

from nursery_guard import Capacity, Limits, events, open_session
from nursery_guard.agents import Agent
from nursery_guard.config import Config
from nursery_guard.loop import LoopError, ModelLoop
from nursery_guard.testing import assert_no_leaks
from nursery_guard.tools import Toolset
from tests.helpers import of_kind

URL = os.environ.get("NURSERY_GUARD_TEST_SERVER")
PROMPT = (
    'Call the task tool with description "tides", prompt "What causes tides?" '
    'and subagent_type "helper". After each result, call it again.'
)


@pytest.mark.skipif(not URL, reason="NURSERY_GUARD_TEST_SERVER is not set")
async def test_the_limits_stop_a_real_runaway_and_leave_no_slot_held():
    assert urlsplit(URL).hostname in ("127.0.0.1", "::1", "localhost")
    config, seen = Config(limits=Limits(tree=3), max_turns=6), []
    began = trio.current_time()
    async with open_session(
        config.limits, id="root", capacity=Capacity(total=1), observers=[seen.append]
    ) as root:
        toolset = Toolset(root, config=config, only=["task"])
        loop = ModelLoop(toolset, "local/smol", URL)

        async def helper(session, prompt):
            return await loop.run(session, PROMPT)  # every level is told to delegate

        toolset.agents.add(Agent("helper", "Finds things out.", helper))
        try:
            end = await loop.run(root, PROMPT)
        except LoopError as error:
            end = error

    stats, refusals = root.statistics(), Counter(e.gate for e in of_kind(seen, events.Refused))
    print(f"\n{trio.current_time() - began:.0f} s, {stats.subtree.tokens} tokens")
    print(f"{len(of_kind(seen, events.Charged))} turns, refusals {dict(refusals)}")
    for ended in of_kind(seen, events.Ended):
        print(ended.session_id, ended.state, ended.error or "")
    print(f"root: {end!r}")
    assert refusals["tree"], "the model never reached the limit"
    assert stats.started == 3
    assert_no_leaks(root)
