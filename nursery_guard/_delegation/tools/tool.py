"""One tool, running a call of it, and turning whatever comes of that into a plain result."""

import inspect
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Literal

import attrs
import trio

from nursery_guard import NurseryGuardError, Session, TreeLimitError
from nursery_guard._delegation.notices.outcome import fit_for_a_model, text_of
from nursery_guard._delegation.tools.parameters import arguments_for, parameters_of
from nursery_guard._util.checks import check_access, check_callable, check_seconds, check_text
from nursery_guard._util.exceptions import is_a, leaves
from nursery_guard._util.interrupts import await_user
from nursery_guard._util.logs import log_failure
from nursery_guard._util.text import describe, one_line

TaskState = Literal["running", "completed", "error"]


class ToolError(NurseryGuardError):
    """Raise it in a tool to give the model this message, flagged as an error."""


@attrs.frozen
class SpentCount:
    """A count of the whole tree that has refused a call, and that only `reset_started` lowers."""

    what: Literal["tree", "resumes"]
    used: int
    limit: int


class ResumeLimitError(ToolError):
    def __init__(self, used: int, limit: int) -> None:
        super().__init__(
            f"Resume limit reached: tasks have been continued {used} of {limit} times in "
            "the whole tree. Waiting will not help. Finish with what you have, or do the "
            "remaining work yourself."
        )
        self.used, self.limit = used, limit


@attrs.frozen
class ToolResult:
    """What a call of a tool gave. Two are equal if a model could not tell them apart."""

    text: str
    """What the model is to read."""
    is_error: bool = False
    """Whether the call, or the work that it shows, has failed."""
    task_id: str | None = attrs.field(default=None, kw_only=True, eq=False)
    """The task, delegation or monitor that it shows, if it shows one."""
    state: TaskState | None = attrs.field(default=None, kw_only=True, eq=False)
    """The state of that work, as in `<task state="...">`: "running", "completed" or "error"."""
    waited: bool = attrs.field(default=False, kw_only=True, eq=False)
    """Whether the call did nothing but wait for work that was running, even if it timed out.

    A loop need not count such a turn. This is false for a timeout of 0, for work that had already
    ended, and for a monitor that is still going, since a model could repeat those for ever.
    """
    _spent: SpentCount | None = attrs.field(default=None, kw_only=True, eq=False, repr=False)


class Tool:
    """An async function as a tool for models.

    The schema comes from the annotations of all parameters but the first. Each may be `str`,
    `int`, `float`, `bool` or a `Literal` of strings; a dataclass, a TypedDict or a pydantic model;
    or a `list` of any of these; with `| None` or without. `Annotated[str, "words"]` describes a
    parameter. A constraint, as in `Annotated[int, Field(le=5)]`, is in the schema and is enforced.

    The function reports a fault to the model by raising `ToolError`. Any other exception is
    logged, and the model is told its type and text.

    Args:
        fn: `async fn(session, ...)`, which returns a `str` or a `ToolResult`.
        access: What a session must have, all of it, to be offered the tool and to call it. With
            neither "write" nor "shell", MCP clients are told that the tool is read-only.
        name: The default is the function's name.
        description: The default is the function's docstring.
        timeout: After these seconds a call is cancelled, and the model is told so. Until then its
            session does not count as silent. A slow tool with no timeout must call
            `session.heartbeat()`. A cancel waits for `trio.to_thread.run_sync`, unless that is
            given `abandon_on_cancel=True`.

    Raises:
        TypeError: `fn` is not async, or has a parameter of some other type.
        ValueError: The name is one that some provider would refuse, or there is no description.

    Example:
        ```python
        async def tide(session: Session, port: Annotated[str, "Such as Brest."]) -> str:
            return await almanac.next_high_tide(port)


        Tool(tide, description="Get the next high tide.", access={"network"}, timeout=30)
        ```
    """

    def __init__(
        self,
        fn: Callable[..., Awaitable[str | ToolResult]],
        *,
        access: Iterable[str],
        name: str | None = None,
        description: str | None = None,
        timeout: float | None = None,
    ) -> None:
        check_callable("fn", fn)
        if not any(map(inspect.iscoroutinefunction, (fn, type(fn).__call__))):
            raise TypeError(f"fn must be an async function, not {fn!r}")
        if timeout is not None:
            check_seconds("timeout", timeout)
        self.fn = fn
        """The function that a call runs."""
        self.access = check_access(access)
        """What a session needs in order to call it."""
        self.name: str = getattr(fn, "__name__", "") if name is None else name
        """What a model calls it."""
        self.description = (inspect.getdoc(fn) or "") if description is None else description
        """What a model is told of it."""
        self.timeout = timeout
        """The seconds that a call may take, or None."""
        check_text("name", self.name)
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", self.name):  # what every provider accepts
            raise ValueError(f"name must be up to 64 letters, digits, _ and -, not {self.name!r}")
        check_text("description (or the function's docstring)", self.description)
        self._parameters = parameters_of(fn)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"


async def dispatch(tool: Tool, session: Session, given: object) -> ToolResult:
    """No `Exception` leaves this, and the result holds no object of the tool's."""
    try:
        return _plain(await _call(tool, session, given))
    except Exception as error:
        causes = list(leaves(error))  # a nursery inside a tool wraps even a ToolError in a group
        if len(causes) == 1 and is_a(causes[0], NurseryGuardError):
            words = fit_for_a_model(text_of(causes[0]), session)
            return ToolResult(words, is_error=True, spent=_spent_count(causes[0]))
        log_failure(error, "the tool %s failed", tool.name)
        words = one_line(fit_for_a_model(describe(error), session), 1000)
        return ToolResult(f"{tool.name} failed: {words}", is_error=True)


def _spent_count(error: BaseException) -> SpentCount | None:
    if type(error) is TreeLimitError:
        return SpentCount("tree", error.started, error.limit)
    if type(error) is ResumeLimitError:
        return SpentCount("resumes", error.used, error.limit)
    return None


async def _call(tool: Tool, session: Session, given: object) -> object:
    try:
        arguments = arguments_for(tool._parameters, given)
    except ValueError as error:
        takes = ", ".join(tool._parameters) or "no arguments"
        raise ToolError(
            f"Bad arguments: {error}. Nothing was done. Call again; {tool.name} takes {takes}."
        ) from None
    if tool.timeout is None:
        return await await_user(tool.fn, session, **arguments)
    with session.throttled("tool"), trio.move_on_after(tool.timeout):
        return await await_user(tool.fn, session, **arguments)
    raise ToolError(
        f"{tool.name} was stopped, because it may take {tool.timeout:g} seconds at most. "
        "It may have done part of its work."
    )


def _plain(result: object) -> ToolResult:
    if not isinstance(result, ToolResult):
        return ToolResult(_text(result))
    return attrs.evolve(result, text=_text(result.text), is_error=bool(result.is_error))


def _text(result: object) -> str:
    if not is_a(result, str):
        raise TypeError(f"a tool's result must be a str, not a {type(result).__name__}")
    return text_of(result)
