"""Trees of real pydantic-ai agents, whose model always asks for three subagents at once."""

import asyncio

import pydantic_ai as ai
import pytest
import trio
from pydantic_ai.models.function import FunctionModel

from nursery_guard import (
    Capacity,
    Limits,
    SpawnRefusedError,
    State,
    current_session,
    events,
    spawn_subagent,
    start_subagent,
)
from nursery_guard.bridge import to_asyncio, to_trio
from tests.helpers import of_kind
from tests.places.bridge.helpers import Hang, bridged, other_tasks


def runaway(before_asking, threaded=False):
    """A subagent that answers with its tools' answers: at bottom, the gates that refused."""

    async def model(messages, info):
        if len(messages) == 1:
            await before_asking(current_session())
            return ai.ModelResponse([ai.ToolCallPart("spawn") for _ in range(3)])
        return ai.ModelResponse([ai.TextPart(" ".join(p.content for p in messages[-1].parts))])

    async def spawn() -> str:
        try:
            return await to_trio(spawn_subagent, current_session(), run)
        except SpawnRefusedError as refusal:
            return refusal.gate

    async def run(session):
        return (await to_asyncio(agent.run, "Go.")).output

    tool = ai.Tool((lambda: asyncio.run(spawn())) if threaded else spawn, name="spawn")
    agent = ai.Agent(FunctionModel(model), tools=[tool])
    return run


async def nothing(session):
    pass


@pytest.mark.parametrize("threaded", [False, True])
async def test_three_levels_run_on_one_permit_and_stop_at_the_depth_limit(threaded):
    async with bridged(Limits(depth=3), capacity=Capacity(total=1)) as root:
        assert (await runaway(nothing, threaded)(root)).split() == ["depth"] * 27
    assert root.statistics().started == 3 + 9


async def test_the_tree_limit_holds():
    async with bridged(Limits(depth=10, tree=5)) as root:
        assert set((await runaway(nothing)(root)).split()) == {"tree"}
    assert root.statistics().started == 5


async def test_the_breadth_limit_holds():
    refused = {}

    def watch(event):
        if isinstance(event, events.Refused):
            refused.setdefault(event.session_id, trio.Event()).set()

    async def stay_until_a_sibling_is_refused(session):
        if session.parent is not None:
            await to_trio(lambda: refused.setdefault(session.parent.id, trio.Event()).wait())

    async with bridged(Limits(depth=3, breadth=2), observers=[watch]) as root:
        gates = (await runaway(stay_until_a_sibling_is_refused)(root)).split()
    assert (gates.count("breadth"), root.statistics().started) == (1 + 2, 2 + 4)


@pytest.mark.parametrize("threaded", [False, True])
async def test_nothing_is_alive_after_a_cancel(threaded, log):
    seen, leaves = [], [Hang() for _ in range(9)]
    unused = iter(leaves)

    async def hang_at_the_bottom(session):
        if session.depth == 4:
            await next(unused).in_asyncio()

    async with bridged(observers=[seen.append]) as root:
        top = start_subagent(root, runaway(hang_at_the_bottom, threaded))
        for leaf in leaves:
            await leaf.started.seen_in_trio()
        top.cancel()
        await top.wait()
        assert all(leaf.cleaning.is_set() for leaf in leaves)
        assert (root.statistics().live, await to_asyncio(other_tasks)) == (0, set())
    assert [end.state for end in of_kind(seen, events.Ended)] == [State.CANCELLED] * 13
    assert log.records == []


async def test_a_models_error_climbs_three_levels_as_itself():
    error = ConnectionError()

    async def fail_at_the_bottom(session):
        if session.id == "root.1.1":
            raise error

    async with bridged(Limits(depth=3), id="root") as root:
        with pytest.raises(ConnectionError) as caught:
            await runaway(fail_at_the_bottom)(root)
    assert caught.value is error
