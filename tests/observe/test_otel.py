"""Spans, as the real SDK exports them."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
import trio
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, ParentBased
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as gen_ai
from opentelemetry.semconv.attributes.error_attributes import ERROR_TYPE
from opentelemetry.trace import StatusCode

from nursery_guard import (
    Capacity,
    Limits,
    SpawnRefusedError,
    State,
    current_session,
    events,
    open_session,
    resume_subagent,
    spawn_subagent,
    start_monitor,
    start_subagent,
)
from nursery_guard.otel import SpanObserver
from tests.helpers import fail, forever, scheduled, sleep

ROOT = "invoke_workflow"


class Spans:
    """An observer and a user's tracer on one provider, and what it has exported."""

    def __init__(self, sampler=ALWAYS_ON):
        self.exporter = InMemorySpanExporter()
        self.provider = TracerProvider(sampler, Resource({}), shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.observer = SpanObserver(tracer_provider=self.provider)
        self.user = self.provider.get_tracer("user").start_as_current_span

    def open(self, *limits, id="root", **options):
        return open_session(*limits, id=id, observers=[self.observer], **options)

    async def work(self, session=None):
        with self.user("work"):
            await trio.sleep(1)

    def by_path(self):
        """Each span under a path of names, such as `host/invoke_workflow/a`."""
        spans = {span.context.span_id: span for span in self.exporter.get_finished_spans()}

        def path(span):
            name = span.name.removeprefix("invoke_agent ")
            return name if span.parent is None else f"{path(spans[span.parent.span_id])}/{name}"

        return [(path(span), span) for span in spans.values()]

    def leaves(self):
        paths = [path for path, _ in self.by_path()]
        return sorted(path for path in paths if not any(p.startswith(f"{path}/") for p in paths))

    def __getitem__(self, end):
        [span] = [span for path, span in self.by_path() if f"/{path}".endswith(f"/{end}")]
        return span

    def ours(self, end, *keys):
        return tuple(self[end].attributes[f"nursery_guard.{key}"] for key in keys)

    def usage(self, end):
        return self.ours(end, "own.usd", "own.tokens", "subtree.usd", "subtree.tokens")

    def outcome(self, end):
        span = self[end]
        return *self.ours(end, "state"), span.status.status_code, span.attributes.get(ERROR_TYPE)


@pytest.fixture(autouse=True)
def no_complaints(caplog):
    """A failed detach, a write to an ended span and a bad attribute are only logged."""
    yield
    for record in caplog.get_records("call"):
        assert not record.name.startswith("opentelemetry"), record.getMessage()
        assert "in a span" not in record.getMessage()


# Nesting


@scheduled
async def test_spans_nest_like_the_tree_with_the_users_own_inside():
    spans = Spans()

    async def lead(session):
        start_subagent(session, spans.work, name="x")
        session.start_soon(spans.work)
        await spawn_subagent(session, spans.work, name="y")

    with spans.user("host"):
        async with spans.open() as root:
            start_subagent(root, lead, name="a")
            start_subagent(root, spans.work, name="b")
            await spans.work()
    ends = ["a/work", "a/x/work", "a/y/work", "b/work", "work"]
    assert spans.leaves() == [f"host/{ROOT}/{end}" for end in ends]


@scheduled
async def test_a_spawn_inside_a_users_span_nests_under_it_even_if_that_ends_first():
    spans = Spans()

    async def lead(session):
        with spans.user("tool"):
            start_subagent(session, spans.work, name="inside")
        start_subagent(session, spans.work, name="after")

    async with spans.open() as root:
        start_subagent(root, lead)
    assert spans.leaves() == [f"{ROOT}/lead/after/work", f"{ROOT}/lead/tool/inside/work"]
    assert not spans["inside"].links


@scheduled
async def test_a_spawn_under_another_session_nests_there_and_links_to_the_spawner():
    spans = Spans()

    async def lead(session):
        with spans.user("tool"):
            await spawn_subagent(session.parent, spans.work, name="sibling")

    async with spans.open() as root:
        start_subagent(root, lead)
    assert spans.leaves() == [f"{ROOT}/lead/tool", f"{ROOT}/sibling/work"]
    assert [link.context for link in spans["sibling"].links] == [spans["tool"].context]


@scheduled
async def test_a_child_of_a_queued_session_nests_under_it():
    spans = Spans()
    async with spans.open(capacity=Capacity(default=1)) as root:
        start_subagent(root, sleep, 5, model="acme/big")
        queued = start_subagent(root, spans.work, name="queued", model="acme/big")
        await spawn_subagent(queued.session, spans.work, name="early")
    assert spans.leaves() == [
        f"{ROOT}/{end}" for end in ("queued/early/work", "queued/work", "sleep")
    ]
    assert spans.ours("queued", "queued_seconds", "began") == (5, True)


@pytest.mark.parametrize("order", [1, -1])
@scheduled
async def test_a_spawn_made_by_another_observer_takes_its_place(order):
    spans = Spans()

    def meddle(event):
        starts = isinstance(event, events.StateChanged) and event.previous is State.QUEUED
        if starts and event.session_id == "root.1":
            start_subagent(current_session(), spans.work, name="b")

    async with open_session(id="root", observers=[meddle, spans.observer][::order]) as root:
        start_subagent(root, spans.work, name="a")
    assert spans.leaves() == [f"{ROOT}/a/b/work", f"{ROOT}/a/work"]


@scheduled
async def test_baggage_reaches_a_subagent():
    async def read(session):
        return baggage.get_baggage("user")

    async with Spans().open() as root:
        token = context.attach(baggage.set_baggage("user", "ada"))
        assert await spawn_subagent(root, read) == "ada"
        context.detach(token)


@pytest.mark.parametrize(
    ("way_out", "state", "error"),
    [
        ("return", "completed", None),
        (KeyError, "failed", "KeyError"),
        (KeyboardInterrupt, "cancelled", "KeyboardInterrupt"),
        ("cancel", "cancelled", "cancelled"),
        ("deadline", "cancelled", "cancelled"),
    ],
)
@scheduled
async def test_however_the_root_ends_it_is_recorded_and_the_host_has_its_context_back(
    way_out, state, error
):
    spans = Spans()
    with spans.user("host"):
        before = context.get_current()
        with (
            trio.move_on_after(0.5 if way_out == "deadline" else 9),
            suppress(KeyError, KeyboardInterrupt),
        ):
            async with spans.open() as root:
                start_subagent(root, spans.work)
                if way_out == "cancel":
                    root.cancel()
                elif isinstance(way_out, type):
                    raise way_out
        assert context.get_current() is before
    assert spans.outcome(ROOT) == (state, StatusCode.ERROR if error else StatusCode.UNSET, error)


# Ends


@scheduled
async def test_every_end_is_recorded():
    spans = Spans()
    async with spans.open() as root:
        start_subagent(root, sleep, name="done")
        start_subagent(root, fail, OSError("no"), name="broken")
        start_subagent(root, forever, name="slow", timeout=2)
        start_subagent(root, forever, name="unborn").cancel()
        start_monitor(root, forever, name="watch")
        stopped = start_subagent(root, forever, name="stopped")
        await trio.sleep(1)
        stopped.cancel()
    assert spans.outcome("done") == ("completed", StatusCode.UNSET, None)
    assert spans.outcome("broken") == ("failed", StatusCode.ERROR, "OSError")
    assert spans.outcome("slow") == ("timed_out", StatusCode.ERROR, "SubagentTimeoutError")
    assert spans.outcome("stopped") == ("cancelled", StatusCode.ERROR, "cancelled")
    assert spans.outcome(f"{ROOT}/unborn") == ("cancelled", StatusCode.ERROR, "cancelled")
    assert spans.outcome("monitor watch") == ("cancelled", StatusCode.UNSET, None)
    assert spans.ours("stopped", "began") + spans.ours("unborn", "began") == (True, False)


@pytest.mark.parametrize(
    "error",
    [
        ValueError("secret"),
        ValueError("one\nsecret: two"),
        ValueError(),
        SyntaxError("secret", ("secret.py", 1, 1, "secret")),
        ExceptionGroup("secret", [ValueError("secret")]),
        ExceptionGroup("secret", [ValueError(), KeyError("secret")]),
    ],
    ids=repr,
)
@scheduled(count=1)
async def test_prompts_results_and_error_texts_stay_out(error):
    spans = Spans()

    async def leak(session, prompt):
        session.heartbeat(prompt)
        await spawn_subagent(session, sleep, 1, prompt)
        raise error

    with pytest.raises(type(error)):
        async with spans.open() as root:
            await spawn_subagent(root, leak, "secret")
    cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
    assert spans.outcome("leak") == ("failed", StatusCode.ERROR, type(cause).__name__)
    assert not any("secret" in span.to_json() for _, span in spans.by_path())


# Attributes


@scheduled(count=1)
async def test_names_follow_the_genai_conventions():
    spans = Spans()
    async with spans.open() as root:
        start_subagent(root, sleep, name="writer", model="Qwen/Qwen3-8B")
        start_subagent(root, sleep, name="odd\udc80", model="local")
        start_monitor(root, forever, name="watch")

    def conventional(end):
        return {key: value for key, value in spans[end].attributes.items() if "gen_ai" in key}

    operations, common = gen_ai.GenAiOperationNameValues, {gen_ai.GEN_AI_CONVERSATION_ID: "root"}
    assert spans["writer"].name == "invoke_agent writer"
    assert conventional("writer") == common | {
        gen_ai.GEN_AI_OPERATION_NAME: operations.INVOKE_AGENT.value,
        gen_ai.GEN_AI_AGENT_NAME: "writer",
        gen_ai.GEN_AI_REQUEST_MODEL: "Qwen/Qwen3-8B",
    }
    assert conventional(ROOT) == common | {
        gen_ai.GEN_AI_OPERATION_NAME: operations.INVOKE_WORKFLOW.value
    }
    assert conventional("monitor watch") == common
    assert conventional(r"odd\udc80")[gen_ai.GEN_AI_REQUEST_MODEL] == "local"
    assert gen_ai.GEN_AI_PROVIDER_NAME not in conventional(r"odd\udc80")
    assert spans.ours("writer", "id", "parent_id", "run", "depth") == ("root.1", "root", 1, 2)


@scheduled(count=1)
async def test_the_manual_names_every_attribute():
    spans = Spans()
    async with spans.open(Limits(breadth=1)) as root:
        child = start_subagent(root, forever, model="acme/big", timeout=1)
        root.emit(events.Named(session_id=child.id, task_id="task-calm-teal-heron"))
        root.emit(requested(root, provider="acme", error="Overloaded"))
        with pytest.raises(SpawnRefusedError):
            start_subagent(root, sleep)
    keys = [
        *spans["forever"].attributes,
        *spans[ROOT].attributes,
        *spans["chat big"].attributes,
        *spans[ROOT].events[0].attributes,
    ]
    assert [key for key in keys if f"`{key}`" not in SpanObserver.__doc__] == []
    assert spans.ours("forever", "task_id") == ("task-calm-teal-heron",)


def requested(session, **changes):
    tokens = {"input_tokens": 90, "cached_tokens": 40, "output_tokens": 7}
    fields = {"model": "acme/big", "attempt": 1, "status": 200, "waited": 2, "latency": 0, "usd": 1}
    return events.Requested(session_id=session.id, **tokens, **fields | changes)


@scheduled(count=2)
async def test_a_request_has_a_client_span_that_follows_the_conventions():
    spans = Spans()

    async def ask(session):
        session.emit(requested(session, provider="acme"))
        with spans.user("step"):
            session.emit(requested(session, model="Qwen/Qwen3-8B", latency=3600))

    async with spans.open() as root:
        await spawn_subagent(root, ask)
    assert spans.leaves() == [f"{ROOT}/ask/chat big", f"{ROOT}/ask/step/chat Qwen/Qwen3-8B"]
    known, local = spans["chat big"], spans["chat Qwen/Qwen3-8B"]
    assert {key: value for key, value in known.attributes.items() if "gen_ai" in key} == {
        gen_ai.GEN_AI_OPERATION_NAME: gen_ai.GenAiOperationNameValues.CHAT.value,
        gen_ai.GEN_AI_CONVERSATION_ID: "root",
        gen_ai.GEN_AI_PROVIDER_NAME: "acme",
        gen_ai.GEN_AI_REQUEST_MODEL: "big",
        gen_ai.GEN_AI_USAGE_INPUT_TOKENS: 90,
        gen_ai.GEN_AI_USAGE_CACHE_READ_INPUT_TOKENS: 40,
        gen_ai.GEN_AI_USAGE_OUTPUT_TOKENS: 7,
    }
    assert (known.kind, known.status.status_code) == (trace.SpanKind.CLIENT, StatusCode.UNSET)
    assert gen_ai.GEN_AI_PROVIDER_NAME not in local.attributes
    assert local.start_time == spans["ask"].start_time


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (429, "secret", "429"),
        (None, "ConnectError: secret", "ConnectError"),
        (200, "cancelled", "cancelled"),
        (200, "secret: the stream broke", "_OTHER"),
    ],
)
@scheduled(count=1)
async def test_a_failed_request_has_an_error_type_and_no_text(status, error, kind):
    spans = Spans()
    async with spans.open() as root:
        root.emit(requested(root, model="m", status=status, error=error))
    span = spans[f"{ROOT}/chat m"]
    assert (span.status.status_code, span.attributes[ERROR_TYPE]) == (StatusCode.ERROR, kind)
    assert "secret" not in span.to_json()


