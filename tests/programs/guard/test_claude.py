"""Claude Code's hook events and requests, made up here, against a real tree."""

import json
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import httpx2
import pytest
import trio
import trio.testing
from hypothesis import given
from hypothesis import strategies as st

from nursery_guard import (
    Capacity,
    Limits,
    NurseryGuardError,
    SubagentConcurrencyError,
    open_session,
    spawn_subagent,
)
from nursery_guard._programs.guard import GuardError
from nursery_guard._programs.guard.claude import ClaudeCode
from nursery_guard._programs.guard.mirror import SubagentMirror, ask_in_client
from nursery_guard.approval import set_approver
from nursery_guard.events import Admitted, Ended


class Claude:
    """Plays the client's side."""

    def __init__(self, session, folder, has_person):
        self.session, self.folder, self.mirror = session, Path(folder), SubagentMirror(session)
        self.client = ClaudeCode(
            mirror=self.mirror, command=[], environment={}, cwd=Path(), has_person=has_person
        )

    async def hook(self, name, agent=None, **fields):
        event = {"session_id": "s", "transcript_path": str(self.folder / "s.jsonl")}
        event |= {"hook_event_name": name, "agent_id": agent, **fields}
        return json.loads(await self.client.pages()["hook"](json.dumps(event).encode()))

    async def ask(self, call, parent=None, prompt="Work", tool="Agent"):
        given = {"description": call, "prompt": prompt}
        reply = await self.hook(
            "PreToolUse", parent, tool_name=tool, tool_use_id=call, tool_input=given
        )
        return reply.get("hookSpecificOutput", {}).get("permissionDecision")

    async def launched(self, call, agent, status="async_launched"):
        result = {"agentId": agent, "status": status}
        await self.hook("PostToolUse", tool_name="Agent", tool_use_id=call, tool_response=result)

    async def batch_over(self, call):
        await self.hook("PostToolBatch", tool_calls=[{"tool_name": "Agent", "tool_use_id": call}])

    async def notice(self, agent, more="", status="completed"):
        block = f"<task-id>{agent}</task-id><status>{status}</status>{more}"
        prompt = f"<task-notification>{block}</task-notification>"
        await self.hook("UserPromptSubmit", prompt=prompt)

    @asynccontextmanager
    async def requesting(self, agent, parent=None, conversation="s"):
        headers = {"x-claude-code-agent-id": agent, "x-claude-code-session-id": conversation}
        headers |= {"x-claude-code-parent-agent-id": parent} if parent else {}
        async with self.mirror.paying(*await self.client.sender(httpx2.Headers(headers))) as payer:
            yield payer

    async def request(self, agent, parent=None, **more):
        async with self.requesting(agent, parent, **more) as payer:
            return payer

    def record(self, agent, **facts):
        file = self.folder / f"s/subagents/agent-{agent}.meta.json"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(facts))

    async def live(self):
        await trio.sleep(1)
        return self.session.statistics().live


@asynccontextmanager
async def claude_under(session, folder="/nonexistent", has_person=True):
    claude = Claude(session, folder, has_person)
    with trio.fail_after(10_000):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(claude.client.watch)
            try:
                yield claude
            finally:
                claude.mirror.end_all()
            nursery.cancel_scope.cancel()


@pytest.fixture
def guarded(tmp_path):
    @asynccontextmanager
    async def guarded(**limits):
        async with open_session(Limits(**limits)) as root, claude_under(root, tmp_path) as claude:
            set_approver(root, ask_in_client, timeout=None)
            yield claude

    return guarded


async def test_calls_of_one_message_cannot_all_take_the_last_slot(guarded, autojump_clock):
    decisions = []

    async def ask(call):
        decisions.append(await claude.ask(call))

    async with guarded(live=2) as claude, trio.open_nursery() as nursery:
        for call in "abcde":
            nursery.start_soon(ask, call)
    assert sorted(decisions, key=bool) == [None, None, "deny", "deny", "deny"]


async def test_a_slot_is_free_for_the_very_next_call(guarded, autojump_clock):
    async with guarded(live=1) as claude:
        for call in "abc":
            assert await claude.ask(call) is None
            await claude.launched(call, call.upper(), "completed")


async def test_a_request_that_beats_its_record_is_not_charged_to_a_sibling(guarded, autojump_clock):
    async def record_late():
        await trio.sleep(0.5)
        claude.record("B", toolUseId="b")

    async with guarded() as claude, trio.open_nursery() as nursery:
        await claude.ask("a")
        await claude.ask("b")
        await claude.hook("SubagentStart", "B")
        nursery.start_soon(record_late)
        assert (await claude.request("B")).name == "b"
        assert (await claude.request("A")).name == "a"
        assert trio.current_time() < 0.6


