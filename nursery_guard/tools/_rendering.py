"""How work is shown to a model: inside our tags, as text, and a page at a time."""

from nursery_guard._util.keys import Keys
from nursery_guard._util.text import escape, one_line
from nursery_guard.delegations._jobs import Job
from nursery_guard.tools._tool import TaskState, ToolError, ToolResult

PAGE = 20_000
"""Characters."""
GLIMPSE = 2_000
"""Characters, from the end of work that is unfinished."""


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


def glimpse(partial: str, keys: Keys) -> str:
    text = keys.hide(partial)  # before a cut can halve a key
    return text if len(text) <= GLIMPSE else "…" + text[-GLIMPSE:]


def running(id: str, words: str) -> ToolResult:
    return _task(id, "running", escape(words))


def progress(job: Job, advice: str, keys: Keys) -> ToolResult:
    """Show work that has not ended."""
    facts = f"Age: {job.age():,.0f} s."
    if job.runs:
        run = job.current_run()
        used = job.runs[0].session.statistics().subtree
        state = "ending" if run is None else run.state
        dollars = f"{used.usd:,.9f}".rstrip("0").rstrip(".")
        facts = f"State: {state}. {facts} Used: {used.tokens:,} tokens, ${dollars}."
    lines = [advice, facts]
    partial = glimpse(job.partial(), keys)
    if partial:
        lines += ["Its latest work, unfinished:", partial]
    return running(job.id, "\n".join(lines))


def ending(job: Job, offset: int, keys: Keys) -> ToolResult:
    """Show one page of work that has ended."""
    report = job.report()
    shown, more = page(job.id, keys.hide(report.text), offset)
    if report.fault is None:
        note = f"\n{escape(report.note)}" if report.note else ""
        return _task(job.id, "completed", escape(shown), more + note)
    lead = one_line(keys.hide(report.fault), 1000)
    if report.text:
        lead += "\nIts work so far, unfinished:\n"
    return _task(job.id, "error", escape(lead + shown), more)


def _task(id: str, state: TaskState, inside: str, after: str = "") -> ToolResult:
    tag = "task_error" if state == "error" else "task_result"
    text = f'<task id="{id}" state="{state}">\n<{tag}>{inside}</{tag}>\n</task>{after}'
    return ToolResult(text, is_error=state == "error", task_id=id, state=state)