@scheduled
async def test_a_span_includes_its_time_in_the_queue_and_says_how_long_that_was():
    spans = Spans()
    async with spans.open(capacity=Capacity(total=1)) as root:
        start_subagent(root, sleep, 3, name="first")
        start_subagent(root, sleep, name="second")
        dropped = start_subagent(root, sleep, name="dropped")
        await spans.work()
        dropped.cancel()
    queued = [
        spans.ours(name, "queued_seconds", "began") for name in ("first", "second", "dropped")
    ]
    assert queued == [(0, True), (3, True), (1, False)]
    assert spans["second"].start_time <= spans["work"].start_time


@scheduled
async def test_a_refusal_is_an_event_on_the_spawners_span():
    spans = Spans()

    async def lead(session):
        with spans.user("tool"), pytest.raises(SpawnRefusedError):
            start_subagent(session, sleep, name="deep")

    async with spans.open(Limits(depth=2)) as root:
        start_subagent(root, lead)
    [event] = spans["lead"].events
    assert event.name == "nursery_guard.refused"
    fields = {"name": "deep", "gate": "depth", "count": 2, "limit": 2, "retryable": False}
    assert event.attributes == {f"{event.name}.{key}": value for key, value in fields.items()}
    assert spans.ours("lead", "refusals") + spans.ours(ROOT, "refusals") == (1, 0)