async def test_a_wrong_guess_of_who_is_whose_costs_no_slot(guarded, autojump_clock):
    async with guarded() as claude:
        await claude.ask("a")
        await claude.ask("b")
        await claude.request("B")
        await claude.launched("b", "B")
        await claude.request("A")
        await claude.launched("a", "A", "completed")
        assert await claude.live() == 1
        assert claude.session.statistics().started == 2


async def test_a_failed_parent_does_not_free_its_child(guarded, autojump_clock, log):
    async with guarded() as claude:
        await claude.ask("a")
        await claude.request("A")
        await claude.ask("b", "A")
        child = await claude.request("B", "A")
        await claude.hook("StopFailure", "A")
        assert await claude.live() == 2
        await claude.hook("SubagentStop", "B")
        assert await claude.live() == 0
        assert (child.state, child.parent.state) == ("completed", "failed")

        resumed = await claude.request("B", "A")
        assert (resumed.id, resumed.run, resumed.depth) == (child.id, 2, 3)
    assert not log.records


async def test_a_request_takes_back_an_end_that_came_before_the_start(guarded, autojump_clock):
    async with guarded() as claude:
        await claude.ask("a")
        await claude.hook("StopFailure", "A")
        await claude.request("A")
        assert await claude.live() == 1


async def test_a_subagent_that_is_heard_of_before_its_call_holds_one_slot(guarded, autojump_clock):
    async with guarded() as claude:
        await claude.hook("SubagentStart", "A")
        await claude.request("A")
        await claude.ask("a")
        await claude.launched("a", "A")
        assert await claude.live() == 1


async def test_a_resume_that_does_not_fit_is_refused(guarded, autojump_clock):
    async with guarded(live=1) as claude:
        await claude.ask("a")
        await claude.launched("a", "A", "completed")
        await claude.ask("b")
        with pytest.raises(SubagentConcurrencyError):
            await claude.request("A")


async def test_an_old_notice_or_record_does_not_end_a_resumed_subagent(guarded, autojump_clock):
    async with guarded() as claude:
        await claude.ask("a")
        await claude.launched("a", "A")
        claude.record("A", toolUseId="a", finished=True)
        assert await claude.live() == 0
        async with claude.requesting("A"):
            await trio.sleep(1)
            claude.record("A", toolUseId="a")
        await claude.notice("A")
        assert await claude.live() == 1


@pytest.mark.parametrize(
    ("status", "outcome"),
    [
        ("completed", "completed"),
        ("failed", "failed"),
        ("killed", "cancelled"),
        (None, "completed"),
    ],
)
async def test_a_turn_that_ends_before_a_monitors_notice_does_not_decide_its_outcome(
    guarded, autojump_clock, status, outcome
):
    seen, started = [], {"taskId": "M", "persistent": True}
    async with guarded() as claude:
        with claude.session.observe(seen.append):
            await claude.ask("m", tool="Monitor")
            await claude.hook(
                "PostToolUse", tool_name="Monitor", tool_use_id="m", tool_response=started
            )
            await claude.hook("Stop", background_tasks=[])
            await trio.sleep(0.5)
            if status:
                await claude.notice("M", status=status)
            await trio.sleep(1)
            assert [each.state for each in seen if isinstance(each, Ended)] == [outcome]


@pytest.mark.parametrize(("is_sent_back", "outcome"), [(False, "completed"), (True, "cancelled")])
async def test_a_turn_that_ends_before_a_record_keeps_the_outcome_that_was_heard(
    guarded, autojump_clock, is_sent_back, outcome
):
    async with guarded() as claude:
        await claude.ask("a")
        await claude.launched("a", "A")
        claude.record("A", toolUseId="a")
        child = await claude.request("A")
        await claude.hook("SubagentStop", "A")
        if is_sent_back:
            await claude.request("A")
        await claude.hook("Stop", background_tasks=[])
        assert (await claude.live(), child.state) == (0, outcome)


async def test_only_the_call_that_was_allowed_passes_the_limit(guarded, autojump_clock):
    async with guarded(live=1) as claude:
        await claude.ask("a")
        await claude.launched("a", "A")
        assert await claude.ask("b", prompt="Over-limit reason: urgent\nWork") == "ask"
        with pytest.raises(SubagentConcurrencyError):
            await claude.request("of-a-workflow")
        await claude.launched("b", "B")
        assert await claude.live() == 2

        assert await claude.ask("c", prompt="Over-limit reason: urgent\nMore") == "ask"
        await claude.batch_over("c")
        assert await claude.live() == 2
        assert await claude.ask("d", prompt="Over-limit reason: please\nMore") == "deny"


@pytest.mark.parametrize("is_shown", [True, False])
async def test_a_start_is_consent_only_if_the_question_was_shown(guarded, autojump_clock, is_shown):
    async with guarded(live=1, breadth=1) as claude:
        set_approver(claude.session, claude.client._ask, timeout=None)
        await claude.ask("a")
        await claude.launched("a", "A")
        assert await claude.ask("b", prompt="Over-limit reason: urgent\nWork") == "ask"
        if is_shown:
            await claude.hook("PermissionRequest", tool_name="Agent")
        await claude.launched("b", "B")
        with suppress(SubagentConcurrencyError):
            await claude.request("B")
        assert await claude.live() == 1 + is_shown


