"""The same calls show a model the same text, so that a stored run can be replayed."""

import random

import trio

from nursery_guard import open_session, spawn_subagent
from nursery_guard.agents import presets
from nursery_guard.notices import inbox_of
from nursery_guard.store import Store
from nursery_guard.testing import run_seeded
from nursery_guard.tools import Tool, Toolset
from tests.delegation.tools.conftest import task
from tests.helpers import forever


async def dump(session) -> str:
    """Give a long text."""
    return "x" * 30_000


async def all_that_is_shown(seed, folder):
    delays, shown = random.Random(seed), {}

    async def turn(session, calls):
        """Make the calls at once, each with a head start on the next, as a model loop does."""
        texts = [None] * len(calls)

        async def call(place, task_status):
            task_status.started()
            texts[place] = (await toolset.call(session, *calls[place])).text

        async with trio.open_nursery() as nursery:
            for place in range(len(calls)):
                await nursery.start(call, place)
        return texts

    async def run(session, prompt):
        await trio.sleep(delays.uniform(0, 5))
        if prompt == "overrun":
            await spawn_subagent(session, forever, timeout=1)
        if prompt.startswith("branch"):
            shown[prompt] = [
                toolset.instructions(session),
                toolset.schemas(session),
                await turn(session, [("task", task("leaf"))] * 2 + [("dump", {})]),
                await toolset.delegations.recap(session),
            ]
        return prompt

    async with open_session(id=f"root{seed}") as root:
        store = Store(folder, session=root.id)
        toolset = Toolset(root, presets(run), store=store, tools=[Tool(dump, access=())])
        prompts = ("branch 1", "branch 2", "overrun")
        foreground = await turn(root, [("task", task(prompt)) for prompt in prompts])
        calls = [("task", task(prompt, background=True)) for prompt in ("a", "overrun")]
        calls += [("delegate", {"prompt": p, "agent": "explore"}) for p in ("a", "a", "overrun")]
        background = await turn(root, calls)
        await trio.sleep(60)
        return shown, foreground, background, [*map(str, inbox_of(root).drain())]


def test_neither_the_roots_id_nor_timing_changes_what_a_model_is_shown(tmp_path):
    first, *others = (run_seeded(all_that_is_shown, n, tmp_path, seed=n) for n in range(5))
    assert all(other == first for other in others)
    shown, _, background, notices = first
    leaves = [text for branch in shown.values() for text in branch[2][:2]]
    assert (len(set(leaves)), len(set(background)), len(notices)) == (4, 5, 6)
