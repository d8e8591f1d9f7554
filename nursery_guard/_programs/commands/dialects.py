"""How each coding agent is started, and what the rows of its JSON stream mean.

A row that matches no case is skipped, so a new kind of row or a changed field does no harm. No
argument here gives a program any permission.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any

from nursery_guard._programs.commands.answer import Answer, Cause
from nursery_guard._programs.commands.bill import Bill, Spending

Row = dict[str, Any]

MAX_BROKEN_STREAMS = 5
"""In a row. opencode asks again at once and without end, and reports no usage for any of them."""


class Dialect(abc.ABC):
    """The reader of one run. `write` takes the work so far, a piece at a time."""

    def __init__(self, write: Callable[[str], None], bill: Bill) -> None:
        self._write = write
        self._bill = bill
        self._paragraph_break = ""
        self.conversation_id: str | None = None
        self.answer = Answer()
        self.error: str | None = None
        self.hopeless = False
        """The program must be stopped, since it would not stop by itself."""

    @staticmethod
    @abc.abstractmethod
    def arguments(args: Sequence[str], resume: str | None) -> list[str]:
        """All that follows the program's name, given the user's own arguments."""

    @staticmethod
    def as_text(prompt: str) -> str:
        """The prompt in a form that the program hands to its model."""
        return prompt

    @abc.abstractmethod
    def read(self, row: Row) -> None: ...

    def _write_paragraph(self, text: str) -> None:
        self._write(self._paragraph_break + text)
        self._paragraph_break = "\n\n"


class ClaudeCode(Dialect):
    """Reports each request's tokens as they are used, and dollars only in its last row."""

    def __init__(self, write: Callable[[str], None], bill: Bill) -> None:
        super().__init__(write, bill)
        self._message_id = ""
        """Of the message that is being streamed."""
        self._usage: Row = {}
        self._last_text_id: str | None = None
        """Of the last message that had text."""

    @staticmethod
    def arguments(args: Sequence[str], resume: str | None) -> list[str]:
        streaming = ["--output-format", "stream-json", "--verbose", "--include-partial-messages"]
        return ["-p", *streaming, *args, *(["--resume", resume] if resume else [])]

    @staticmethod
    def as_text(prompt: str) -> str:
        # Claude Code would take it for one of its own commands, such as /login.
        return f"The request:\n\n{prompt}" if prompt.lstrip().startswith("/") else prompt

    def read(self, row: Row) -> None:
        match row:
            case {"type": "assistant", "message": {"id": str(id), "content": list(blocks)}}:
                if not row.get("parent_tool_use_id"):
                    for block in blocks:
                        self._read_block(id, block)
        match row:
            case {"type": "system", "subtype": "init", "session_id": str(id)}:
                self.conversation_id = id
            case {"type": "stream_event", "event": event} if not row.get("parent_tool_use_id"):
                self._read_event(event)
            case {"type": "assistant", "message": {"id": str(id), "usage": usage}}:
                self._report_request(id, usage)  # its own subagents' requests come only this way
            case {"type": "result"}:
                self._read_result(row)

    def _read_block(self, message_id: str, block: object) -> None:
        """The answer is put together here, since a result row has only its last message."""
        match block:
            case {"type": "text", "text": str(text)}:
                self.answer.add(text, same_message=message_id == self._last_text_id)
                self._last_text_id = message_id
            case {"type": "tool_use"}:
                self.answer.tool_called()

    def _end_message(self, stop_reason: str) -> None:
        match stop_reason:
            case "max_tokens" | "model_context_window_exceeded":
                self.answer.cut(Cause.LENGTH)
                if self.answer.is_mid_sentence:
                    self._paragraph_break = ""
            case "refusal":
                self.answer.cut(Cause.FILTER)
            case "end_turn":  # a hook can make it go on, with no result row between
                self.answer.end_turn()

    def _read_event(self, event: object) -> None:
        match event:
            case {"type": "message_delta", "delta": {"stop_reason": str(stop_reason)}}:
                self._end_message(stop_reason)
        match event:
            case {"type": "message_start", "message": {"id": str(id), "usage": dict(usage)}}:
                self._message_id, self._usage = id, usage
                self._report_request(id, usage)
            case {"type": "message_delta", "usage": dict(usage)}:
                self._usage |= {name: count for name, count in usage.items() if count}
                self._report_request(self._message_id, self._usage)
            case {"type": "content_block_start", "content_block": {"type": "text"}}:
                self._write_paragraph("")
            case {"delta": {"type": "text_delta", "text": str(text)}}:
                self._write(text)

    def _report_request(self, id: str, usage: object) -> None:
        spending = Spending(
            fresh=_add_up([usage], "input_tokens"),
            cache_write=_add_up([usage], "cache_creation_input_tokens"),
            cache_read=_add_up([usage], "cache_read_input_tokens"),
            output=_add_up([usage], "output_tokens"),
        )
        self._bill.request(id, spending)

    def _read_result(self, row: Row) -> None:
        by_model = row.get("modelUsage")
        models = list(by_model.values()) if isinstance(by_model, dict) else []
        spending = Spending(
            fresh=_add_up(models, "inputTokens"),
            cache_write=_add_up(models, "cacheCreationInputTokens"),
            cache_read=_add_up(models, "cacheReadInputTokens"),
            output=_add_up(models, "outputTokens"),
            usd=_add_up([row], "total_cost_usd"),
        )
        self._bill.total(spending)
        match row:
            case {"is_error": True, "errors": [str(error), *_]}:
                self.error = error
            case {"is_error": True}:
                self.error = str(row.get("result") or row.get("subtype"))
            case {"result": str(text)}:
                self._end_message(str(row.get("stop_reason")))
                self.answer.end_turn()
                if text.strip() not in self.answer.text:  # as with --json-schema
                    self.answer.add(text)
                    self.answer.end_turn()