async def spend(session, usd, tokens):
    session.charge(usd, tokens)
    await trio.sleep(1)


@scheduled
async def test_usage_rolls_up_and_a_late_charge_goes_to_the_spans_that_are_still_open():
    spans = Spans()

    async def lead(session):
        session.charge(0.1, 1)
        child = start_subagent(session, spend, 0.2, 10)
        await child.wait()
        child.session.charge(1, 100)

    async with spans.open() as root:
        root.charge(2, 1000)
        start_subagent(root, lead)
    root.charge(50, 50)
    assert spans.usage("spend") == (0.2, 10, 0.2, 10)
    assert spans.usage("lead") == (0.1, 1, 1.3, 111)
    assert spans.usage(ROOT) == (2, 1000, 3.3, 1111)


@scheduled
async def test_each_run_of_a_resumed_subagent_has_its_own_span_and_usage():
    spans = Spans()
    async with spans.open() as root:
        first = start_subagent(root, spend, 0.1, 1, name="first")
        root.emit(events.Named(session_id=first.id, task_id="task-calm-teal-heron"))
        second = resume_subagent(root, first, spend, 0.2, 10, name="second")
        third = resume_subagent(root, second, spend, 5, 5, name="third")
        await trio.sleep(1.5)
        third.cancel()
    assert spans.ours(f"{ROOT}/second", "id", "run", "queued_seconds") == ("root.1", 2, 1)
    assert spans.ours("second", "task_id") == ("task-calm-teal-heron",)
    usage = [spans.usage(name) for name in ("first", "second", "third")]
    assert usage == [(0.1, 1, 0.1, 1), (0.2, 10, 0.2, 10), (0, 0, 0, 0)]


