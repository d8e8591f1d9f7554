"""Claude Code under the guard: what its hooks, requests and records say of its subagents."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path

import attrs
import httpx2
import trio

from nursery_guard import NurseryGuardError, State
from nursery_guard._metering.relay import Page, Relay, usual_upstreams, without_proxy
from nursery_guard._programs.client_settings import Table
from nursery_guard._programs.guard.claude_records import SubagentRecords
from nursery_guard._programs.guard.claude_settings import BASE_URL, ClaudeSettings, read_settings
from nursery_guard._programs.guard.client import Client, GuardError
from nursery_guard._programs.guard.mirror import ask_in_client
from nursery_guard._programs.guard.status_file import keep_status_in
from nursery_guard.approval import Answer, Request, reset, set_approver
from nursery_guard.notices import parse_notices

_STARTING_TOOLS = ("Agent", "Monitor")
_SCHEDULING_TOOLS = ("ScheduleWakeup", "CronCreate")
_TOOLS_BY_EVENT = {
    "PreToolUse": (*_STARTING_TOOLS, *_SCHEDULING_TOOLS),
    "PermissionRequest": _STARTING_TOOLS,
    "PostToolUse": (*_STARTING_TOOLS, "TaskStop"),
    "PostToolUseFailure": _STARTING_TOOLS,
    "PostToolBatch": (),
    "SubagentStart": (),
    "SubagentStop": (),
    "StopFailure": (),
    "Stop": (),
    "UserPromptSubmit": (),
    "SessionEnd": (),
}
_OUTCOMES = {"completed": State.COMPLETED, "failed": State.FAILED}
_WRAPPED = re.compile(r"^\s*<[a-z]+(?:[-_][a-z]+)*-(?:notification|message|reminder)\b", re.M)
"""How Claude Code passes on the words of a task or of another agent."""
_LOOK_EVERY = 0.25
_RECORD_TIME = 2
"""The longest wait for a subagent's record, in seconds. Some runs keep none."""
_NOTICE_TIME = 1
"""The longest wait for the notice that says how a monitor has ended, in seconds."""


