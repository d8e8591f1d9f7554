from contextlib import asynccontextmanager

import pytest
import trio
from mcp import types

from nursery_guard._app.mcp import calls
from tests.app.mcp.harness import (
    NEW,
    OLD,
    URGENT,
    Person,
    cancel_request,
    connected,
    id_in,
    job,
    on_both_protocols,
    text,
)
from tests.helpers import scheduled

ALLOW = Person().reply


@asynccontextmanager
async def full(*args, **options):
    """A server whose one slot is taken."""
    async with connected(*args, breadth=1, **options) as server:
        await server.call("task", job(1e6, background=True))
        await trio.sleep(1)
        server.started.clear()
        yield server


async def one_round(server, arguments, question=None, reply=ALLOW):
    """One request on the newer protocol, which replies to `question` if there is one."""
    more = question and {
        "request_state": question.request_state,
        "input_responses": dict.fromkeys(question.input_requests, reply),
    }
    session = server.client.session
    return await session.call_tool("task", arguments, allow_input_required=True, **more or {})


@on_both_protocols
@scheduled(count=2)
async def test_allow_once_starts_one_subagent_once(tmp_path, protocol):
    person = Person(delay=30)
    async with full(tmp_path, protocol, person) as server:
        assert "slept 900" in text(await server.call("task", job(f"{URGENT}900")))
        assert "Breadth limit reached" in text(await server.call("task", job(3)))
        assert server.started == ["900"]
        assert server.root.statistics().started == 2
    [form] = person.asked
    assert 'Its reason: "the site is down"' in form.message
    choices = form.requested_schema["properties"]["answer"]["enum"]
    assert choices == ["Allow once", "No limit this session", "Deny"]


@on_both_protocols
@scheduled(count=1)
async def test_the_person_can_lift_the_limit(tmp_path, protocol):
    async with full(tmp_path, protocol, Person("No limit this session")) as server:
        await server.call("task", job(f"{URGENT}2"))
        assert "slept 3" in text(await server.call("task", job(3)))


@on_both_protocols
@pytest.mark.parametrize(
    ("person", "words"),
    [
        (Person("Deny"), "again. Breadth"),
        (Person("Deny", note="Allow once"), '"Deny: Allow once"'),
        (Person("not today"), '"not today"'),
        (Person(None), "again. Breadth"),
        (Person(action="decline"), "again. Breadth"),
        (Person(action="cancel"), "again. Breadth"),
        (Person(delay=301), "Nobody answered in time"),
        (Person(delay=86400), "Nobody answered in time"),
        (None, "cannot put questions"),
    ],
)
@scheduled(count=1)
async def test_anything_else_is_a_denial(tmp_path, protocol, person, words):
    async with full(tmp_path, protocol, person) as server:
        result = await server.call("task", job(f"{URGENT}2"))
        assert result.is_error
        assert "was denied" in text(result)
        assert words in text(result)
        assert server.started == []


@on_both_protocols
@scheduled(count=1)
async def test_a_client_that_can_only_open_links_is_not_asked(tmp_path, protocol):
    links = types.ElicitationCapability(url=types.UrlElicitationCapability())
    options = {"elicitation_capabilities": links}
    async with full(tmp_path, protocol, Person(), client_options=options) as server:
        assert "cannot put questions" in text(await server.call("task", job(f"{URGENT}2")))


@on_both_protocols
@scheduled(count=3)
async def test_parallel_calls_each_get_the_answer_to_their_own_question(tmp_path, protocol):
    results = {}

    async def person(context, params):
        return Person("Allow once" if 'task: "3"' in params.message else "Deny").reply

    async def call(seconds):
        results[seconds] = (await server.call("task", job(f"{URGENT}{seconds}"))).is_error

    async with full(tmp_path, protocol, person) as server, trio.open_nursery() as nursery:
        for seconds in 2, 3, 4:
            nursery.start_soon(call, seconds)
    assert results == {2: True, 3: False, 4: True}
    assert server.started == ["3"]


@on_both_protocols
@scheduled(count=2)
async def test_a_deep_subagent_asks_through_the_foreground_call(tmp_path, protocol):
    person = Person(delay=100)
    async with connected(tmp_path, protocol, person, breadth=1) as server:
        assert text(await server.call("task", job("1x5", "manager"))).count("slept 1") == 5
        assert server.root.statistics().started == 7
    assert [form.message[:15] for form in person.asked] == ["A level-2 agent"] * 5


