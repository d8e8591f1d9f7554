"""Running one call of a tool, and turning whatever comes of it into a plain result."""

import attrs
import trio

from nursery_guard import NurseryGuardError, Session, TreeLimitError
from nursery_guard._delegation.notices.outcome import fit_for_a_model, text_of
from nursery_guard._delegation.tools.parameters import arguments_for
from nursery_guard._delegation.tools.tool import (
    ResumeLimitError,
    SpentCount,
    Tool,
    ToolError,
    ToolResult,
)
from nursery_guard._util.exceptions import is_a, leaves
from nursery_guard._util.interrupts import await_user
from nursery_guard._util.logs import log_failure
from nursery_guard._util.text import describe, one_line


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
