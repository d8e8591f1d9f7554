"""How work is shown to a model: inside our tags, as text, and a page at a time."""

from nursery_guard._util.text import escape, one_line
from nursery_guard.tools._tool import ToolError, ToolResult

PAGE = 20_000
"""Characters."""


def page(id: str, text: str, offset: int) -> tuple[str, str]:
    """One page of the text, and the line that says how to read on, if there is more."""
    if not 0 <= offset <= len(text):
        raise ToolError(f"offset must be from 0 to {len(text)}, which is the length of {id}.")
    end = offset + PAGE
    if end >= len(text):
        return text[offset:], ""
    return text[offset:end], (
        f"\nThis is cut at character {end} of {len(text)}. "
        f'Read on with delegation_read(id="{id}", offset={end}).'
    )


def running(id: str, advice: str) -> ToolResult:
    return ToolResult(
        f'<task id="{id}" state="running">\n<task_result>{advice}</task_result>\n</task>'
    )


def completed(id: str, result: str, offset: int = 0, note: str | None = None) -> ToolResult:
    return ToolResult(_task(id, "completed", "task_result", "", result, offset) + _line(note))


def failed(id: str, why: str, partial: str, offset: int = 0) -> ToolResult:
    lead = escape(one_line(why, 1000)) + ("\nIts work so far, unfinished:\n" if partial else "")
    return ToolResult(_task(id, "error", "task_error", lead, partial, offset), is_error=True)


def _task(id: str, state: str, tag: str, lead: str, text: str, offset: int) -> str:
    shown, more = page(id, text, offset)
    return f'<task id="{id}" state="{state}">\n<{tag}>{lead}{escape(shown)}</{tag}>\n</task>{more}'


def _line(note: str | None) -> str:
    return f"\n{escape(note)}" if note else ""
