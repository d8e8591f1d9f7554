"""Codex, through hooks that are added for one run, and through its subagents' transcripts.

Codex has two sets of tools for subagents. The first names a subagent by the id of its thread. The
second names it by a path such as `/root/tides`, which is unique only within a conversation.
"""

import hashlib
import json
import shlex
import sys
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs
import httpx2
import trio

from nursery_guard import NurseryGuardError, State
from nursery_guard._metering.relay import Page, Relay
from nursery_guard._programs.client_settings import codex_upstream, parse_table, values_of
from nursery_guard._programs.guard.client import Client, GuardError
from nursery_guard._util.read_only import options_in

_HOOK = Path(__file__).with_name("codex_hook.py")
_EVENTS = {
    "PreToolUse": ("pre_tool_use", "^(collaboration)?spawn_agent$"),
    "PostToolUse": ("post_tool_use", "^(collaboration)?spawn_agent$"),
    "SubagentStart": ("subagent_start", None),
    "SubagentStop": ("subagent_stop", None),
    "UserPromptSubmit": ("user_prompt_submit", None),
}
"""Each with its name in the table of trusted hooks, and its matcher."""

# In seconds.
_HOOK_TIMEOUT = 86_400
"""Codex lets the call go on if its hook times out, and an approver may take long."""
_POLL = 0.25


@attrs.define(kw_only=True)
class _Thread:
    """A subagent. Only its transcript shows that it has failed or been stopped."""

    agent: str
    """Its id in the mirror."""
    turn: str | None = None
    """The one that it is working on."""
    transcript: Path | None = None
    _bytes_read: int = 0

    def read_on(self) -> State | None:
        """How its turn has ended, if the new lines of the transcript say so."""
        if self.transcript is None or self.turn is None:
            return None
        outcome = None
        with suppress(OSError), self.transcript.open("rb") as file:
            file.seek(self._bytes_read)
            while (line := file.readline()).endswith(b"\n"):
                self._bytes_read += len(line)
                match parse_table(json.loads, line):
                    case {"payload": {"type": "turn_aborted", "turn_id": self.turn}}:
                        outcome = State.CANCELLED
                    case {"payload": {"type": "task_complete", "turn_id": self.turn} as end}:
                        outcome = State.FAILED if end.get("error") else State.COMPLETED
                    case {"type": "session_meta", "payload": {"agent_path": str(path)} as meta}:
                        if meta.get("id") == self.agent:
                            self.agent = f"{meta.get('session_id')}{path}"
        return outcome