# Several trees


@scheduled
async def test_one_observer_keeps_trees_of_the_same_id_apart():
    spans, capacity = Spans(), Capacity(total=1)

    async def host(number):
        await trio.sleep(number)
        with spans.user(f"host{number}"):
            async with spans.open(Limits(breadth=1), capacity=capacity) as root:
                root.charge(tokens=number)
                start_subagent(root, sleep, 10, name="a").session.charge(tokens=10 * number)
                for _ in range(number):
                    with pytest.raises(SpawnRefusedError):
                        start_subagent(root, sleep)

    async with trio.open_nursery() as nursery:
        for number in range(3):
            nursery.start_soon(host, number)
    for number in range(3):
        top = f"host{number}/{ROOT}"
        assert spans.ours(top, "refusals", "subtree.tokens") == (number, 11 * number)
        assert spans.ours(f"{top}/a", "queued_seconds", "own.tokens") == (9 * number, 10 * number)


@scheduled
async def test_of_two_queued_runs_with_one_id_the_later_may_start_first():
    spans, capacity = Spans(), Capacity()
    capacity.pause("slow", 9)
    capacity.pause("fast", 3)
    async with spans.open(capacity=capacity) as outer:
        start_subagent(outer, sleep, name="slow", model="slow/m")
        await trio.sleep(1)
        async with spans.open(capacity=capacity) as inner:
            start_subagent(inner, sleep, name="fast", model="fast/m")
    assert spans.ours("slow", "queued_seconds") + spans.ours("fast", "queued_seconds") == (9, 2)


