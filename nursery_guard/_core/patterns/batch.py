"""The engine of map, race and retry: the subagents of one call, from the first start to the end.

    not yet taken -> ready -> running -> settled
                       ^         |
                       +- delayed

An end is dealt with in the instant that its slot comes free: `Subagent.on_end` judges the outcome,
and then the slot queue starts the next job. So nothing starts after a decision, and no other
session can take the slot in between. The calling task sleeps, keeps the time for retries, and
takes up the room that appears in other ways.

Invariants:

- Each job is in one place of the diagram. Once the batch has stopped, none is ready or delayed.
- Every error of a job is raised, handed to the judge, logged, or followed by another attempt.
- `run` ends only when no job is running.
"""

import contextvars
import functools
import heapq
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Protocol

import attrs
import trio

from nursery_guard import (
    Session,
    SpawnRefusedError,
    State,
    Subagent,
    SubagentCancelledError,
    current_session,
    resume_subagent,
    start_subagent,
    wait_any,
)
from nursery_guard._core.patterns.arguments import SpawnOptions, check_options, check_plain_function
from nursery_guard._core.patterns.retry import Retry, next_delay, next_model, should_retry
from nursery_guard._core.patterns.slots import slot_queues
from nursery_guard._util.checks import check_callable, check_type
from nursery_guard._util.exceptions import is_a, raise_as_it_is
from nursery_guard._util.interrupts import call_user, protected
from nursery_guard._util.logs import log_failure

_STARTS_PER_STEP = 8
"""Other tasks and a cancel get their chance after this many starts, however much room there is.

A larger step keeps more short tasks alive at once, which measures slower. A smaller step costs more
turns of the scheduler.
"""

_ONE_ATTEMPT = Retry(attempts=1)
_STOPPING = State.STOPPING  # reading an enum member off its class is slow


@attrs.define(eq=False)
class BatchItem:
    """One item, over all its attempts."""

    index: int
    args: tuple[Any, ...]
    name: str | None
    attempts: int = 0
    child: Subagent[Any] | None = None
    """The latest attempt."""
    error: Exception | None = None
    """Why the latest attempt failed, until the next has started."""
    earlier_error: Exception | None = None
    """Why the attempt before the latest failed."""


class Judge(Protocol):
    """Decides what the outcomes mean. An exception from either method fails the whole batch."""

    def succeeded(self, batch: "Batch", job: BatchItem, value: object) -> None:
        """Take a job's value, even if the batch has stopped since the job returned it."""

    def failed(self, batch: "Batch", job: BatchItem, error: Exception) -> None:
        """Take a job's last error, or the refusal that kept it from running."""