@pytest.mark.parametrize(
    ("protocol", "silence", "asked_meanwhile", "outcome"),
    [(OLD, 400, 1, "slept 1"), (NEW, 200, 0, "slept 1"), (NEW, 400, 0, "Nobody answered in time")],
)
@scheduled(count=2)
async def test_a_deep_subagent_asks_with_no_call_open(
    tmp_path, protocol, silence, asked_meanwhile, outcome
):
    person = Person()
    async with connected(tmp_path, protocol, person, breadth=1) as server:
        id = id_in(await server.call("task", job("1x1", "manager", background=True)))
        await trio.sleep(silence)
        assert len(person.asked) == asked_meanwhile
        assert outcome in text(await server.call("task_wait", {"task_id": id}))


@scheduled(count=1)
async def test_a_call_is_denied_more_questions_than_a_client_takes(tmp_path):
    async with connected(tmp_path, NEW, Person(), breadth=1) as server:
        result = text(await server.call("task", job("1x11", "manager")))
        assert result.count("slept 1") == 10
        assert "no more questions" in result


@scheduled(count=4)
async def test_a_question_leaves_other_calls_alone_while_its_own_is_open(tmp_path):
    results = []

    async def other():
        results.append(await one_round(server, job(5)))

    async with connected(tmp_path, NEW, Person(), live=1) as server, trio.open_nursery() as nursery:
        nursery.start_soon(other)
        await trio.sleep(1)
        assert (await one_round(server, job(f"{URGENT}2"))).input_requests
    assert "slept 5" in text(results[0])


@scheduled(count=1)
async def test_a_reply_counts_once_and_only_for_the_call_that_was_asked_about(tmp_path):
    asked, other = job(f"{URGENT}2"), job(f"{URGENT}3")
    async with full(tmp_path, NEW, Person()) as server:
        question = await one_round(server, asked)
        unknown = question.model_copy(update={"request_state": "from before a restart"})
        assert "nothing was done" in text(await one_round(server, asked, unknown))
        assert "nothing was done" in text(await one_round(server, other, question))
        assert "slept 2" in text(await one_round(server, asked, question))
        assert "nothing was done" in text(await one_round(server, asked, question))
        unasked = question.model_copy(update={"request_state": None})
        assert (await one_round(server, other, unasked)).input_requests
        assert server.started == ["2"]


@scheduled(count=1)
async def test_a_late_reply_does_not_answer_the_next_question(tmp_path):
    first, second = job(f"{URGENT}2"), job(f"{URGENT}3")
    async with full(tmp_path, NEW, Person()) as server:
        old = await one_round(server, first)
        await trio.sleep(301)
        await one_round(server, second)
        assert "Nobody answered in time" in text(await one_round(server, first, old))
        await trio.sleep(10)
        assert server.started == []


@scheduled(count=1)
async def test_a_call_whose_client_does_not_come_back_is_stopped(tmp_path):
    async with connected(tmp_path, NEW, Person(), breadth=1) as server:
        question = await one_round(server, job("500x1", "manager"))
        await trio.sleep(359)
        assert server.root.statistics().live == 2
        await trio.sleep(2)
        assert server.root.statistics().live == 0
        assert "was stopped" in text(await one_round(server, job("500x1", "manager"), question))


@scheduled(count=2)
async def test_a_cancel_that_crossed_a_question_stops_the_call(tmp_path):
    async with connected(tmp_path, NEW, Person(), breadth=1) as server:
        await one_round(server, job("0x1", "manager"))
        for request in range(10):
            await cancel_request(server.client, request)
        assert server.root.statistics().live == 0


@scheduled(count=1)
async def test_a_question_that_another_call_dropped_is_put_again(tmp_path):
    async with connected(tmp_path, NEW, Person(), breadth=1) as server:
        id = id_in(await server.call("task", job("1x1", "manager", background=True)))
        await trio.sleep(2)
        assert (await one_round(server, {})).input_requests
        for request in range(10):
            await cancel_request(server.client, request)
        assert "slept 1" in text(await server.call("task_wait", {"task_id": id}))


@scheduled(count=1)
async def test_only_the_latest_calls_are_kept_for_a_reply(tmp_path, monkeypatch):
    monkeypatch.setattr(calls, "MOST_PARKED", 1)
    first, second = job(f"{URGENT}2"), job(f"{URGENT}3")
    async with full(tmp_path, NEW, Person()) as server:
        old = await one_round(server, first)
        new = await one_round(server, second)
        assert "nothing was done" in text(await one_round(server, first, old))
        assert "slept 3" in text(await one_round(server, second, new))


@scheduled(count=2)
async def test_a_cancel_withdraws_an_open_question_on_the_older_protocol(tmp_path):
    async with full(tmp_path, OLD, Person(delay=10)) as server:
        with trio.move_on_after(5):
            await server.call("task", job(f"{URGENT}2"))
        await trio.sleep(60)
        assert server.started == []
