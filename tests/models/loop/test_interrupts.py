"""Ctrl-C at any call in the library, during a run that retries, falls back and compacts."""

import pytest

from nursery_guard import Budget, Capacity, events, open_session
from nursery_guard.agents import Agent
from nursery_guard.loop import ModelLoop
from nursery_guard.testing import Call, HttpError, ScriptedModel, assert_no_leaks
from nursery_guard.tools import Tool, Toolset
from tests.ctrl_c import interrupt_everywhere
from tests.helpers import of_kind
from tests.models.loop import nap, task


async def scenario(facts):
    lead = [HttpError(429), [task("Job"), Call("nap", {"word": "x" * 900})], HttpError(413)]
    lead += ["A summary.", "ok"]
    model = ScriptedModel({"Lead": lead, "Job": [HttpError(500), HttpError(401), "done"]})
    facts.update(seen=[], budget=Budget(tokens=10**6))
    async with open_session(
        capacity=Capacity(total=1), budget=facts["budget"], observers=[facts["seen"].append]
    ) as root:
        facts["root"] = root
        toolset = Toolset(root, tools=[Tool(nap, access=())])
        loop = ModelLoop(toolset, "acme/big", transport=model, fallback_models=["other/spare"])
        toolset.agents.add(Agent("worker", "", loop.run))
        assert await loop.run(root, "Lead") == "ok"


def check(facts):
    if "root" not in facts:
        return
    assert_no_leaks(facts["root"])
    assert facts["budget"].held.tokens == 0
    leases = [event.lease for event in of_kind(facts["seen"], events.LeaseChanged)]
    assert leases.count("held") <= leases.count("free")


@pytest.mark.parametrize("every", [400, pytest.param(7, marks=pytest.mark.integration)])
def test_ctrl_c_leaves_nothing_held(every):
    assert interrupt_everywhere(scenario, check, every=every) > 5
