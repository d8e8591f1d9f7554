"""Matching events to runs, and putting each span in its place.

An event does not name its tree, ids can repeat between trees, and any task may spawn under any
session. But a run's start and end are always delivered in its own task, which knows its session
and has a copy of the spawner's context. So its span is made at the first of those two, and dated
back to the admission.
"""

import threading
from contextvars import Token
from typing import cast

from opentelemetry import context, trace
from trio.lowlevel import Task, current_task

from nursery_guard import Session, State, current_session, events
from nursery_guard._observe.otel import attributes as _attributes
from nursery_guard._observe.otel.run_span import RunSpan
from nursery_guard._util.checks import check_type
from nursery_guard._util.interrupts import protected
from nursery_guard._util.logs import logger

_RECORDED = {
    events.Opened,
    events.Admitted,
    events.StateChanged,
    events.Refused,
    events.Requested,
    events.Named,
    events.Charged,
    events.Ended,
    events.Closed,
}


@protected
class SpanObserver:
    """An observer that makes OpenTelemetry spans, named as in the GenAI conventions.

    Span processors run in the trio thread, so put an exporter that uses the network behind a
    `BatchSpanProcessor`. An exception from the SDK is logged, and the tree goes on.

    **Nesting.** The root's span goes under the span that is current at `open_session`. A
    subagent's goes under its parent session's, or under your own if the spawn was made inside
    one. If the spawning task is not in the parent session, the span also links to that task's.
    A span that you open in a session goes under the session's; in a helper, under the span that
    was current at `start_soon`. A run's span lasts from admission until its whole subtree has
    ended, and each resume has its own. A request's span lasts from sending it to its end.

    **Ends.** Any end but `completed` has the status error, except a monitor's usual `cancelled`.
    `error.type` is the exception's class, or else the end. For a request it is the HTTP status,
    or else the class, `cancelled` or `_OTHER`. No span holds a prompt, a result or the text of an
    error. Ids and names are exported as they are, except for the value of any secret in them.

    | Attribute | Value |
    |---|---|
    | `gen_ai.operation.name` | `invoke_workflow`, `invoke_agent` or `chat`; none for a monitor |
    | `gen_ai.conversation.id` | The root's id |
    | `gen_ai.agent.name` | A subagent's name |
    | `gen_ai.request.model` | A run's model, or the model that a request really went to |
    | `nursery_guard.id`, `nursery_guard.run`, `nursery_guard.depth` | The session's |
    | `nursery_guard.parent_id` | The parent session's id |
    | `nursery_guard.task_id` | The id by which a model knows it, if it has one by its end |
    | `nursery_guard.state` | How it ended |
    | `nursery_guard.queued_seconds` | From admission until it first left the queue |
    | `nursery_guard.began` | False if it was cancelled in the queue |
    | `nursery_guard.own.usd`, `nursery_guard.own.tokens` | What this run charged |
    | `nursery_guard.subtree.usd`, `nursery_guard.subtree.tokens` | With its descendants |
    | `nursery_guard.own.unpriced_requests` | How many of its requests have no known cost, if any |
    | `nursery_guard.subtree.unpriced_requests` | With its descendants |
    | `nursery_guard.refusals` | How many of its spawns and reservations were refused |

    | Only on a request | Value |
    |---|---|
    | `gen_ai.provider.name` | Who served it, if that is known, as the conventions name them |
    | `gen_ai.usage.input_tokens`, `gen_ai.usage.output_tokens` | Its tokens |
    | `gen_ai.usage.cache_read.input_tokens` | The cached part of the input |
    | `http.response.status_code` | If there was a response |
    | `nursery_guard.request.attempt`, `nursery_guard.request.usd` | Its number, and its cost |
    | `nursery_guard.request.replayed` | True if a journal answered it, so that it was not paid |
    | `nursery_guard.request.waited_seconds` | Its time at the request gate, before the span |

    An amount in dollars is left out if no part of it is known.
    A charge that comes after a run's end counts for the ancestors whose spans are still open.
    Each refusal is an event, `nursery_guard.refused`, on the refused session's span. It has
    `nursery_guard.refused.name`, `nursery_guard.refused.gate`, `nursery_guard.refused.count`,
    `nursery_guard.refused.limit` and `nursery_guard.refused.retryable`.

    **In an open tree.** `with root.observe(SpanObserver()):` traces the subagents that are
    admitted and leave the queue within the block. Sessions that were already there get no span. A
    subagent that outlives the block still ends its span. Make a new observer for each block.

    **Several trees.** One observer can serve any number, in any threads. If two roots share an id,
    and a task outside both spawns in one or charges it, the time queued, a refusal or the root's
    charge can land on the other. Distinct ids, which are the default, rule that out.

    Args:
        tracer_provider: Where the spans go. The default is the global provider.

    Example:
        ```python
        async with open_session(observers=[SpanObserver()]) as root:
            await spawn_subagent(root, research)
        ```
    """

    def __init__(self, *, tracer_provider: trace.TracerProvider | None = None) -> None:
        if tracer_provider is not None:
            check_type("tracer_provider", tracer_provider, trace.TracerProvider)
        self._tracer = trace.get_tracer("nursery_guard", tracer_provider=tracer_provider)
        self._inside = context.create_key("nursery_guard.run")
        """Under this key the context has the run that the current span is, or is nested in."""
        self._runs: dict[tuple[str, int], list[RunSpan]] = {}
        self._lock = threading.RLock()  # its trees may be in different threads

    def __call__(self, event: events.Event) -> None:
        """Take one event. This never raises."""
        try:
            with self._lock:
                self._take(event)
        except BaseException:  # dropped for raising, it could never give the host its context back
            logger.exception("could not record %s in a span", type(event).__name__)

    def _take(self, event: events.Event) -> None:
        if type(event) not in _RECORDED:  # a user's event may hold anything
            return
        key = event.session_id, event.run
        match event:
            case events.Opened():
                root = RunSpan(event, rooted=True, nursery=current_task().child_nurseries[-1])
                # Only a nested tree's root has a parent.
                root.parent = cast(RunSpan | None, context.get_value(self._inside))
                self._runs.setdefault(key, []).append(root)
                name, attributes = _attributes.of_root(event.session_id)
                root.span = self._tracer.start_span(name, attributes=attributes)
                root.token = self._enter(root)
            case events.Admitted():
                self._runs.setdefault(key, []).append(RunSpan(event, _calling_tree()))
            case events.StateChanged(previous=State.QUEUED, state=State.RUNNING):
                if run := self._claim(current_session(), current_task()):
                    run.leave_queue(event.time, began=True)
                    self._enter(run)  # never left: the context ends with the task
            case events.Refused():
                if run := self._likeliest(key):
                    run.refuse(event)
            case events.Requested():
                if run := self._likeliest(key):
                    run.request(event, self._tracer, self._context_within(run))
            case events.Named():
                if run := self._likeliest(key):
                    run.task_id = event.task_id
            case events.Charged():
                if (run := self._likeliest(key)) and run.session is None:
                    run.charge(event)
            case events.Ended():
                if run := self._claim(current_session(), current_task()):
                    run.leave_queue(event.time, began=False)
                    self._end(run, event.state, event.error)
            case events.Closed():
                if run := next(filter(_has_just_closed, self._runs.get(key, ())), None):
                    self._end(run, event.state, event.error)

    def _enter(self, run: RunSpan) -> Token[context.Context]:
        marked = context.set_value(self._inside, run)
        return context.attach(trace.set_span_in_context(run.span, marked))

    def _context_within(self, run: RunSpan) -> context.Context:
        """The current context, which may have a user's span, if that lies within the run's."""
        if context.get_value(self._inside) is run:
            return context.get_current()
        return trace.set_span_in_context(run.span)

    def _likeliest(self, key: tuple[str, int]) -> RunSpan | None:
        """Of the runs with one id: the calling task's own, else that of its tree, else any."""
        runs, own, tree = self._runs.get(key, ()), context.get_value(self._inside), _calling_tree()
        return max(runs, key=lambda run: (run is own, run.tree is tree), default=None)

    def _claim(self, session: Session, task: Task) -> RunSpan | None:
        """The run of the subagent in `task`, with its span started, if we saw it admitted."""
        runs = self._runs.get((session.id, session.run), ())
        if run := next((run for run in runs if run.session is session), None):
            return run
        unclaimed = [run for run in runs if run.session is None and run.nursery is None]
        if not unclaimed:
            return None
        run = max(unclaimed, key=lambda run: run.tree is session.root)
        run.session, run.tree = session, session.root
        if session.run > 1:
            run.before = run.usage()
        self._start_span(run, session, task)
        return run

    def _start_span(self, run: RunSpan, session: Session, task: Task) -> None:
        assert session.parent is not None
        parent = run.parent = self._find_parent(session.parent, task)
        run.rooted = parent is not None and parent.rooted
        if not run.rooted:
            self._end_even_if_removed(run, session.parent)

        under, links = None, []
        if parent is not None and context.get_value(self._inside) is not parent:
            under = trace.set_span_in_context(parent.span)
            if (spawner := trace.get_current_span().get_span_context()).is_valid:
                links.append(trace.Link(spawner))
        name, attributes = _attributes.of_child(session, session.parent)
        run.span = self._tracer.start_span(
            name, under, attributes=attributes, links=links, start_time=run.since
        )

    def _find_parent(self, parent: Session, task: Task) -> RunSpan | None:
        """`task` runs in its parent's nursery, which tells roots of one id apart."""
        nursery = task.parent_nursery
        assert nursery is not None
        if parent.parent is not None:
            return self._claim(parent, nursery.parent_task)  # it may itself still be queued
        for root in self._runs.get((parent.id, parent.run), ()):
            if root.nursery is nursery:
                root.session = root.tree = parent
                return root
        return None

    def _end_even_if_removed(self, run: RunSpan, parent: Session) -> None:
        handle = next((child for child in parent.children if child.session is run.session), None)
        if handle is None:  # it is ending now
            return

        def end() -> None:
            with self._lock:
                if run in self._runs.get((handle.id, handle.session.run), ()):
                    self._end(run, handle.state, None)

        handle.on_end(end)

    def _end(self, run: RunSpan, state: State, error: str | None) -> None:
        key = run.first.session_id, run.first.run
        self._runs[key].remove(run)
        if not self._runs[key]:
            del self._runs[key]
        run.end(state, error)


def _calling_tree() -> Session | None:
    try:
        return current_session().root
    except RuntimeError:
        return None


def _has_just_closed(root: RunSpan) -> bool:
    task, nursery = current_task(), root.nursery
    return (
        nursery is not None and nursery.parent_task is task and nursery not in task.child_nurseries
    )
