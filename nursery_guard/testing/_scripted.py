"""A model that follows a script."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import attrs
import trio

from nursery_guard._util.text import one_line
from nursery_guard.testing._serving import serving
from nursery_guard.testing._steps import Hang, HttpError, Reply, Step, chunks, in_full


@attrs.frozen
class ModelRequest:
    """One request, as the model got it."""

    body: dict[str, Any]
    headers: dict[str, str] = attrs.field(repr=False)
    """By lower-case name. Empty unless it came over HTTP."""

    @property
    def messages(self) -> list[dict[str, Any]]:
        return list(self.body["messages"])

    @property
    def prompt(self) -> str:
        """The first user message, which tells one agent's conversation from another's."""
        return next((str(m["content"]) for m in self.messages if m["role"] == "user"), "")

    @property
    def last(self) -> str:
        """The text of the last message: a prompt, a tool's result or notices."""
        return str(self.messages[-1]["content"])

    @property
    def tools(self) -> list[str]:
        """The names of those on offer."""
        return [tool["function"]["name"] for tool in self.body.get("tools", ())]


class ScriptedModel:
    """Answers each request with a step, and keeps it in `requests`.

    The script is a list of steps, a dict of such lists by words of the prompt, or a function from
    a `ModelRequest` to a step. Give the model to a loop as its `transport`, or `serve()` it.
    """

    def __init__(
        self,
        script: Iterable[Step] | Mapping[str, Iterable[Step]] | Callable[[ModelRequest], Step],
    ) -> None:
        self.requests: list[ModelRequest] = []
        self._choose = script if callable(script) else _following(script)
        self._lock = threading.Lock()

    def serve(self) -> AbstractContextManager[str]:
        """Serve chat completions on a free loopback port, from threads. Yields the base URL."""
        return serving(self._answer)

    async def __call__(
        self, body: dict[str, Any], receive: Callable[[dict[str, Any]], None]
    ) -> None:
        """Be a loop's transport. A request that is cancelled has still used its step."""
        await trio.lowlevel.checkpoint()
        step, number = self._answer(body, {})
        if isinstance(step, HttpError):
            error = {"code": step.status, "message": step.message, "retry_after": step.retry_after}
            receive({"error": error})
            return
        for delay, chunk in chunks(step, number):
            await trio.sleep(delay)
            receive(chunk)
        if isinstance(step, Hang):
            await trio.sleep_forever()

    def _answer(
        self, body: dict[str, Any], headers: dict[str, str]
    ) -> tuple[Reply | HttpError, int]:
        with self._lock:
            self.requests.append(request := ModelRequest(body, headers))
            return in_full(self._choose(request)), len(self.requests)


def _following(
    script: Iterable[Step] | Mapping[str, Iterable[Step]],
) -> Callable[[ModelRequest], Step]:
    lists: Mapping[str, Iterable[Step]] = script if isinstance(script, Mapping) else {"": script}
    if any(isinstance(steps, str) or not isinstance(steps, Iterable) for steps in lists.values()):
        raise TypeError("script must have its steps in a list, even if there is only one")
    queues = {words: deque(map(in_full, steps)) for words, steps in lists.items()}

    def choose(request: ModelRequest) -> Step:
        if queue := next((q for words, q in queues.items() if words in request.prompt), None):
            return queue.popleft()
        return HttpError(400, f"the script has no step left for {one_line(request.prompt, 60)!r}")

    return choose
