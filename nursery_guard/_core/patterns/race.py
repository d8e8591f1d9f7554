"""Taking the first result that is good enough."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar, Unpack

from nursery_guard import NurseryGuardError, Session
from nursery_guard._core.patterns.arguments import (
    SpawnOptions,
    check_not_awaitable,
    check_plain_function,
    one_argument_each,
)
from nursery_guard._core.patterns.batch import Batch, BatchItem
from nursery_guard._core.patterns.retry import Retry
from nursery_guard._util.exceptions import is_a
from nursery_guard._util.interrupts import call_user, protected
from nursery_guard._util.logs import log_failure
from nursery_guard._util.text import describe, one_line

T = TypeVar("T")
Item = TypeVar("Item")


class NoWinnerError(NurseryGuardError):
    """A race ended with no value that `accept` took.

    Args:
        outcomes: Each contender's value or exception.
    """

    outcomes: list[Any]
    """For each item in order: the value that was not accepted, or the exception.

    If a limit refused an item for good, that refusal is the last, since no later item was taken.
    """

    def __init__(self, outcomes: Sequence[Any]) -> None:
        errors = [outcome for outcome in outcomes if is_a(outcome, Exception)]
        rejected = len(outcomes) - len(errors)
        message = f"The race had no winner: {len(errors)} failed and {rejected} not accepted."
        if errors:
            message += f" The first error: {one_line(describe(errors[0]), 200)}"
        super().__init__(message if outcomes else "The race had no winner: it had no items.")
        self.outcomes = list(outcomes)


@protected
async def race_subagents(
    parent: Session,
    fn: Callable[[Session, Item], Awaitable[T]],
    items: Iterable[Item],
    *,
    accept: Callable[[T], object] | None = None,
    retry: Retry | None = None,
    name: str | Callable[[Item], str] | None = None,
    **options: Unpack[SpawnOptions],
) -> T:
    """Run `fn(session, item)` as a subagent for each item, and return the first accepted value.

    Items start as in `map_subagents`: lazily, and as many at once as the limits allow. A contender
    that fails or is refused only drops out. Its error is logged, unless a `NoWinnerError` carries
    it. An exception from `items`, `name` or `accept` ends the race, and is raised as itself.

    The winner cancels the rest. However the call ends, a cancel included, nothing that it started
    is still alive.

    Args:
        parent: The session whose subagents they become.
        fn: An async function, called with the new session and one item.
        items: Any iterable. It may be endless.
        accept: A plain function that says whether a value wins. By default, any value does.
        retry: How to retry each contender. A value that is not accepted is not retried.
        name: The subagents' name, or a function that gives the name for an item.
        **options: The other options of `spawn_subagent`, as for `map_subagents`.

    Returns:
        The winner's value.

    Raises:
        NoWinnerError: No value was accepted. Its `outcomes` say what became of each item.
        SubagentCancelledError: `parent` is stopping.
        DeadlockError: As for `map_subagents`.

    Example:
        ```python
        patch = await race_subagents(root, write_patch, approaches, accept=lambda p: p.tests_pass)
        ```
    """
    check_plain_function("accept", accept)
    race = _Race(accept)
    batch = Batch(parent, fn, one_argument_each(items), race, retry, name, options)
    try:
        await batch.run()
    except BaseException:
        race.log_failures(parent)
        raise
    if not race.won:
        raise NoWinnerError([outcome for _, outcome in sorted(race.outcomes.items())])
    race.log_failures(parent)
    winner: T = race.winner
    return winner


class _Race:
    """The judge of a race. It keeps the losers' outcomes until a value is accepted."""

    def __init__(self, accept: Callable[[Any], object] | None) -> None:
        self.won = False
        self.winner: Any = None
        self.outcomes: dict[int, object] = {}
        self._failures: list[Exception] = []
        self._accept = accept

    def succeeded(self, batch: Batch, job: BatchItem, value: object) -> None:
        if batch.stopped:
            return
        if self._accepts(value):
            self.won = True
            self.winner = value
            batch.stop()
        else:
            self.outcomes[job.index] = value

    def failed(self, batch: Batch, job: BatchItem, error: Exception) -> None:
        self.outcomes[job.index] = error
        self._failures.append(error)
        if job.child is None:  # the later items would be refused too, and they may be endless
            batch.take_no_more()

    def _accepts(self, value: object) -> bool:
        if self._accept is None:
            return True
        verdict = call_user(self._accept, value)
        check_not_awaitable("accept", verdict)
        return bool(verdict)

    def log_failures(self, parent: Session) -> None:
        for error in self._failures:
            log_failure(error, "a contender in a race under %r (%s) failed", parent.name, parent.id)
