"""The services under Ctrl-C, in the wrong thread, and with objects that raise when looked at."""

import dataclasses
import functools
import itertools

import pytest
import trio

from nursery_guard import open_session, start_subagent
from nursery_guard.agents import presets
from nursery_guard.delegations import Delegations
from nursery_guard.notices import Notice, inbox_of, send
from nursery_guard.store import Store
from nursery_guard.tools import Tool, ToolError, ToolResult, Toolset
from tests.ctrl_c import interrupt_everywhere
from tests.delegation.tools.conftest import either_way, in_background, obey, task
from tests.helpers import scheduled, sleep

SAMPLED_OR_WHOLE = pytest.mark.parametrize(
    "every", [100, pytest.param(1, marks=pytest.mark.integration)]
)


@SAMPLED_OR_WHOLE
def test_ctrl_c_during_a_delegation_loses_no_result_and_posts_no_false_notice(tmp_path, every):
    folders = (tmp_path / str(number) for number in itertools.count())

    async def scenario(facts):
        async def run(session, prompt):
            facts["began"] = True
            session.heartbeat("notes")
            facts["partial"] = True
            await trio.sleep(2)
            facts["returned"] = True
            return "research"

        async def summariser(result):
            return "Title", "Summary"

        facts["notices"] = []
        facts["store"] = store = Store(next(folders), project="p", session="s")
        async with open_session() as root:
            facts["inbox"] = inbox_of(root)
            toolset = Toolset(root, presets(run), store=store, summariser=summariser)
            id = await in_background(toolset, root, "delegate", "x")
            facts["notices"] += await facts["inbox"].receive()
            await toolset.call(root, "delegation_read", {"id": id})

    def check(facts):
        if "inbox" not in facts:
            return
        store, inbox = facts["store"], facts["inbox"]
        notices = [notice for notice in facts["notices"] + inbox.drain() if notice.ended]
        records = store.list().delegations
        assert inbox.open == 0
        assert [notice.task_id for notice in notices] == [record.id for record in records]
        assert records or "began" not in facts
        for notice in notices:
            record, body = store.read(notice.task_id)
            if "returned" in facts:
                assert (notice.status, record.status, body) == ("completed", "complete", "research")
            else:
                assert (notice.status, record.status) == ("stopped", "cancelled")
                assert body == "notes" or "partial" not in facts

    assert interrupt_everywhere(scenario, check, every=every) > 500 / every


@SAMPLED_OR_WHOLE
def test_ctrl_c_among_tasks_and_messages_leaves_every_count_true(tmp_path, every):
    folders = (tmp_path / str(number) for number in itertools.count())

    async def scenario(facts):
        store = Store(next(folders), project="p", session="s")
        async with open_session() as root:
            facts["inbox"], facts["root"] = inbox_of(root), root
            toolset = Toolset(root, presets(obey), store=store)
            id = (await toolset.call(root, "task", task("hang"), reply_within=1)).task_id
            await toolset.call(root, "task_send", {"task_id": id, "message": "hello"})
            facts["sent"] = True
            await toolset.call(root, "task_wait", {"task_id": id, "timeout": 1})
            await toolset.call(root, "task_stop", {"task_id": id})
            with trio.move_on_after(1):
                await toolset.call(root, "task", task("hang", task_id=id))

    def check(facts):
        if "inbox" in facts:
            notices = facts["inbox"].drain()
            assert (facts["inbox"].open, facts["root"].statistics().live) == (0, 0)
            assert {notice.status for notice in notices} <= {None, "stopped"}
            assert sum(notice.type == "undelivered" for notice in notices) >= ("sent" in facts)

    assert interrupt_everywhere(scenario, check, every=every) > 500 / every


async def test_use_from_another_thread_is_refused_before_anything_changes(tree):
    async with tree() as (root, toolset):
        inbox, delegations = inbox_of(root), toolset.delegations
        id = await in_background(toolset, root, "delegate", "hang")
        child = root.children[0]
        misuses = [
            inbox.drain,
            inbox.expect,
            functools.partial(inbox.watch, child),
            functools.partial(inbox.post, Notice(task_id="x")),
            functools.partial(inbox.dismiss, id),
            functools.partial(send, child, "hello"),
        ]
        waits = [
            (inbox.receive,),
            (toolset.call, root, "task_stop", {"task_id": id}),
            (toolset.agents.start, root, "explore", "x"),
            (delegations.delegate, root, "explore", "x"),
            (delegations.read, root, id),
            (delegations.stop, root, id),
            (delegations.list,),
            (delegations.recap, root),
        ]
        for misuse in misuses + [functools.partial(trio.run, *wait) for wait in waits]:
            with pytest.raises(RuntimeError, match="only in its own trio thread"):
                await trio.to_thread.run_sync(misuse)
        assert (inbox.open, inbox.drain(), inbox_of(child.session).drain()) == (1, [], [])
        assert (root.children, child.state) == ((child,), "running")
        root.cancel()
    notice, _ = await trio.to_thread.run_sync(inbox.drain)  # now that the tree has closed
    assert notice.task_id == id


