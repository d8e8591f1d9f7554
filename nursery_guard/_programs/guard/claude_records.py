"""The files in which Claude Code records each subagent.

Only they tell which call started a subagent that is still running, and that it was interrupted or
has reached its turn limit.
"""

import glob
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs

from nursery_guard import State

_INTERRUPTED = "[Request interrupted by user"
_TAIL_BYTES = 16_384
"""The rows that mark an end are short."""


@attrs.define
class SubagentRecords:
    _folders: dict[str, Path] = attrs.Factory(dict)
    """By the id of the conversation."""
    _files: dict[str, Path] = attrs.Factory(dict)

    @property
    def conversations(self) -> list[str]:
        return list(self._folders)

    def add_conversation(self, id: str, transcript: str) -> None:
        self._folders[id] = Path(transcript.removesuffix(".jsonl"), "subagents")

    def call_of(self, agent: str) -> str | None:
        """The id of the tool call that started it. If it has one, its end will be recorded."""
        call: str | None = self._facts(agent).get("toolUseId")
        return call

    def outcome_of(self, agent: str) -> State | None:
        """How it ended, or None if it is not recorded to have."""
        facts = self._facts(agent)
        if not facts:
            return None
        last = _last_message(self._files[agent].with_name(f"agent-{agent}.jsonl"))
        if facts.get("stoppedByUser") or _is_interruption(last):
            return State.CANCELLED
        if facts.get("finished"):
            return State.FAILED if last.get("isApiErrorMessage") else State.COMPLETED
        return None

    def _facts(self, agent: str) -> dict[str, Any]:
        with suppress(OSError, ValueError, TypeError, StopIteration):  # it may not be written yet
            if not (agent in self._files and self._files[agent].exists()):
                name = glob.escape(f"agent-{agent}.meta.json".replace("/", "_"))
                self._files[agent] = next(
                    path for folder in self._folders.values() for path in folder.rglob(name)
                )
            return dict(json.loads(self._files[agent].read_bytes()))
        return {}


def _last_message(transcript: Path) -> dict[str, Any]:
    with suppress(OSError), transcript.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        for line in reversed(file.read().splitlines()):
            with suppress(ValueError):
                if isinstance(row := json.loads(line), dict) and "message" in row:
                    return row
    return {}


def _is_interruption(row: dict[str, Any]) -> bool:
    match row:
        case {"type": "user", "message": {"content": [{"type": "text", "text": str(text)}]}}:
            return text.startswith(_INTERRUPTED)
    return False
