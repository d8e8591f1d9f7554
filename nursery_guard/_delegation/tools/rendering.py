"""How work is shown to a model: inside our tags, as text, and a page at a time."""

import bisect
import contextvars
import json
import math

import attrs

from nursery_guard._delegation.delegations.jobs import Job
from nursery_guard._delegation.tools.tool import TaskState, ToolError, ToolResult
from nursery_guard._util.amounts import exact_dollars
from nursery_guard._util.keys import Keys
from nursery_guard._util.text import escape, one_line

PAGE = 20_000
"""Characters."""
GLIMPSE = 2_000
"""Characters, from the end of work that is unfinished."""


@attrs.frozen
class Room:
    """How much text a caller passes on to its model without cutting it."""

    size: float = math.inf
    """In bytes of JSON, which is the longest form in which a client might count it."""
    lines: float = math.inf

    def holds(self, text: str) -> bool:
        size = len(json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace"))
        return size <= self.size and text.count("\n") < self.lines


page_room = contextvars.ContextVar("page_room", default=Room())  # noqa: B039 (it is frozen)
"""The room for a page of the call in hand, without the tags and advice around it."""


def _length_that_fits(text: str, lead: str = "") -> int:
    """How much of the text's start fits a page, once it is escaped and follows `lead`."""
    room = page_room.get()

    def overflows(length: int) -> bool:
        return not room.holds(escape(lead + text[:length]))

    if room == Room() or not overflows(len(text)):
        return len(text)
    return max(1, bisect.bisect(range(1, len(text)), False, key=overflows))


def fits_a_page(text: str) -> bool:
    return len(text) <= PAGE and _length_that_fits(text) == len(text)


def page(id: str, text: str, offset: int, lead: str = "") -> tuple[str, str]:
    """One page of the text, and the line that says how to read on, if there is more."""
    if not 0 <= offset <= len(text):
        raise ToolError(f"offset must be from 0 to {len(text)}, which is the length of {id}.")
    end = offset + _length_that_fits(text[offset : offset + PAGE], lead)
    if end >= len(text):
        return text[offset:], ""
    return text[offset:end], (
        f"\nThis is cut at character {end} of {len(text)}. "
        f'Read on with delegation_read(id="{id}", offset={end}).'
    )


def glimpse(partial: str) -> str:
    text = Keys().hide(partial)  # before a cut can halve a key
    length = _length_that_fits(text[-GLIMPSE:][::-1])
    return text if length >= len(text) else "…" + text[-length:]


def running(id: str, words: str) -> ToolResult:
    return _task(id, "running", escape(words))


def progress(job: Job, advice: str) -> ToolResult:
    """Show work that has not ended."""
    facts = f"Age: {job.age():,.0f} s."
    if job.runs:
        run = job.current_run()
        used = job.runs[0].session.statistics().subtree
        state = "ending" if run is None else run.state
        facts = f"State: {state}. {facts} Used: {used.tokens:,} tokens, {exact_dollars(used.usd)}."
    lines = [advice, facts]
    partial = glimpse(job.partial())
    if partial:
        lines += ["Its latest work, unfinished:", partial]
    return running(job.id, "\n".join(lines))


def ending(job: Job, offset: int) -> ToolResult:
    """Show one page of work that has ended."""
    report, keys = job.report(), Keys()  # a stored file may be from a time when none were hidden
    text = keys.hide(report.text)
    if report.fault is None:
        note = f"\n{report.note}" if report.note else ""
        shown, more = page(job.id, text, offset, note)
        return _task(job.id, "completed", escape(shown), more + escape(note))
    lead = one_line(keys.hide(report.fault), 1000)
    if text:
        lead += "\nIts work so far, unfinished:\n"
    shown, more = page(job.id, text, offset, lead)
    return _task(job.id, "error", escape(lead + shown), more)


def _task(id: str, state: TaskState, inside: str, after: str = "") -> ToolResult:
    tag = "task_error" if state == "error" else "task_result"
    text = f'<task id="{id}" state="{state}">\n<{tag}>{inside}</{tag}>\n</task>{after}'
    return ToolResult(text, is_error=state == "error", task_id=id, state=state)
