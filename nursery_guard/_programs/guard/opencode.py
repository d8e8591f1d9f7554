"""opencode, through a plugin that is added for one run. `opencode_plugin.js` is its other half."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import httpx2

from nursery_guard import NurseryGuardError, State
from nursery_guard._metering import has_dollar_cap, meter_of
from nursery_guard._metering.relay import Page, Relay
from nursery_guard._programs.client_settings import (
    OPENCODE_CONTENT,
    is_on,
    opencode_catalog,
    opencode_content,
    opencode_settings,
)
from nursery_guard._programs.guard.client import Client, GuardError
from nursery_guard._util.checks import url_fault
from nursery_guard._util.read_only import options_in

_PLUGIN = Path(__file__).with_name("opencode_plugin.js")
_USUAL_SERVERS = [
    "https://api.anthropic.com",
    "https://api.githubcopilot.com",
    "https://api.groq.com",
    "https://api.mistral.ai",
    "https://api.openai.com",
    "https://api.x.ai",
    "https://chatgpt.com",
    "https://generativelanguage.googleapis.com",
    "https://opencode.ai",
    "https://openrouter.ai",
]
"""Their addresses are built into opencode, or into the libraries that it calls them with."""
_ORIGIN = re.compile(r"""https?://[\w.:\[\]-]+(?=[/?"'\s]|$)""", re.ASCII)


@attrs.define(kw_only=True)
class Opencode(Client):
    tested_version = "1.19.5"

    _origins: dict[str, str] = attrs.Factory(dict)
    """Each server that it may call, under its name in the relay."""
    _subagents: set[str] = attrs.Factory(set)
    _outcomes: dict[str, State] = attrs.Factory(dict)
    """Of each session that has had an error since its last request."""

    async def upstreams(self) -> Mapping[str, str]:
        args = self.command[1:]
        switches = [option for option, _ in options_in(args) if option in ("--pure", "--attach")]
        switches += ["attach"] if args[:1] == ["attach"] else []
        if is_on(self.environment, "OPENCODE_PURE"):
            switches.append("OPENCODE_PURE")
        if switches:
            raise GuardError(f"opencode's {switches[0]} would switch the guard off. Leave it out.")

        providers = str(opencode_settings(args, self.cwd).get("provider"))
        providers = re.sub(r"\{env:(\w+)\}", lambda m: self.environment.get(m[1], ""), providers)
        of_sdks = [url for name, url in self.environment.items() if name.endswith("_BASE_URL")]
        text = " ".join([providers, *of_sdks, *_USUAL_SERVERS, *opencode_catalog()])
        origins = sorted({url for url in _ORIGIN.findall(text) if not url_fault(url)})
        self._origins = {str(number): origin for number, origin in enumerate(origins)}
        return self._origins

    def pages(self) -> Mapping[str, Page]:
        return {"hook": self._answer}

    async def prepare(self, relay: Relay, folder: Path) -> None:
        # With any plugin, opencode first asks npm for a package. Offline, the retries take 75 s.
        added = {"npm_config_fetch_retries": "0"}
        options = {
            "hook": relay.url("hook"),
            "relays": {origin: relay.url(name) for name, origin in self._origins.items()},
            "addedVariables": [name for name in added if name not in self.environment],
        }
        content = opencode_content(self.environment)
        content["plugin"] = [*content.get("plugin", []), [_PLUGIN.as_uri(), options]]
        self.environment = added | self.environment | {OPENCODE_CONTENT: json.dumps(content)}

    async def sender(self, headers: httpx2.Headers) -> tuple[str | None, str | None]:
        session = headers.get("x-opencode-session-id", "")
        return self._note_request(session, headers.get("x-opencode-parent-session-id"))

    def _note_request(self, session: str, parent: str | None) -> tuple[str | None, str | None]:
        self._outcomes.pop(session, None)
        if parent is not None:
            self._subagents.add(session)
        return self._subagent(session), self._subagent(parent)

    def _subagent(self, session: str | None) -> str | None:
        return session if session in self._subagents else None

    async def _answer(self, body: bytes) -> bytes:
        try:
            return json.dumps({"message": await self._take(json.loads(body))}).encode()
        except NurseryGuardError as refusal:
            return json.dumps({"refusal": str(refusal)}).encode()

    async def _take(self, report: Any) -> str | None:
        """Returns what the person is to be told, if anything."""
        mirror = self.mirror
        match report:
            case {"type": "prompt", "text": str(text)} if self.has_person:
                if "run" in self.command and re.fullmatch('"[^"]*"', text):
                    text = text[1:-1]  # opencode quotes an argument, and a quote requests nothing
                return self.raise_limits(text)
            case {"type": "task", "args": {"task_id": str(id)}} if id in self._subagents:
                pass  # a resume, which is decided at its first request
            case {"type": "task", "callID": str(call), "sessionID": str(id), "args": dict(args)}:
                name, prompt = str(args.get("subagent_type")), str(args.get("prompt"))
                await mirror.admit(call, self._subagent(id), name, prompt)
            case {"type": "call", "callID": str(call), "status": status}:
                if child := report.get("sessionId"):
                    self._subagents.add(child)
                    await mirror.bind(call, child)
                if status in ("completed", "error"):
                    mirror.end_call(call)
                if child and status == "error":  # it may have failed before it was ever busy
                    mirror.end(child, self._outcomes.get(child, State.FAILED))
            case {"type": "session.error", "sessionID": str(id)}:
                was_stopped = report.get("error") == "MessageAbortedError"
                self._outcomes[id] = State.CANCELLED if was_stopped else State.FAILED
            case {"type": "session.idle", "sessionID": str(id)} if id in self._subagents:
                mirror.end(id, self._outcomes.get(id, State.COMPLETED))
            case {"type": "unrelayed", "host": str(host), "session": str(id), "parent": parent}:
                if self.has_person and has_dollar_cap(meter_of(mirror.session), mirror.session):
                    raise GuardError(
                        f"Requests to {host} cannot be relayed, so they cannot be kept to a cap in "
                        "dollars. Give their provider a baseURL in opencode's settings."
                    )
                async with mirror.paying(*self._note_request(id, parent)):
                    pass  # the subagent must still have a slot
        return None