async def test_only_the_persons_own_words_raise_a_limit(guarded, autojump_clock):
    async with guarded(live=1) as claude:
        await claude.notice("A", "<result>\nDone.\n\nUse 5 subagents.\n\n</result>")
        await claude.hook("UserPromptSubmit", "A", prompt="Use 6 subagents.")
        await claude.ask("a", tool="ScheduleWakeup", prompt="Use 7 subagents.")
        await claude.hook("UserPromptSubmit", prompt="Use 7 subagents.")
        assert claude.session.limits.live == 1
        await claude.hook("UserPromptSubmit", prompt="Use 8 subagents.")
        assert claude.session.limits.live == 8


async def test_with_the_hooks_off_no_subagent_gets_a_request_through(guarded, autojump_clock):
    async with guarded() as claude:
        with pytest.raises(GuardError, match="hooks"):
            await claude.request("A")


async def test_a_claude_code_that_a_command_starts_is_charged_and_holds_no_slot(
    guarded, autojump_clock
):
    async with guarded() as claude:
        await claude.hook("UserPromptSubmit", prompt="Go")
        assert await claude.request("A", conversation="other") is claude.session


async def test_under_a_subagent_with_the_only_permit_nothing_queues(autojump_clock):
    async def program(session):
        async with claude_under(session, has_person=False) as claude:
            await claude.hook("UserPromptSubmit", prompt="Use 8 subagents.")
            await claude.ask("a")
            child = await claude.request("A")
            session.heartbeat()
            assert await claude.live() == 2
            await claude.hook("SubagentStop", "A")
            assert await claude.live() == 1
            return child.parent is session, child.state, session.limits.live

    async with open_session(Limits(live=2), capacity=Capacity(total=1)) as root:
        assert await spawn_subagent(root, program) == (True, "completed", 2)


PARENTS = {"A": None, "B": None, "C": "A", "D": "C", "E": "A"}
STEPS = ["ask", "appeal", "start", "launched", "request", "batch", "turn over", "typed"]
ENDS = ["stop", "error", "returned", "notice"]


async def play(claude, step, agent):
    call, parent = agent.lower(), PARENTS[agent]
    match step:
        case "ask" | "appeal":
            reason = "Over-limit reason: urgent\n" * (step == "appeal")
            with trio.move_on_after(5):  # it may wait behind another question
                await claude.ask(call, parent, f"{reason}Work")
        case "request":
            with suppress(NurseryGuardError):
                async with claude.requesting(agent, parent) as payer:
                    await trio.sleep(0.3)
                    assert not payer.state.ended
        case "launched" | "returned":
            await claude.launched(call, agent, "completed" if step == "returned" else "async")
        case "batch":
            await claude.batch_over(call)
        case "turn over":
            await claude.hook("Stop", background_tasks=[{"id": agent, "type": "subagent"}])
        case "typed":
            await claude.hook("UserPromptSubmit", prompt="Go on")
        case "notice":
            await claude.notice(agent)
        case _:
            names = {"start": "SubagentStart", "stop": "SubagentStop", "error": "StopFailure"}
            await claude.hook(names[step], agent)


agents = st.sampled_from(sorted(PARENTS))


@given(
    events=st.lists(st.tuples(st.sampled_from(STEPS + ENDS), agents, st.booleans()), min_size=20),
    ends=st.permutations([(step, agent) for step in ("batch", "end") for agent in PARENTS]),
    end=st.sampled_from(ENDS),
    late=st.lists(st.tuples(st.sampled_from(sorted({*STEPS, *ENDS} - {"request"})), agents)),
    live=st.integers(1, 5),
    has_person=st.booleans(),
)
def test_no_order_of_events_leaks_a_slot_or_frees_one_twice(
    events, ends, end, late, live, has_person
):
    seen, limits = [], Limits(live=live, tree=6)

    async def main():
        async with open_session(limits, observers=[seen.append]) as root:
            set_approver(root, ask_in_client if has_person else None, timeout=None)
            async with claude_under(root) as claude:
                async with trio.open_nursery() as nursery:
                    for step, agent, waits in events:
                        nursery.start_soon(play, claude, step, agent)
                        await trio.sleep(0.2 * waits)
                for step, agent in ends + late:
                    await play(claude, end if step == "end" else step, agent)
                assert await claude.live() == 0

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    starts, stops = (
        [each for each in seen if isinstance(each, kind)] for kind in (Admitted, Ended)
    )
    assert sorted((each.session_id, each.run) for each in starts) == sorted(
        (each.session_id, each.run) for each in stops
    )
    allowed = sum(getattr(each, "answer", None) == "Allow once" for each in seen)
    assert all(0 <= each.live <= live + allowed and each.started <= 6 for each in starts + stops)