async def test_file_work_does_not_queue_behind_the_users_threads(tree):
    limiter = trio.to_thread.current_default_thread_limiter()
    limiter.total_tokens = 1
    await limiter.acquire_on_behalf_of("a slow request")
    async with tree() as (root, toolset):
        with trio.fail_after(30):
            id = await in_background(toolset, root, "delegate", "x")
            await inbox_of(root).receive()
            assert ">x<" in (await toolset.call(root, "delegation_read", {"id": id})).text
            assert id in (await toolset.call(root, "delegation_list")).text
            assert (await toolset.delegations.recap(root)).startswith("Nothing is running")


def refuse(*args):
    raise SystemExit("do not look at me")


class Opaque:
    __str__ = __repr__ = __bool__ = __len__ = __eq__ = __format__ = refuse


class OddText(str):
    __str__ = __bool__ = __len__ = __getitem__ = split = lstrip = replace = encode = refuse


class BodyError(Exception):
    def __getattr__(self, name):
        return {}[name]

    def __bool__(self):
        raise ValueError


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


class MuteError(ToolError):
    __str__ = refuse


ERRORS = {
    "BodyError: 7": lambda: BodyError(7),
    "FrozenError: 7": lambda: FrozenError(7),
    "MuteError": MuteError,
    "KeyError: 7": lambda: ExceptionGroup("outer", [ExceptionGroup("inner", [KeyError(7)])]),
}


@either_way
@scheduled(count=1)
async def test_a_result_of_an_odd_kind_of_text_is_delivered(tree, tool):
    async def run(session, prompt):
        return OddText("found")

    async with tree(run) as (root, toolset):
        id = await in_background(toolset, root, tool, "x")
        assert (await inbox_of(root).receive())[0].summary == "found"
        assert ">found<" in (await toolset.call(root, "task_wait", {"task_id": id})).text


@either_way
@pytest.mark.parametrize("cause", ERRORS)
@scheduled(count=1)
async def test_a_model_is_told_the_real_cause_whatever_the_error_and_the_partial(tree, tool, cause):
    async def run(session, prompt):
        session.heartbeat(Opaque())
        await trio.sleep(5)
        raise ERRORS[cause]()

    async with tree(run) as (root, toolset):
        id = await in_background(toolset, root, tool, "x")
        poll = await toolset.call(root, "task_wait", {"task_id": id, "timeout": 1})
        assert "Opaque that could not be shown" in poll.text
        notice, _ = await inbox_of(root).receive()
        result = await toolset.call(root, "task_wait", {"task_id": id})
    assert (notice.status, result.state) == ("failed", "error")
    assert cause in notice.error
    assert cause in result.text


@scheduled(count=1)
async def test_a_partial_that_cannot_be_shown_does_not_replace_what_was_saved(tree):
    async def run(session, prompt):
        for partial in ("notes", Opaque()):
            session.heartbeat(partial)
            await trio.sleep(5)
        raise KeyError

    async with tree(run) as (root, toolset):
        id = await in_background(toolset, root, "delegate", "x")
        assert (await toolset.delegations.read(root, id))[1] == "notes"


@scheduled(count=1)
async def test_a_watched_child_that_returns_anything_is_announced_as_completed():
    async with open_session() as root:
        inbox_of(root).watch(start_subagent(root, sleep, 1, Opaque()))
        notice, _ = await inbox_of(root).receive()
    assert (notice.status, notice.error) == ("completed", None)


@pytest.mark.parametrize("cause", ERRORS)
@scheduled(count=1)
async def test_no_exception_of_a_tool_or_a_summariser_gets_out(tree, cause):
    async def broken(session):
        """Fail."""
        raise ERRORS[cause]()

    async with tree(tools=[Tool(broken, access=(), timeout=5)]) as (root, toolset):
        result = await toolset.call(root, "broken")
        assert (result.is_error, cause in result.text) == (True, True)
        store = toolset.delegations.store
        delegations = Delegations(root, toolset.agents, store, summariser=broken)
        id = await delegations.delegate(root, "explore", "found")
        assert (await delegations.read(root, id))[1] == "found"


@pytest.mark.parametrize(
    ("make", "is_error"),
    [
        (lambda: OddText("fine"), False),
        (lambda: ToolResult(OddText("fine")), False),
        (lambda: ToolResult(Opaque()), True),
        (Opaque, True),
    ],
)
async def test_whatever_a_tool_returns_the_caller_gets_plain_text(tree, make, is_error):
    async def odd(session):
        """Return something odd."""
        return make()

    async with tree(tools=[Tool(odd, access=())]) as (root, toolset):
        result = await toolset.call(root, "odd")
    assert (type(result.text), result.is_error) == (str, is_error)
