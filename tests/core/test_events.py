import contextlib

import attrs
import pytest
import trio

from nursery_guard import (
    Budget,
    Limits,
    SpawnRefusedError,
    current_session,
    events,
    open_session,
    resume_subagent,
    spawn_subagent,
    start_monitor,
    start_subagent,
)
from tests.helpers import fail, forever, of_kind, scheduled, sleep


@scheduled
async def test_the_story_of_one_tree():
    async def work(session):
        await trio.sleep(1)
        session.heartbeat("half")
        session.heartbeat()
        await trio.sleep(1)
        raise KeyError("k")

    seen, limits = [], Limits(breadth=1)
    async with open_session(id="r", observers=[seen.append]) as root:
        root.set_limits(limits)
        child = start_subagent(root, work, model="a/b")
        with pytest.raises(SpawnRefusedError) as caught:
            start_subagent(root, sleep)
        await trio.sleep(5)
        with pytest.raises(KeyError):
            await child.result()
        root.reset_started()
    root.set_limits(Limits())
    root.reset_started()

    def story(kind, id, time, **fields):
        return kind(session_id=id, time=time, **fields)

    place = {"parent_id": "r", "parent_run": 1, "depth": 2, "is_monitor": False}
    counts = {"running": 1, "live": 1, "started": 1, "monitors": 0}
    why = {"gate": "breadth", "count": 1, "limit": 1, "retryable": True}
    assert seen == [
        story(events.Opened, "r", 0, limits=Limits()),
        story(events.LimitsChanged, "r", 0, limits=limits),
        story(events.Admitted, "r.1", 0, name="work", model="a/b", **place, **counts),
        story(events.Refused, "r", 0, name="sleep", message=str(caught.value), **why),
        story(events.StateChanged, "r.1", 0, previous="queued", state="running"),
        story(events.Progress, "r.1", 1, partial="half"),
        story(events.Progress, "r.1", 1),
        story(events.StateChanged, "r.1", 2, previous="running", state="stopping"),
        story(
            events.Ended,
            "r.1",
            2,
            state="failed",
            error="KeyError: 'k'",
            live=0,
            started=1,
            monitors=0,
        ),
        story(events.StartedReset, "r", 5),
        story(events.Closed, "r", 5, state="completed", error=None),
    ]
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        seen[0].time = 1


@scheduled
async def test_events_tell_the_runs_of_one_id_apart():
    async def second(session):
        session.heartbeat()
        session.charge(1)
        start_monitor(session, forever)
        with pytest.raises(SpawnRefusedError):
            start_subagent(session, sleep)

    async with open_session(Limits(depth=2)) as root:
        child = start_subagent(root, sleep)
        await child.wait()
        seen = []
        with root.observe(seen.append):
            await resume_subagent(root, child, second).result()
    assert {event.run for event in seen if event.session_id == child.id} == {2}
    assert [event.parent_run for event in of_kind(seen, events.Admitted)] == [1, 2]


@scheduled
async def test_the_first_running_is_delivered_in_the_childs_context_and_can_stop_it():
    sessions = []

    def veto(event):
        if isinstance(event, events.StateChanged) and event.previous == "queued":
            sessions.append(current_session())
            current_session().cancel()

    async with open_session(observers=[veto]) as root:
        child = start_subagent(root, fail, AssertionError())
    assert (sessions, child.state, root.statistics().started) == ([child.session], "cancelled", 0)


@scheduled
async def test_every_observer_hears_of_a_cause_before_its_effect():
    def cancel_all(event):
        if isinstance(event, events.Admitted):
            root.children[0].cancel()

    seen = []
    async with open_session(observers=[cancel_all, seen.append]) as root:
        start_subagent(root, sleep)
        assert list(map(type, seen)) == [events.Opened, events.Admitted, events.StateChanged]


@pytest.mark.parametrize("kind", [KeyError, SystemExit])
@scheduled
async def test_an_observer_that_raises_is_logged_and_dropped(kind, log):
    def broken(event):
        raise kind

    seen = []
    async with open_session() as root:
        with root.observe(broken), root.observe(seen.append):
            assert await spawn_subagent(root, sleep, 1, "ok") == "ok"
    assert list(map(type, log.errors())) == [kind]
    assert log.messages == [f"observer {broken!r} raised an exception, and is dropped"]
    assert len(of_kind(seen, events.Ended)) == 1


@scheduled(count=1)
async def test_a_service_can_emit_its_own_events():
    @attrs.frozen(kw_only=True)
    class Mine(events.Event):
        note: str

    seen = []
    async with open_session() as root:
        event = Mine(session_id=root.id, note="hello")
        with root.observe(seen.append), root.observe(seen.append):
            assert root.observed
            root.emit(event)
        assert not root.observed
        root.emit(event)
    assert seen == [event, event]


