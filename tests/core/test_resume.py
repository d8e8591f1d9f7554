import pytest
import trio

from nursery_guard import (
    DepthLimitError,
    Limits,
    ResumeError,
    SubagentConcurrencyError,
    TreeLimitError,
    open_session,
    resume_subagent,
    start_monitor,
    start_subagent,
)
from nursery_guard.testing import assert_no_leaks
from tests.helpers import fail, forever, scheduled, sleep


@scheduled
async def test_only_a_direct_subagent_can_be_resumed():
    async with open_session() as root:
        child = start_subagent(root, sleep)
        grandchild = start_subagent(child.session, sleep)
        with pytest.raises(ResumeError, match="not a direct subagent of 'root'"):
            resume_subagent(root, grandchild, sleep)
        with pytest.raises(ResumeError, match="is a monitor"):
            resume_subagent(root, start_monitor(root, forever), sleep)
        with pytest.raises(TypeError, match=r"^child must be a Subagent"):
            resume_subagent(root, child.id, sleep)
        with pytest.raises(TypeError, match=r"^parent must be a Session"):
            resume_subagent(None, grandchild, sleep)


@scheduled
async def test_an_ended_child_passes_breadth_again_but_not_tree():
    async with open_session(Limits(breadth=1, tree=2)) as root:
        first = start_subagent(root, sleep, 1, "one", name="n", model="a/b")
        await first.wait()
        other = start_subagent(root, sleep)
        with pytest.raises(SubagentConcurrencyError) as caught:
            resume_subagent(root, first, sleep)
        second = resume_subagent(root, first, sleep, 1, "two", grant=root.grant(caught.value))
        assert (second.id, second.name, second.session.model) == (first.id, "n", "a/b")
        assert (second.session.depth, second.session.run, root.statistics().live) == (2, 2, 2)
        assert (await second.result(), await first.result()) == ("two", "one")
        await other.wait()
        third = resume_subagent(root, first, sleep, name="m", model="c/d")
        assert (third.name, third.session.model, third.session.run) == ("m", "c/d", 3)
    assert root.statistics().started == 2


@scheduled
async def test_a_child_that_never_began_is_counted_when_it_is_resumed():
    async with open_session(Limits(tree=1)) as root:
        unborn = start_subagent(root, sleep)
        unborn.cancel()
        await unborn.wait()
        await start_subagent(root, sleep).wait()
        with pytest.raises(TreeLimitError):
            resume_subagent(root, unborn, sleep)
        root.reset_started()
        again = resume_subagent(root, unborn, sleep)
        assert root.statistics().started == 1
        again.cancel()
    assert root.statistics().started == 0


@scheduled
async def test_resuming_is_no_way_round_the_depth_limit():
    async def first(session):
        session.cancel()
        unborn.append(start_subagent(session, sleep))

    async def second(session):
        assert resume_subagent(session, unborn[0], sleep)

    unborn = []
    async with open_session(Limits(depth=2)) as root:
        child = start_subagent(root, first)
        await child.wait()
        with pytest.raises(DepthLimitError):
            await resume_subagent(root, child, second).result()
        root.set_limits(Limits(depth=3))
        await resume_subagent(root, child, second).result()


@scheduled
async def test_a_running_child_is_followed_in_the_same_slot():
    async with open_session(Limits(breadth=1, tree=1)) as root:
        first = start_subagent(root, fail, KeyError(), 2)
        second = resume_subagent(root, first, sleep, 3, "two")
        await trio.sleep(1)
        assert (first.state, second.state, root.statistics().live) == ("running", "queued", 1)
        with pytest.raises(KeyError):
            await first.result()
        assert root.statistics().live == 1
        assert (await second.result(), trio.current_time()) == ("two", 5)
        assert_no_leaks(root)


@scheduled
async def test_cancel_drops_later_runs_and_leaves_earlier_ones():
    async with open_session() as root:
        first = start_subagent(root, sleep, 5)
        second, third = (resume_subagent(root, first, forever) for _ in range(2))
        await trio.sleep(1)
        second.cancel()
        fourth = resume_subagent(root, third, sleep, 1)
        await third.wait()
        assert trio.current_time() == 1
    assert [run.state for run in (first, second, third, fourth)] == [
        "completed",
        "cancelled",
        "cancelled",
        "completed",
    ]
    assert trio.current_time() == 6


@scheduled
async def test_a_resumed_run_can_be_linked():
    async def main():
        async with open_session() as root:
            resume_subagent(root, start_subagent(root, sleep), fail, KeyError(), linked=True)

    with pytest.raises(KeyError):
        await main()


@scheduled
async def test_a_lower_depth_limit_does_not_stop_a_resume_of_one_that_has_run():
    async with open_session() as root:
        child = start_subagent(root, sleep)
        await child.wait()
        root.set_limits(Limits(depth=1))
        assert await resume_subagent(root, child, sleep, 1, "again").result() == "again"


@scheduled
async def test_a_resume_under_a_cancelled_session_keeps_the_id_and_never_runs():
    async with open_session() as root:
        child = start_subagent(root, sleep)
        root.cancel()
        again = resume_subagent(root, child, fail, AssertionError())
    assert (again.id, again.session.run, again.state) == (child.id, 2, "cancelled")


@scheduled
async def test_a_run_whose_helper_is_already_in_a_wait_starts_as_waiting():
    async with open_session() as root:
        other = start_subagent(root, sleep, 9)
        second = resume_subagent(root, start_subagent(root, sleep, 2), sleep, 5)
        second.session.start_soon(other.wait)
        await trio.sleep(1)
        assert second.state == "queued"
        await trio.sleep(2)
        assert second.state == "waiting"