class Codex(Dialect):
    """Reports tokens only when its turn completes, and never dollars."""

    @staticmethod
    def arguments(args: Sequence[str], resume: str | None) -> list[str]:
        return ["exec", "--json", *args, *(["resume", resume, "-"] if resume else [])]

    def read(self, row: Row) -> None:
        match row:
            case {"type": "thread.started", "thread_id": str(id)}:
                self.conversation_id = id
            case {"type": "item.completed", "item": {"type": "agent_message", "text": str(text)}}:
                self._write_paragraph(text)
                self.answer.add(text)
            case {"type": "item.started" | "item.updated", "item": {"type": kind}}:
                if kind not in ("agent_message", "reasoning"):
                    self.answer.tool_called()
            case {"type": "item.completed", "item": {"type": "file_change"}}:
                self.answer.tool_called()
            case {"type": "error", "message": str(error)}:
                self.error = error
                self.answer.cut(Cause.FILTER if "content_filter" in error else Cause.STREAM)
            case {"type": "turn.failed", "error": {"message": str(error)}}:
                self.error = error
            case {"type": "turn.completed"}:
                self.error = None  # any so far was retried
                self.answer.end_turn()
                usage = [row.get("usage")]
                cached = _add_up(usage, "cached_input_tokens")
                fresh = max(0, _add_up(usage, "input_tokens") - cached)
                output = _add_up(usage, "output_tokens")
                self._bill.total(Spending(fresh=fresh, cache_read=cached, output=output))


class Opencode(Dialect):
    """Reports tokens after each step, and dollars if it knows the model's price."""

    def __init__(self, write: Callable[[str], None], bill: Bill) -> None:
        super().__init__(write, bill)
        self._step_has_calls = False
        self._broken_in_a_row = 0

    @staticmethod
    def arguments(args: Sequence[str], resume: str | None) -> list[str]:
        return ["run", "--format", "json", *args, *(["--session", resume] if resume else [])]

    def read(self, row: Row) -> None:
        match row:
            case {"sessionID": str(id)} if self.conversation_id is None:
                self.conversation_id = id
        match row:
            case {"type": "text", "part": {"metadata": {"compaction_continue": True}}}:
                self.answer.forget_last_turn()  # it was the summary of the conversation
            case {"type": "text", "part": {"text": str(text)}}:
                self._write_paragraph(text)
                self.answer.add(text)
            case {"type": "step_finish", "part": {"id": str(id)} as step}:
                self._finish_step(step.get("reason"))
                self._report_step(id, step)
            case {"type": "tool_use"}:
                self._step_has_calls = True
            case {"type": "error", "error": {"data": {"message": str(error)}}}:
                self.error = error
            case {"type": "error", "error": error}:
                self.error = str(error)

    def _finish_step(self, reason: object) -> None:
        is_broken = False
        # Some providers give "stop" as the reason after calls too.
        if reason == "tool-calls" or self._step_has_calls:
            self.answer.tool_called()
        elif reason == "stop":
            self.error = None  # any so far was retried
            self.answer.end_turn()
        elif reason == "length":
            self.answer.cut(Cause.LENGTH)
        elif reason == "content-filter":
            self.answer.cut(Cause.FILTER)
        else:
            self.answer.cut(Cause.STREAM)
            is_broken = True
        self._step_has_calls = False
        self._broken_in_a_row = self._broken_in_a_row + 1 if is_broken else 0
        if self._broken_in_a_row == MAX_BROKEN_STREAMS:
            self.hopeless = True

    def _report_step(self, id: str, step: Row) -> None:
        tokens = step.get("tokens")
        cache = tokens.get("cache") if isinstance(tokens, dict) else None
        spending = Spending(
            fresh=_add_up([tokens], "input"),
            cache_write=_add_up([cache], "write"),
            cache_read=_add_up([cache], "read"),
            output=_add_up([tokens], "output", "reasoning"),
            usd=_add_up([step], "cost"),
        )
        self._bill.request(id, spending)


DIALECTS: dict[str, type[Dialect]] = {"claude": ClaudeCode, "codex": Codex, "opencode": Opencode}


def _add_up(tables: Sequence[object], *names: str) -> float:
    """The sum of these fields in these tables. A missing or senseless value counts as 0."""
    values = [table.get(name) for table in tables if isinstance(table, dict) for name in names]
    return sum(value for value in values if isinstance(value, int | float) and 0 < value < 1e15)