@attrs.define(kw_only=True)
class ClaudeCode(Client):
    tested_version = "2.1.358"

    _settings: ClaudeSettings = attrs.field(init=False)
    _records: SubagentRecords = attrs.Factory(SubagentRecords)
    _status_file: Path | None = None
    _has_shown_question: bool = False
    _started: set[str] = attrs.Factory(set)
    _unbound: set[str] = attrs.Factory(set)
    """The subagents that have started, and whose call is still to be looked up."""
    _doubted: dict[str, State] = attrs.Factory(dict)
    """The ends that were reported since each subagent's last request, and are not yet recorded."""
    _monitors: dict[str, float] = attrs.Factory(dict)
    """When each expires. No hook reports that."""
    _scheduled: set[str] = attrs.Factory(set)
    """The prompts that a model has left for later. They come back as if they were typed."""

    async def upstreams(self) -> Mapping[str, str]:
        self._settings = read_settings(self.command[1:], self.environment, self.cwd)
        usual = usual_upstreams(self.mirror.session, self._settings.variables)
        return {BASE_URL: usual[BASE_URL]} if self._settings.can_be_relayed else {}

    def pages(self) -> Mapping[str, Page]:
        return {"hook": self._answer_hook}

    async def prepare(self, relay: Relay, folder: Path) -> None:
        own, url = self._settings, relay.url("hook")
        variables = without_proxy(own.variables)
        if own.can_be_relayed:
            variables[BASE_URL] = relay.url(BASE_URL)
        settings = own.with_guard(_hooks(url), url, variables)
        if self.has_person and not own.is_headless:
            set_approver(self.mirror.session.root, self._ask, timeout=None)
            self._status_file = folder / "status"
            settings["statusLine"] = own.status_line(self._status_file)
        file = folder / "settings.json"
        file.write_text(json.dumps(settings), encoding="utf-8")
        self.command[1:] = ["--settings", str(file), *own.arguments]
        self.environment |= variables

    async def sender(self, headers: httpx2.Headers) -> tuple[str | None, str | None]:
        self.has_subscription |= "sk-ant-oat" in headers.get("authorization", "")
        agent = headers.get("x-claude-code-agent-id")
        if agent is None:
            return None, None
        conversations = self._records.conversations
        if not conversations:
            raise GuardError(
                "Claude Code runs none of the guard's hooks, so no subagent may start."
            )
        is_ours = agent in self._started or headers.get("x-claude-code-session-id") in conversations
        if not is_ours:  # a command has started another Claude Code, whose ends we cannot hear
            return None, None
        parent = headers.get("x-claude-code-parent-agent-id")
        self._doubted.pop(agent, None)
        # A first request can beat its record, and a wrong guess would give it a sibling's name.
        give_up_at = trio.current_time() + _RECORD_TIME
        await self._read_records()
        while self.mirror.would_guess(agent, parent) and trio.current_time() < give_up_at:
            await trio.sleep(_RECORD_TIME / 100)
            await self._read_records()
        return agent, parent

    async def watch(self) -> None:
        async with trio.open_nursery() as nursery:
            if self._status_file is not None:
                nursery.start_soon(keep_status_in, self._status_file, self)
            while True:
                await trio.sleep(_LOOK_EVERY)
                await self._read_records()

    async def _read_records(self) -> None:
        for agent in tuple(self._unbound):
            if call := self._records.call_of(agent):
                await self.mirror.bind(call, agent)
                self._unbound.discard(agent)
        self.find_ends()

    def find_ends(self) -> None:
        for agent in self.mirror.between_requests():
            if agent in self._monitors:
                if self._monitors[agent] <= trio.current_time():
                    self.mirror.end(agent)
            elif outcome := self._records.outcome_of(agent):
                self.mirror.end(agent, outcome)

    async def _answer_hook(self, content: bytes) -> bytes:
        event, reply = json.loads(content), None
        self._records.add_conversation(event["session_id"], event.get("transcript_path") or "")
        agent = event.get("agent_id")
        match event["hook_event_name"]:
            case "PreToolUse" if event["tool_name"] in _STARTING_TOOLS:
                reply = await self._decide(event)
            case "PreToolUse" if prompt := event["tool_input"].get("prompt"):
                self._scheduled.add(prompt.strip())
            case "PermissionRequest":
                self._has_shown_question = True
            case "PostToolUse":
                await self._take_result(event)
            case "PostToolUseFailure":
                self.mirror.end_call(event["tool_use_id"])
            case "PostToolBatch":  # all that is heard of a call that another hook has denied
                for call in event["tool_calls"]:
                    if call["tool_name"] in _STARTING_TOOLS:
                        self.mirror.end_call(call["tool_use_id"])
            case "SubagentStart" if agent not in self._started:
                self._started.add(agent)
                self._unbound.add(agent)
            case "SubagentStop":
                self._doubt_or_end(agent, State.COMPLETED)
            case "StopFailure" if agent is not None:
                self.mirror.end(agent, State.FAILED)
                self._unbound.discard(agent)
            case "Stop" if agent is None:
                await self._end_unlisted(event.get("background_tasks"))
            case "UserPromptSubmit":
                reply = self._take_prompt(event["prompt"], agent)
            case "SessionEnd" if event.get("reason") == "clear" and self.has_person:
                reset(self.mirror.session.root)
                self.mirror.session.root.reset_started()
        return json.dumps(reply or {}).encode()

    async def _decide(self, event: Table) -> Table | None:
        await self._read_records()
        given, is_monitor = event["tool_input"], event["tool_name"] == "Monitor"
        name = str(given.get("description") or "subagent")
        prompt = name if is_monitor else str(given.get("prompt", ""))
        try:
            question = await self.mirror.admit(
                event["tool_use_id"], event.get("agent_id"), name, prompt, is_monitor=is_monitor
            )
        except NurseryGuardError as refusal:
            return _decision("deny", str(refusal))
        if question is None:
            return None  # never "allow", which would overrule the person's own permissions
        self._has_shown_question = False
        return _decision("ask", question)

    async def _ask(self, request: Request) -> str:
        """A permission mode may let a call go on with no question shown, and that is no consent."""
        answer = await ask_in_client(request)
        return answer if self._has_shown_question else Answer.DENY

    async def _take_result(self, event: Table) -> None:
        call, result = event["tool_use_id"], event["tool_response"]
        match event["tool_name"], result:
            case "TaskStop", {"task_id": task}:
                self.mirror.end(task, State.CANCELLED)
            case "Monitor", {"taskId": task}:
                lasts = math.inf if result.get("persistent") else result.get("timeoutMs")
                self._monitors.setdefault(task, trio.current_time() + (lasts or math.inf) / 1000)
                await self.mirror.bind(call, task)
            case "Agent", {"agentId": agent}:
                await self.mirror.bind(call, agent)
                if result.get("status") == "completed":
                    self.mirror.end(agent)
        self.mirror.end_call(call)

    def _doubt_or_end(self, agent: str, outcome: State) -> None:
        """Another hook can send a subagent back to work, and a notice can come after a resume."""
        if self._records.call_of(agent) is None:
            self.mirror.end(agent, outcome)
            self._unbound.discard(agent)
        else:
            self._doubted[agent] = outcome

    async def _end_unlisted(self, tasks: list[Table] | None) -> None:
        """The main conversation's turn is over, so only its background tasks can be running."""
        await self._read_records()
        self.mirror.end_calls(None)
        if tasks is None:
            return
        listed = {task["id"] for task in tasks}
        may_have_children = any(task["type"] not in ("monitor", "shell") for task in tasks)
        for agent in self.mirror.between_requests():
            if agent in listed:
                continue
            if agent in self._monitors:
                give_up_at = trio.current_time() + _NOTICE_TIME
                self._monitors[agent] = min(self._monitors[agent], give_up_at)
            elif not may_have_children:
                self.mirror.end(agent, self._doubted.get(agent, State.CANCELLED))

    def _take_prompt(self, prompt: str, agent: str | None) -> Table | None:
        for notice in parse_notices(prompt):
            if notice.task_id is not None and notice.ended:
                outcome = _OUTCOMES.get(notice.status or "", State.CANCELLED)
                self._doubt_or_end(notice.task_id, outcome)
        is_scheduled = any(each in prompt for each in self._scheduled)
        if agent is not None or is_scheduled or _WRAPPED.search(prompt):
            return None
        self.mirror.end_calls(None)  # an interrupt ends them without a word
        if self.has_person and (changes := self.raise_limits(prompt)):
            return {"systemMessage": changes}
        return None


def _hooks(url: str) -> Table:
    hooks = {}
    for event, tools in _TOOLS_BY_EVENT.items():
        hook = {"type": "http", "url": url}
        if event == "PreToolUse":
            hook["onFailure"] = "block"
        hooks[event] = [{"matcher": "|".join(tools), "hooks": [hook]}]
    return hooks


def _decision(decision: str, reason: str) -> Table:
    fields = {"permissionDecision": decision, "permissionDecisionReason": reason}
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **fields}}