@scheduled(count=1)
async def test_with_no_observer_no_event_is_built(monkeypatch):
    built = []
    for name in set(events.__all__) - {"State"}:
        monkeypatch.setattr(getattr(events, name), "__init__", lambda *a, **k: built.append(a))
    async with open_session(Limits(breadth=1), stop_grace=0) as root:
        root.set_limits(root.limits)
        root.reset_started()
        root.heartbeat()
        root.charge(1)
        start_subagent(root, sleep)
        with pytest.raises(SpawnRefusedError):
            start_subagent(root, sleep)
        root.cancel()
        with trio.CancelScope(shield=True):
            await trio.sleep(1)
    assert built == []


@scheduled(count=1)
async def test_an_observer_can_remove_itself_and_then_raise(log):
    def last_words(event):
        stack.close()
        raise KeyError

    async with open_session() as root:
        with contextlib.ExitStack() as stack:
            stack.enter_context(root.observe(last_words))
            root.heartbeat()
    assert list(map(type, log.errors())) == [KeyError]


def states(seen, child):
    return [e.state for e in seen if e.session_id == child.id and hasattr(e, "state")]


@scheduled
async def test_waits_that_overlap_are_one_change_of_state():
    async def parent(session):
        async with session.waiting(), session.waiting():
            pass

    seen = []
    async with open_session(observers=[seen.append]) as root:
        child = start_subagent(root, parent)
    assert states(seen, child) == ["running", "waiting", "running", "completed"]
    assert [event.error for event in of_kind(seen, events.Ended)] == [None]


@scheduled
async def test_a_run_that_is_cancelled_in_the_queue_is_never_running():
    seen = []
    async with open_session(observers=[seen.append]) as root:
        child = start_subagent(root, sleep)
        child.cancel()
    assert states(seen, child) == ["stopping", "cancelled"]


@pytest.mark.parametrize(
    ("error", "state", "text"),
    [(KeyError("k"), "failed", "KeyError: 'k'"), (SystemExit(3), "cancelled", "SystemExit: 3")],
)
@scheduled(count=1)
async def test_the_last_event_says_what_ended_the_tree(error, state, text):
    seen = []
    with pytest.raises(type(error)):
        async with open_session(observers=[seen.append]):
            raise error
    assert (seen[-2].previous, seen[-2].state) == ("running", "stopping")
    assert (type(seen[-1]), seen[-1].state, seen[-1].error) == (events.Closed, state, text)


@scheduled(count=1)
async def test_a_refusal_says_how_full_its_gate_was():
    seen = []
    async with open_session(observers=[seen.append]) as root:
        child, *_ = [start_subagent(root, sleep) for _ in range(3)]
        for limits in (Limits(depth=1), Limits(tree=1)):
            root.set_limits(limits)
            with pytest.raises(SpawnRefusedError):
                start_subagent(child.session, sleep)
    counts = [(e.gate, e.count, e.limit) for e in of_kind(seen, events.Refused)]
    assert counts == [("depth", 2, 1), ("tree", 3, 1)]


async def test_what_was_said_reaches_only_the_observers_that_want_content():
    class Listener(list):
        wants_content = True
        __call__ = list.append

    plain, listener = [], Listener()
    async with open_session(observers=[plain.append]) as root:
        said = events.Said(session_id=root.id, role="user", text="Why are there tides?")
        assert not root.wants_content
        with root.observe(listener):
            assert root.wants_content
            root.emit(said)
            root.emit(reset := events.StartedReset(session_id=root.id))
    assert listener == [said, reset]
    assert plain[1:-1] == [reset]


@scheduled
async def test_runs_that_share_a_budget_show_the_same_number_for_it():
    seen, shared = [], Budget(usd=1)
    async with open_session(observers=[seen.append]) as root:
        for budget in (shared, shared, Budget(usd=1), None):
            await spawn_subagent(root, sleep, budget=budget)
    first, second, other, without = of_kind(seen, events.Admitted)
    assert first.budget_number == second.budget_number != other.budget_number
    assert without.budget_number is None
    assert first == attrs.evolve(first, budget_number=None)


@scheduled
async def test_an_end_has_the_first_line_of_its_error_and_of_the_cause():
    error, seen = ValueError("\nouter\nmore"), []
    error.__cause__ = KeyError("inner")
    with pytest.raises(ValueError, match="outer"):
        async with open_session(observers=[seen.append]) as root:
            await spawn_subagent(root, fail, error)
    for end in (*of_kind(seen, events.Ended), seen[-1]):
        assert end.error_lines == "ValueError: outer\ncaused by KeyError: 'inner'"
        assert end == attrs.evolve(end, error_lines=None)
        assert "inner" not in repr(end)
