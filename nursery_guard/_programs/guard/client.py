"""What the guard needs to know about one kind of program."""

import os
from collections.abc import Container, Mapping
from pathlib import Path
from typing import ClassVar

import attrs
import httpx2

from nursery_guard import NurseryGuardError
from nursery_guard._metering.relay import Page, Relay, usual_upstreams
from nursery_guard._programs.guard.mirror import SubagentMirror
from nursery_guard.approval import apply_requested_limits


class GuardError(NurseryGuardError):
    """The program cannot be guarded as it is set up. The message names the flag or setting."""


@attrs.define(kw_only=True)
class Client:
    """One run of a program. As it stands, it meters any program that uses the usual SDKs.

    A subclass adds a hook that reports to `mirror`, and says whose each request is.
    """

    tested_version: ClassVar[str | None] = None
    """What the program's `--version` has in it, in the release that the tests run."""

    mirror: SubagentMirror
    command: list[str]
    environment: dict[str, str]
    """The program's whole environment."""
    cwd: Path
    has_person: bool
    """Whether a person gave the command, and so may raise limits and see a status line."""
    flagged_limits: Container[str] = ()
    """Those that the person set on the command line."""
    has_subscription: bool = False
    """Set once a request shows a sign-in that is not billed by the token."""

    async def upstreams(self) -> Mapping[str, str]:
        """Where its requests would go, each under a name. Empty if they cannot be relayed.

        This is called first.

        Raises:
            GuardError: A flag or a setting would switch the guard off.
        """
        return usual_upstreams(self.mirror.session, self.environment)

    def pages(self) -> Mapping[str, Page]:
        """What answers its hooks, each under a name."""
        return {}

    async def prepare(self, relay: Relay, folder: Path) -> None:
        """Change `command` and `environment`, so that the program uses the relay.

        Args:
            relay: Its `url` gives the address of each upstream and page. Each has the secret in it.
            folder: For files that the program is to read. It is private, and lasts for the run.
        """
        self.environment |= {name: relay.url(name) for name in await self.upstreams()}

    async def sender(self, headers: httpx2.Headers) -> tuple[str | None, str | None]:
        """The ids of the subagent that makes a request and of its parent, as `mirror` has them.

        Raises:
            NurseryGuardError: The request is refused.
        """
        return None, None

    async def watch(self) -> None:
        """Run beside the program until cancelled, to `find_ends` in good time."""

    def find_ends(self) -> None:
        """Tell `mirror` of the ends that no hook reports. This is also called last of all."""

    def raise_limits(self, prompt: str) -> str:
        """Obey a plain request in the person's own prompt, and return what to tell them.

        A prompt that came with the command may be a file's text, so a flag wins over it. One that
        is typed later is the person's newer wish.
        """
        came_with_command = not os.isatty(0) or any(prompt.strip() in it for it in self.command)
        fixed = self.flagged_limits if came_with_command else ()
        changes = apply_requested_limits(self.mirror.session.root, prompt, fixed=fixed)
        return " ".join(map(str, changes))