@attrs.define(kw_only=True)
class Codex(Client):
    tested_version = "0.177.3"

    _base_url_key: str | None = None
    _threads: dict[str, _Thread] = attrs.Factory(dict)
    _calls: defaultdict[str, list[str]] = attrs.Factory(lambda: defaultdict(list))
    """The calls to spawn that each thread has made since its last request."""

    async def upstreams(self) -> Mapping[str, str]:
        args = self.command[1:]
        switches = [option for option, _ in options_in(args) if option in ("--remote", "--cloud")]
        switches += [
            f"--disable {name}" for name in values_of(args, "--disable") if name == "hooks"
        ]
        keys = [setting.partition("=")[0].strip() for setting in values_of(args, "-c", "--config")]
        switches += [f"-c {key}" for key in keys if key.partition(".")[0] == "hooks"]
        if switches:
            raise GuardError(f"Codex's {switches[0]} would switch the guard off. Leave it out.")
        self._base_url_key, url = codex_upstream(args, self.environment) or (None, None)
        return {} if url is None else {"model": url}

    def pages(self) -> Mapping[str, Page]:
        return {"hook": self._answer}

    async def prepare(self, relay: Relay, folder: Path) -> None:
        settings = ["features.hooks=true", *_hook_settings(relay.url("hook"))]
        if self._base_url_key is not None:
            settings.append(f'{self._base_url_key}="{relay.url("model")}"')
        place = _after_last_setting(self.command)
        self.command[place:place] = [word for setting in settings for word in ("-c", setting)]

    async def sender(self, headers: httpx2.Headers) -> tuple[str | None, str | None]:
        id, parent = headers.get("thread-id", ""), headers.get("x-codex-parent-thread-id")
        self.has_subscription |= "chatgpt-account-id" in headers
        self.find_ends()
        for call in self._calls.pop(id, ()):  # no hook reports a call that has failed
            self.mirror.end_call(call)
        if headers.get("x-openai-subagent") == "collab_spawn":
            about = parse_table(json.loads, headers.get("x-codex-turn-metadata", ""))
            thread = self._threads.setdefault(id, _Thread(agent=id))
            thread.turn = about.get("turn_id")
            if about.get("agent_name", "/root") != "/root":
                thread.agent = f"{about.get('session_id')}{about['agent_name']}"
        if id in self._threads:
            return self._agent(id), self._agent(parent)
        return self._agent(parent), None  # a reviewer works for its parent

    async def watch(self) -> None:
        while True:
            await trio.sleep(_POLL)
            self.find_ends()

    def find_ends(self) -> None:
        for thread in self._threads.values():
            if outcome := thread.read_on():
                thread.turn = None
                self.mirror.end(thread.agent, outcome)

    def _agent(self, thread_id: str | None) -> str | None:
        return self._threads[thread_id].agent if thread_id in self._threads else None

    async def _answer(self, body: bytes) -> bytes:
        try:
            message = await self._take(parse_table(json.loads, body))
        except NurseryGuardError as refusal:
            denial = {"hookEventName": "PreToolUse", "permissionDecision": "deny"}
            denial["permissionDecisionReason"] = str(refusal)
            return json.dumps({"hookSpecificOutput": denial}).encode()
        return json.dumps({"systemMessage": message} if message else {}).encode()

    async def _take(self, event: dict[str, Any]) -> str | None:
        """Returns what the person is to be told, if anything."""
        self.find_ends()
        id = event.get("agent_id") or event.get("session_id", "")
        match event:
            case {"hook_event_name": "PreToolUse", "tool_use_id": call, "tool_input": dict(input)}:
                name = input.get("task_name") or input.get("agent_type") or "subagent"
                self._calls[id].append(call)
                await self.mirror.admit(call, self._agent(id), str(name), str(input.get("message")))
            case {
                "hook_event_name": "PostToolUse",
                "tool_use_id": call,
                "tool_response": str(text),
            }:
                match parse_table(json.loads, text):
                    case {"agent_id": str(child)}:
                        await self.mirror.bind(call, child)
                    case {"task_name": str(path)}:
                        await self.mirror.bind(call, f"{event.get('session_id')}{path}")
                self.mirror.end_call(call)
            case {"hook_event_name": "SubagentStart"}:
                thread = self._threads.setdefault(id, _Thread(agent=id))
                thread.turn, file = event.get("turn_id"), event.get("transcript_path")
                thread.transcript = Path(file) if file else None
            case {"hook_event_name": "SubagentStop"} if id in self._threads:
                # Another hook can make it go on, so a transcript is the better witness.
                if self._threads[id].transcript is None:
                    self.mirror.end(self._threads[id].agent)
            case {"hook_event_name": "UserPromptSubmit", "prompt": str(prompt)}:
                if self.has_person and "agent_id" not in event:
                    return self.raise_limits(prompt)
        return None


def _hook_settings(url: str) -> list[str]:
    """Codex runs only hooks whose hash it has been told to trust. Status 2 alone refuses a call."""
    program = shlex.join([sys.executable, "-IS", str(_HOOK), url])
    settings, trusted = [], {}
    for event, (name, matcher) in _EVENTS.items():
        command = f"{program} || exit 2" if event == "PreToolUse" else program
        hook = {"type": "command", "command": command, "timeout": _HOOK_TIMEOUT, "async": False}
        group = {"hooks": [hook]} if matcher is None else {"hooks": [hook], "matcher": matcher}
        settings.append(f"hooks.{event}={_to_toml([group])}")
        identity = _to_json({"event_name": name, **group})
        digest = hashlib.sha256(identity.encode()).hexdigest()
        key = f"/<session-flags>/config.toml:{name}:0:0"
        trusted[key] = {"enabled": True, "trusted_hash": f"sha256:{digest}"}
    return [*settings, f"hooks.state={_to_toml(trusted)}"]


def _after_last_setting(command: list[str]) -> int:
    """Where ours must go. A later `-c` would win, and one after a subcommand hides all before."""
    place = 1
    for index, word in enumerate(command):
        if word == "--":
            break
        if word.startswith(("-c", "--config")):
            place = index + (2 if word in ("-c", "--config") else 1)
    return place


def _to_toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f'"{key}"={_to_toml(each)}' for key, each in value.items()) + "}"
    return f"[{','.join(map(_to_toml, value))}]" if isinstance(value, list) else _to_json(value)


def _to_json(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
