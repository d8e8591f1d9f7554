import asyncio

import pytest

from nursery_guard import BudgetExhaustedError, Limits, aio
from nursery_guard.meter import async_client
from nursery_guard.portals import in_thread
from tests.helpers import output_after_ctrl_c
from tests.metering.helpers import post
from tests.metering.provider import Provider


def test_items_run_on_the_callers_loop_and_a_refusal_is_typed():
    provider = Provider(output=300)
    http = async_client(transport=provider.transport)

    async def ask(portal):
        (await post(http)).raise_for_status()

    async def fn(portal, turns):
        await portal.spawn(ask)
        async with aio.open_session() as inner:
            await inner.spawn(ask)
        for _ in range(turns):
            await ask(portal)
        return portal.depth, asyncio.get_running_loop()

    async def main():
        rows = await aio.sweep(fn, [0, 9], usd_each=0.01, limits=Limits(depth=2))
        assert rows[0].value == (1, asyncio.get_running_loop())
        return rows

    rows = asyncio.run(main())
    assert [(row.requests, row.subagents) for row in rows] == [(2, 2), (3, 2)]
    assert isinstance(rows[1].error, BudgetExhaustedError)
    assert sum(row.usd for row in rows) == pytest.approx(provider.usd)


def test_a_function_may_have_another_place():
    rows = asyncio.run(aio.sweep(in_thread(lambda portal, item: item.upper()), "ab"))
    assert [row.value for row in rows] == ["A", "B"]


def test_a_cancel_waits_for_the_cleanup_and_begins_no_more():
    cleaned = []

    async def main():
        async def fn(portal, item):
            try:
                await both_began.wait()
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0.01)
                cleaned.append(item)

        both_began = asyncio.Barrier(3)
        sweeping = asyncio.create_task(aio.sweep(fn, range(5), parallel=2))
        await both_began.wait()
        sweeping.cancel()
        with pytest.raises(asyncio.CancelledError):
            await sweeping
        assert sorted(cleaned) == [0, 1]

    asyncio.run(main())


@pytest.mark.integration
@pytest.mark.parametrize(
    ("library", "start"),
    [
        ("trio", "trio.run(sweep, fn, range(9))"),
        ("asyncio", "asyncio.run(aio.sweep(fn, range(9)))"),
    ],
)
def test_ctrl_c_comes_out_after_the_cleanup(library, start):
    program = f"""
import asyncio, trio
from nursery_guard import aio
from nursery_guard.sweeps import sweep

began, ended = [], []

async def fn(session, item):
    try:
        began.append(item)
        if len(began) == 8:
            print("ready", flush=True)
        await {library}.sleep(600)
    finally:
        ended.append(item)

try:
    {start}
except KeyboardInterrupt:
    print(len(began), len(ended))
"""
    assert output_after_ctrl_c(program, timeout=60) == "8 8\n"
