"""Ctrl-C and hostile objects, with the trace, the live view and the spans all watching."""

import threading

import attrs
import pytest
import trio
from opentelemetry import context

from nursery_guard import Capacity, events, open_session, spawn_subagent
from nursery_guard.live import open_live_view
from nursery_guard.trace import open_trace, read_trace
from tests.ctrl_c import interrupt_everywhere
from tests.helpers import of_kind, scheduled, sleep
from tests.observe.test_otel import Spans
from tests.observe.views.test_live import Terminal, environment  # noqa: F401 (a fixture)


@pytest.mark.parametrize("every", [40, pytest.param(1, marks=pytest.mark.integration)])
def test_ctrl_c_anywhere_leaves_a_whole_trace_a_clean_terminal_and_no_open_span(
    tmp_path, log, every
):
    path = tmp_path / "trace.jsonl"

    async def scenario(facts):
        path.write_bytes(b"")
        seen, terminal, spans = facts["watchers"] = [], Terminal(), Spans()
        before = context.get_current()
        try:
            async with open_trace(path, append=True) as trace, open_live_view(terminal) as view:
                observers = [trace, view, spans.observer, seen.append]
                async with open_session(observers=observers, capacity=Capacity()) as root:
                    await spawn_subagent(root, sleep, 0.05)
        finally:
            facts["context is back"] = context.get_current() is before

    def check(facts):
        seen, terminal, spans = facts.get("watchers", ([], Terminal(), None))
        assert list(read_trace(path)) == seen
        assert (terminal.lines(), log.messages) == ([], [])
        assert "trace writer" not in [thread.name for thread in threading.enumerate()]
        if spans is not None:
            assert facts.get("context is back", True)
            assert len(spans.by_path()) == len(of_kind(seen, events.Opened | events.Admitted))

    assert interrupt_everywhere(scenario, check, every=every) > 5


class Hostile:
    def __getattribute__(self, name):
        raise SystemExit

    __hash__ = __gt__ = __lt__ = __repr__ = __getattribute__


@attrs.frozen(kw_only=True)
class Odd(events.Charged):
    pass


@scheduled(count=1)
async def test_a_hostile_event_does_not_get_the_live_view_or_the_spans_dropped(log):
    terminal, spans = Terminal(), Spans()
    async with (
        open_live_view(terminal) as view,
        open_session(observers=[view, spans.observer]) as root,
    ):
        root.emit(Odd(**{field.name: Hostile() for field in attrs.fields(Odd)}))
        root.heartbeat(Hostile())
        await spawn_subagent(root, sleep, name="after")
        await trio.sleep(1)
        assert "after completed" in terminal.lines()[1]
    assert (spans.leaves(), log.messages) == (["invoke_workflow/after"], [])
