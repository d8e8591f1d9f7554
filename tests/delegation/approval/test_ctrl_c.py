import pytest
import trio

from nursery_guard import Capacity, Limits, events, open_session, start_subagent
from nursery_guard.approval import (
    Answer,
    Answered,
    Asked,
    apply_requested_limits,
    ask_to_spawn,
    ask_to_start,
    end_reported_monitors,
    register_monitor,
    reset,
    set_approver,
)
from nursery_guard.notices import Notice
from nursery_guard.testing import assert_no_leaks
from tests.ctrl_c import interrupt_everywhere
from tests.helpers import of_kind, scheduled

PLEASE = "Over-limit reason: urgent\ndo it"


async def work(session, prompt):
    await trio.sleep(10)


async def allow(request):
    await trio.sleep(1)
    return Answer.ALLOW_ONCE


async def lead(session):
    await ask_to_start(session, work, "first")
    await ask_to_spawn(session, work, PLEASE)


async def ask_twice(facts):
    seen = facts["seen"] = []
    tree = open_session(Limits(breadth=1), capacity=Capacity(total=1), observers=[seen.append])
    async with tree as root:
        facts["root"] = root
        set_approver(root, allow)
        await register_monitor(root, "outside")
        start_subagent(root, lead)
        await ask_to_start(root, work, PLEASE)
        await end_reported_monitors(root, str(Notice(task_id="outside", status="completed")))
        await root.children[0].wait()
        apply_requested_limits(root, "use 3 subagents")
        reset(root)
    await trio.lowlevel.checkpoint()


@pytest.mark.parametrize("every", [50, pytest.param(1, marks=pytest.mark.integration)])
def test_ctrl_c_at_any_call_during_an_approval_closes_each_question(every):
    def check(facts):
        seen = facts["seen"]
        assert len(of_kind(seen, Asked)) == len(of_kind(seen, Answered))
        assert len(of_kind(seen, events.Admitted)) == len(of_kind(seen, events.Ended))
        if "root" in facts:
            assert_no_leaks(facts["root"])

    assert interrupt_everywhere(ask_twice, check, every=every) > 500 / every


@scheduled(count=1)
async def test_the_approver_is_open_to_ctrl_c():
    async def approver(request):
        protected.append(trio.lowlevel.currently_ki_protected())
        return Answer.ALLOW_ONCE

    protected = []
    async with open_session(Limits(breadth=1)) as root:
        set_approver(root, approver)
        await lead(root)
    assert protected == [False]


@pytest.mark.parametrize("change", [reset, lambda root: set_approver(root, None)])
async def test_a_change_from_another_thread_is_refused(change):
    async with open_session() as root:
        set_approver(root, allow)
        with pytest.raises(RuntimeError, match="only in its own trio thread"):
            await trio.to_thread.run_sync(change, root)
