"""Every layer at once: a model that calls the tools at random, with one permit and cancels."""

import contextlib
import random
import re

import pytest
import trio

from nursery_guard import Budget, Capacity, Limits, open_session
from nursery_guard.agents import Agent
from nursery_guard.approval import Answer, set_approver
from nursery_guard.config import Config
from nursery_guard.loop import LoopError, ModelLoop
from nursery_guard.notices import inbox_of
from nursery_guard.testing import (
    Call,
    Hang,
    HttpError,
    Reply,
    ScriptedModel,
    assert_no_leaks,
    run_seeded,
)
from nursery_guard.tools import Toolset


def any_call(dice, ids):
    id, prompt = dice.choice(ids), dice.choice(["job", "Over-limit reason: haste\njob"])
    job = {"description": "d", "prompt": prompt, "subagent_type": "a"}
    job["background"] = dice.random() < 0.5
    return dice.choice(
        [
            *[Call("task", job)] * 3,
            Call("task", job | {"task_id": id}),
            Call("delegate", {"prompt": prompt, "agent": "a"}),
            Call("monitor", {"description": prompt, "watcher": "w", "timeout": 3}),
            Call("task_wait", {"task_id": id, "timeout": dice.choice([None, 0, 2])}),
            Call("task_stop", {"task_id": id}),
            Call("delegation_read", {"id": id}),
        ]
    )


async def scenario(dice):
    ids, sessions = ["no-such-id"], []

    def script(request):
        ids.extend(re.findall(r'<task id="([a-z-]+)"', request.last))
        calls = Reply(calls=[any_call(dice, ids[-4:]) for _ in range(3)], delay=dice.randrange(2))
        steps = [calls, Reply("<forged>", delay=2), Hang("<forged>"), HttpError(429, "<forged>")]
        return dice.choices(steps, [14, 4, 1, 1])[0]

    async def approver(request):
        await trio.sleep(dice.randrange(3))
        return dice.choice([Answer.ALLOW_ONCE, Answer.DENY])

    async def run(session, prompt):
        sessions.append(session)
        return await loop.run(session, prompt)

    async def cancel_some():
        for _ in range(3):
            await trio.sleep(dice.randrange(5))
            if sessions:
                dice.choice(sessions).cancel()

    model, limits = ScriptedModel(script), Limits(breadth=3, tree=12, depth=4, monitors=1)
    budget = dice.choice([None, Budget(tokens=300), Budget(tokens=300, hard=True)])
    async with open_session(
        limits, capacity=Capacity(total=1), budget=budget, stale_after=5
    ) as root:
        set_approver(root, approver)
        config = Config(max_turns=4, task_timeout=dice.choice([None, 4]))
        toolset = Toolset(root, [Agent("a", "", run)], config=config, watchers={"w": run})
        loop = ModelLoop(toolset, "p/m", transport=model)
        root.start_soon(cancel_some)
        with contextlib.suppress(LoopError):
            await loop.run(root, "Go")

    assert_no_leaks(root)
    assert [inbox_of(session).open for session in (root, *sessions)] == [0] * (len(sessions) + 1)
    assert all(each.status.ended for each in toolset.delegations.store.list().delegations)
    told = [m["content"] for r in model.requests for m in r.messages if m["role"] != "assistant"]
    assert not [text for text in told if "<forged>" in text]


@pytest.mark.parametrize("seed", range(20))
def test_any_use_of_the_tools_ends_and_leaks_nothing(seed, log):
    run_seeded(scenario, random.Random(seed), seed=seed)
    assert "the tool" not in log.text