@scheduled
async def test_nested_roots_of_the_same_id_nest_and_can_spawn_under_each_other():
    spans = Spans()

    async def lead(session):
        async with spans.open() as inner:
            start_subagent(inner, spans.work, name="in")
            start_subagent(session, spans.work, name="out")
        await spans.work()

    async with spans.open() as outer:
        async with spans.open() as inner:
            start_subagent(outer, lead)
            inner.charge(0.1, 1)
            inner.charge(0.2, 1)
        await spans.work()
    ends = [ROOT, f"lead/{ROOT}/in/work", "lead/out/work", "lead/work", "work"]
    assert spans.leaves() == [f"{ROOT}/{end}" for end in ends]
    assert spans.usage(f"{ROOT}/{ROOT}") == (0.3, 2, 0.3, 2)


@scheduled
async def test_a_refusal_under_another_session_stays_in_the_callers_tree():
    spans = Spans()

    async def lead(session):
        with pytest.raises(SpawnRefusedError):
            start_subagent(session.parent, sleep)

    async with spans.open(), spans.open(Limits(breadth=1)) as inner:
        start_subagent(inner, lead)
    assert spans.ours(f"{ROOT}/{ROOT}", "refusals") == (1,)


@scheduled
async def test_a_task_outside_every_tree_can_spawn_into_roots_of_the_same_id():
    spans = Spans()

    async def host(name, task_status):
        with spans.user(name):
            async with spans.open() as root:
                task_status.started(root)
                await trio.sleep(1)

    async with trio.open_nursery() as nursery:
        roots = {name: await nursery.start(host, name) for name in "abc"}
        for name in "bca":
            start_subagent(roots[name], spans.work, name=name)
    assert spans.leaves() == [f"{name}/{ROOT}/{name}/work" for name in "abc"]
    assert not spans[f"{ROOT}/a"].links


def test_one_observer_serves_trees_in_several_threads():
    spans = Spans()

    async def host(name):
        with spans.user(name):
            async with spans.open() as root:
                for _ in range(20):
                    await spawn_subagent(root, sleep, 0, name=name)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(trio.run, [host] * 3, "abc"))
    assert spans.leaves() == [f"{name}/{ROOT}/{name}" for name in "abc" for _ in range(20)]


# Added later


@scheduled
async def test_added_later_it_traces_the_subagents_started_in_the_block_to_their_ends():
    spans = Spans()

    async def lead(session):
        await spawn_subagent(session, spans.work, name="b")
        session.charge(tokens=7)

    async with open_session() as root:
        start_subagent(root, spend, 1, 1, name="before")
        with spans.user("host") as host, root.observe(spans.observer):
            start_subagent(root, lead)
            start_subagent(root, fail, OSError(), 1, name="inside")
            start_subagent(root, fail, OSError(), 5, name="outlives")
            start_subagent(root, sleep, name="unborn").cancel()
            await trio.sleep(2)
            assert trace.get_current_span() is host
        start_subagent(root, sleep, name="after")
    ends = ["inside", "lead/b/work", "outlives", "unborn"]
    assert spans.leaves() == [f"host/{end}" for end in ends]
    assert spans.usage("lead") == (0, 7, 0, 7)
    assert spans.outcome("inside") == ("failed", StatusCode.ERROR, "OSError")
    assert spans.outcome("outlives") == ("failed", StatusCode.ERROR, "failed")