@protected
class Batch:
    """Runs `fn(session, *args)` for each `args` in `calls`, and gives the outcomes to a judge."""

    def __init__(
        self,
        parent: Session,
        fn: Callable[..., Awaitable[Any]],
        calls: Iterator[tuple[Any, ...]],
        judge: Judge,
        retry: Retry | None,
        name: str | Callable[..., str] | None,
        options: SpawnOptions,
    ) -> None:
        check_type("parent", parent, Session)
        check_callable("fn", fn)
        if retry is not None:
            check_type("retry", retry, Retry)
        if callable(name):
            check_plain_function("name", name)
        check_options(options)
        self.parent = parent
        self._fn = fn
        self._judge = judge
        self._retry = retry or _ONE_ATTEMPT
        self._name = name
        self._options = options
        self._queue = slot_queues.get(parent.root)
        self._context = contextvars.copy_context()
        """The caller's. Starts and callbacks run in it, whichever task they happen in."""
        self._called_from_elsewhere = _caller_is_not(parent)

        self._calls: Iterator[tuple[int, tuple[Any, ...]]] | None = enumerate(calls)
        """None once no more items are to be taken."""
        self._ready: deque[BatchItem] = deque()
        self._running: OrderedDict[Subagent[Any], BatchItem] = OrderedDict()
        self._delayed: list[tuple[float, int, BatchItem]] = []
        """A heap, by the time at which each job is due."""

        self._nap = trio.CancelScope()
        """Around the calling task's next sleep. A wake that comes early is therefore not lost."""
        self._refusal: SpawnRefusedError | None = None
        """What refused a new subagent for good. It stands for all the later items too."""
        self.stopped = False
        self._error: BaseException | None = None
        self._decisive: Subagent[Any] | None = None
        """The last subagent to end, up to the one whose outcome stopped the batch."""

    # What a judge may do

    def take_no_more(self) -> None:
        """Leave the rest of the items where they are."""
        self._calls = None

    def stop(self) -> None:
        """Start nothing more, and cancel what is running."""
        if self.stopped:
            return
        self.stopped = True
        self.take_no_more()
        self._queue.leave(self)
        self._queue.drop_claim(self)
        for job in (*self._ready, *(job for _, _, job in self._delayed)):
            self.log_lost(job.error)
        self._ready.clear()
        self._delayed.clear()
        for child in self._running:
            child.cancel()

    # The calling task

    async def run(self) -> None:
        """Return once every job is settled, or the batch has stopped and its subagents are gone."""
        try:
            # Entered before any start, so a caller that may not wait leaves nothing behind.
            async with self.parent.waiting():
                try:
                    await self._supervise()
                finally:
                    await self._see_all_out()
                if self._decisive is None:
                    await trio.lowlevel.checkpoint_if_cancelled()
                else:
                    await self._decisive.wait()  # the trace names it as what woke the caller
        except BaseException:
            if not _is_interrupt(self._error):
                self.log_lost(self._error)
                raise
        if self._error is not None:
            raise_as_it_is(self._error)

    async def _supervise(self) -> None:
        self._queue.join(self)
        self._queue.serve(self.parent, _STARTS_PER_STEP)
        if self._options.get("grant") is not None:
            self.take_turn()  # a grant opens a gate that looks full
        while not self._is_over():
            if self._delayed:
                self._nap.deadline = self._delayed[0][0]
            with self._nap:
                await self._wait_for_news()
            self._nap = trio.CancelScope()
            self._end_delays()
            self._queue.serve(self.parent, _STARTS_PER_STEP)

    async def _wait_for_news(self) -> None:
        """Sleep until `wake`, in a way that lets the core see a cycle of waits.

        The core knows that a session waits for its own subagents, but not that another does.
        """
        if not self._called_from_elsewhere:
            await trio.sleep_forever()
        elif self._running:
            await next(iter(self._running)).wait()
        elif self._ready and self.parent.statistics().running:
            await wait_any(child for child in self.parent.children if not child.session.is_monitor)
        else:
            await trio.sleep_forever()

    async def _see_all_out(self) -> None:
        self.stop()
        self._queue.serve(self.parent, 0)  # if this batch was woken to serve, another takes over
        with trio.CancelScope(shield=True):
            while self._running:
                await next(iter(self._running)).wait()

    def wake(self) -> None:
        """Have the calling task look at the batch again."""
        self._nap.cancel()

    def _is_over(self) -> bool:
        if not (self._running or self._ready or self._delayed):
            self._as_caller(self._take_item)  # to learn whether one is left, with or without room
        return not (self._running or self._ready or self._delayed)

    def _wake_if_needed(self) -> None:
        if self._called_from_elsewhere or (not self._running and self._is_over()):
            self.wake()

    def _end_delays(self) -> None:
        while self._delayed and self._delayed[0][0] <= trio.current_time():
            _, _, job = heapq.heappop(self._delayed)
            self._ready.append(job)  # ahead of every item that is not yet taken
            self._queue.join(self)

    # Starting

    def take_turn(self) -> bool:
        """Try to start one job. Return False if there was none to start."""
        had_job = self._as_caller(self._start_next)
        if self._calls is None and not self._ready:
            self._queue.leave(self)
        self._wake_if_needed()
        return bool(had_job)

    def _take_item(self) -> None:
        if self._calls is None:
            return
        try:
            index, args = call_user(next, self._calls)
        except StopIteration:
            self.take_no_more()
        else:
            name = call_user(self._name, *args) if callable(self._name) else self._name
            self._ready.append(BatchItem(index, args, name))

    def _start_next(self) -> bool:
        if not self._ready:
            self._take_item()
        if not self._ready:
            return False
        self._check_parent()
        job = self._ready[0]
        if job.child is None and self._refusal is not None:
            self._settle_refused(self._refusal)
            return True
        try:
            child = self._start_attempt(job)
        except SpawnRefusedError as refusal:
            if not refusal.retryable:  # else a grant was of no use, or a callback took the slot
                self._settle_refused(refusal)
            return True
        if not self._running:
            self._queue.drop_claim(self)
        self._ready.popleft()
        job.child = child
        job.earlier_error, job.error = job.error, None
        job.attempts += 1
        self._running[child] = job
        child.on_end(functools.partial(self._on_end, child))
        return True

    def _start_attempt(self, job: BatchItem) -> Subagent[Any]:
        if job.child is None:
            return start_subagent(self.parent, self._fn, *job.args, name=job.name, **self._options)
        options = self._options | {"model": next_model(self._retry, job.attempts)}
        return resume_subagent(self.parent, job.child, self._fn, *job.args, **options)

    def _settle_refused(self, refusal: SpawnRefusedError) -> None:
        job = self._ready.popleft()
        if job.child is None:
            self._refusal = refusal
        else:
            refusal.__cause__ = job.error
        self._judge.failed(self, job, refusal)

    def _check_parent(self) -> None:
        if self.parent.state is _STOPPING:
            parent = f"{self.parent.name!r} ({self.parent.id})"
            raise SubagentCancelledError(f"The subagents of {parent} were cancelled with it.")

    # Ending

    def _on_end(self, child: Subagent[Any]) -> None:
        job = self._running.pop(child)
        if not self.stopped:
            self._decisive = child
        self._as_caller(self._conclude, job, child)
        if self._delayed and not self._running:
            self._queue.claim(self)
        self._wake_if_needed()

    def _conclude(self, job: BatchItem, child: Subagent[Any]) -> None:
        try:
            value = child.result_nowait()
        except Exception as error:
            job.error = error
        if job.error is None:
            self._judge.succeeded(self, job, value)
        elif self.stopped or self.parent.state is _STOPPING:
            was_stopped = is_a(job.error, SubagentCancelledError)
            self.log_lost(job.earlier_error if was_stopped else job.error)
            self._check_parent()
        elif should_retry(self._retry, job.error, job.attempts):
            due = trio.current_time() + next_delay(self._retry, job.attempts)
            heapq.heappush(self._delayed, (due, job.index, job))
            self.wake()
        else:
            self._judge.failed(self, job, job.error)

    def _as_caller(self, step: Callable[..., object], *args: object) -> object:
        """Run a step that may reach the user's code, and keep what it raises for `run`."""
        try:
            return self._context.run(step, *args)
        except BaseException as error:
            self._fail(error)
            return None

    def _fail(self, error: BaseException) -> None:
        """The first error wins, but an interrupt such as Ctrl-C beats any ordinary error."""
        outranks = _is_interrupt(error) and not _is_interrupt(self._error)
        if outranks or not self.stopped:
            self.log_lost(self._error)
            self._error = error
            self.stop()
        else:
            self.log_lost(error)

    def log_lost(self, error: BaseException | None) -> None:
        """Log an error that will never reach the caller."""
        if error is not None and not is_a(error, SubagentCancelledError):
            message = "work under %r (%s) failed, but its call ended for another reason"
            log_failure(error, message, self.parent.name, self.parent.id)


def _is_interrupt(error: BaseException | None) -> bool:
    return error is not None and not is_a(error, Exception)


def _caller_is_not(parent: Session) -> bool:
    """Whether the calling task belongs to a session, and that is not `parent`."""
    try:
        return current_session() is not parent
    except RuntimeError:
        return False
