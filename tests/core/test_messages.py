"""An error says what went wrong, and what to do about it."""

import pytest
import trio

from nursery_guard import (
    BudgetExhaustedError,
    Capacity,
    DeadlockError,
    ResumeError,
    TreeLimitError,
    current_session,
    open_session,
    resume_subagent,
    spawn_subagent,
    start_monitor,
    start_subagent,
    wait_any,
)
from tests.helpers import scheduled, sleep


@scheduled(count=1)
async def test_a_wait_that_could_never_end():
    async with open_session(id="r") as root:
        top = start_subagent(root, sleep, name="top")
        low = start_subagent(top.session, lambda _: wait_any([top, low]), name="low")
        with pytest.raises(DeadlockError) as caught:
            await low.result()
    assert caught.value.message == (
        "'low' (r.1.1) cannot wait for 'top' (r.1) or 'low' (r.1.1), which cannot end before it "
        "does. Carry on without that result."
    )


async def test_a_second_permit():
    capacity = Capacity()
    with pytest.raises(DeadlockError) as caught:
        async with capacity.permit(None), capacity.permit(None):
            pass
    assert caught.value.message == (
        "This code already holds a permit of that Capacity, and could wait for itself. "
        "Use a second Capacity for requests."
    )


@scheduled(count=1)
async def test_a_resume_of_somebody_elses_subagent():
    async with open_session(id="r") as root:
        child = start_subagent(root, sleep)
        with pytest.raises(ResumeError) as caught:
            resume_subagent(child.session, child, sleep)
    assert caught.value.message == (
        "'sleep' (r.1) is not a direct subagent of 'sleep' (r.1). "
        "Resume one of your own, or start a new one."
    )


async def test_a_call_from_another_thread():
    async with open_session() as root:
        with pytest.raises(RuntimeError) as caught:
            await trio.to_thread.run_sync(root.heartbeat)
    assert str(caught.value) == (
        "a session can be used only in its own trio thread: go through trio.from_thread.run_sync, "
        "or from asyncio through portal.call, nursery_guard.aio.run or nursery_guard.bridge.to_trio"
    )


async def test_no_session():
    with pytest.raises(RuntimeError) as caught:
        current_session()
    assert str(caught.value) == "there is no current session: call this inside open_session()"


async def test_nothing_to_wait_for():
    with pytest.raises(ValueError, match=r"^children is empty, so there is nothing to wait for$"):
        await wait_any([])


def test_a_batch_that_cannot_fit_in_the_tree():
    assert TreeLimitError(spawner_id="r", started=1, limit=5, wanted=9).message == (
        "Tree limit reached: 1 of 5 subagents have been started, and finished ones still count. "
        "This needs 9, so none was begun. Use fewer items, or a higher limit."
    )


@pytest.mark.parametrize("start", [spawn_subagent, start_monitor])
async def test_a_parent_that_is_no_session(start):
    with pytest.raises(TypeError, match=r"^parent must be a Session, not 'r'$"):
        await start("r", sleep)


def test_a_quotas_refusal_names_the_quota():
    refusal = BudgetExhaustedError(spawner_id="r", unit="usd", used=5, limit=5, quota="team")
    assert "5 of 5 dollars in the quota 'team' are spent" in refusal.message
    assert (refusal.quota, refusal.budget_of) == ("team", None)
