"""What is kept of a run, from the event that announces it until its end."""

import time
from contextvars import Token
from decimal import Decimal

import attrs
import trio
from opentelemetry import context, trace

from nursery_guard import Session, SessionLocal, State, Usage
from nursery_guard._observe.otel import attributes as _attributes
from nursery_guard.events import Charged, Event, Refused, Requested

_NOTHING = Usage()
_task_ids = SessionLocal[str]("task id for spans")
"""An id is named once, and its later runs keep the name."""


@attrs.define(eq=False)
class RunSpan:
    first: Event
    """Its `Opened` or `Admitted`."""
    tree: Session | None = None
    """Its root. Until `session` is known this is a guess: the root of the task that spawned it."""
    session: Session | None = None
    span: trace.Span = trace.INVALID_SPAN
    since: int = attrs.Factory(time.time_ns)
    rooted: bool = False
    """Whether the observer came with the root, and so stays to hear of the end."""
    queued: bool = True
    parent: "RunSpan | None" = None
    refusals: int = 0
    own_unpriced: int = 0
    subtree_unpriced: int = 0
    task_id: str | None = None
    before: tuple[Usage, Usage] = (_NOTHING, _NOTHING)
    """The own and subtree usage of the earlier runs of this id."""

    # For a root only.
    nursery: trio.Nursery | None = None
    token: Token[context.Context] | None = None
    charged: Usage = _NOTHING
    """Stands in for `statistics()` as long as no subagent has shown us the root's session."""

    def leave_queue(self, now: float, *, began: bool) -> None:
        if self.queued:
            self.queued = False
            self.span.set_attributes(_attributes.of_queueing(now - self.first.time, began=began))

    def refuse(self, event: Refused) -> None:
        self.refusals += 1
        self.span.add_event("nursery_guard.refused", _attributes.of_refusal(event))

    def request(self, event: Requested, tracer: trace.Tracer, under: context.Context) -> None:
        """Add the span of a request that has just ended, dated back to when it was sent."""
        self.own_unpriced += event.unpriced
        run = self if event.unpriced else None
        while run is not None:
            run.subtree_unpriced += 1
            run = run.parent
        root_id = event.session_id if self.tree is None else self.tree.id
        name, attributes = _attributes.of_request(event, root_id)
        now = time.time_ns()
        sent = max(self.since, now - round(event.latency * 1e9))  # a virtual clock runs ahead
        span = tracer.start_span(name, under, trace.SpanKind.CLIENT, attributes, start_time=sent)
        if event.error is not None:
            span.set_status(trace.StatusCode.ERROR)
        span.end(now)

    def charge(self, event: Charged) -> None:
        self.charged = _add(self.charged, Usage(event.usd, event.tokens))

    def usage(self) -> tuple[Usage, Usage]:
        """The own and subtree usage of this run alone."""
        if self.session is None:
            return self.charged, self.charged
        now, (own, subtree) = self.session.statistics(), self.before
        return _add(now.own, own, sign=-1), _add(now.subtree, subtree, sign=-1)

    def _show_task_id(self) -> None:
        if self.session is None:
            return
        task_id = self.task_id or _task_ids.get(self.session, None)
        if task_id is not None:
            _task_ids.set(self.session, task_id)
            self.span.set_attribute("nursery_guard.task_id", _attributes.exportable(task_id))

    def end(self, state: State, error: str | None) -> None:
        if self.token is not None:
            context.detach(self.token)
        own, subtree = self.usage()
        self.span.set_attributes(_attributes.of_end(state, self.refusals))
        self.span.set_attributes(_attributes.of_usage("own", own, self.own_unpriced))
        self.span.set_attributes(_attributes.of_usage("subtree", subtree, self.subtree_unpriced))
        self._show_task_id()
        is_monitor = self.session is not None and self.session.is_monitor
        as_meant = state is State.COMPLETED or (is_monitor and state is State.CANCELLED)
        if error is not None or not as_meant:
            self.span.set_attribute("error.type", _attributes.error_type(state, error))
            self.span.set_status(trace.StatusCode.ERROR, state.value)
        self.span.end()


def _add(first: Usage, second: Usage, sign: int = 1) -> Usage:
    usd = Decimal(str(first.usd)) + sign * Decimal(str(second.usd))  # so that 0.3 - 0.1 is 0.2
    return Usage(float(usd), first.tokens + sign * second.tokens)