@scheduled
async def test_the_close_of_a_root_that_it_did_not_see_open_ends_no_other():
    spans = Spans()
    async with spans.open():
        with ExitStack() as stack:
            async with open_session(id="root") as inner:
                stack.enter_context(inner.observe(spans.observer))
        await spans.work()
    assert spans.leaves() == [f"{ROOT}/work"]


# Staying out of the way


@scheduled(count=1)
async def test_nothing_is_kept_of_a_run_that_has_ended():
    spans, refs = Spans(), []

    async def note(session):
        refs.extend([weakref.ref(session), weakref.ref(trace.get_current_span())])

    async with spans.open() as root:
        for _ in range(5):
            child = start_subagent(root, note)
            await child.wait()
            child.session.charge(1)
        del child
        await trio.sleep(1)
        gc.collect()
        assert [ref() for ref in refs] == [None] * 10
        assert list(spans.observer._runs) == [("root", 1)]
    assert spans.observer._runs == {}


@scheduled(count=1)
async def test_a_sampler_that_raises_costs_one_span_and_nothing_else(log):
    class Faulty(ParentBased):
        def should_sample(self, parent_context, trace_id, name, *args):
            if name == "invoke_agent lost":
                raise ZeroDivisionError
            return super().should_sample(parent_context, trace_id, name, *args)

    spans, before = Spans(sampler=Faulty(ALWAYS_ON)), context.get_current()
    async with spans.open() as root:
        assert await spawn_subagent(root, sleep, 1, "fine", name="lost") == "fine"
        await spawn_subagent(root, sleep, name="kept")
    assert context.get_current() is before
    assert spans.leaves() == [f"{ROOT}/kept"]
    assert [type(error) for error in log.errors()] == [ZeroDivisionError]
    log.clear()


@scheduled(count=1)
async def test_with_no_sdk_set_up_it_does_nothing():
    async with open_session(observers=[SpanObserver()]) as root:
        await spawn_subagent(root, spend, 1, 1)
        assert root.observed
        assert not trace.get_current_span().is_recording()


def test_a_tracer_is_not_taken_for_a_provider():
    with pytest.raises(TypeError, match="tracer_provider must be a TracerProvider"):
        SpanObserver(tracer_provider=trace.get_tracer("user"))


def test_by_default_it_uses_the_global_provider_even_one_set_later():
    code = """if True:
        import trio
        from nursery_guard import open_session
        from nursery_guard.otel import SpanObserver
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider

        async def main(observer):
            trace.set_tracer_provider(TracerProvider())
            async with open_session(observers=[observer]):
                print(trace.get_current_span().name)

        trio.run(main, SpanObserver())
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{ROOT}\n"


@pytest.mark.parametrize("missing", ["opentelemetry", "opentelemetry.trace"])
def test_without_the_package_the_import_gives_the_install_command(missing, monkeypatch):
    ours = "nursery_guard.otel", "nursery_guard._observe.otel"
    for name in [name for name in sys.modules if name.startswith(ours)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr(sys.modules["opentelemetry"], "trace")
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(ImportError, match=r'pip install "\.\[otel\]"'):
        import nursery_guard.otel  # noqa: F401


@pytest.mark.parametrize("provider", ["aws", "azure", "google", "mistral", "x-ai", "openai"])
async def test_a_provider_has_the_name_that_the_conventions_give_it(provider):
    spans = Spans()
    async with spans.open() as root:
        root.emit(requested(root, provider=provider, model=f"{provider}/big"))
    names = {name.value for name in gen_ai.GenAiProviderNameValues}
    assert spans["chat big"].attributes[gen_ai.GEN_AI_PROVIDER_NAME] in names


async def test_an_unknown_cost_is_left_out_of_every_span_and_a_replay_is_marked():
    async def work(session):
        session.emit(requested(session, model="big", usd=0, unpriced=True, replayed=True))

    spans = Spans()
    async with spans.open() as root:
        await spawn_subagent(root, work)
    dollars = [[key for key in spans[name].attributes if "usd" in key] for name in ("work", ROOT)]
    assert dollars == [[], ["nursery_guard.own.usd"]]
    assert spans.ours(ROOT, "subtree.unpriced_requests") == (1,)
    assert "nursery_guard.request.usd" not in spans["chat big"].attributes
    assert spans.ours("chat big", "request.replayed") == (True,)
