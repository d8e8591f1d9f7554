"""A model that follows a script."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import attrs
import trio

from nursery_guard._testing.serving import serving
from nursery_guard._testing.steps import Hang, HttpError, Reply, Step, chunks, in_full, within_cap
from nursery_guard._util.text import one_line


@attrs.frozen
class ModelRequest:
    """One request, as the model got it."""

    body: dict[str, Any]
    """The request's JSON, with the loop's `params` in it."""
    headers: dict[str, str] = attrs.field(repr=False)
    """By lower-case name. Empty unless it came over HTTP."""

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The conversation so far, from the system prompt on."""
        return list(self.body["messages"])

    @property
    def prompt(self) -> str:
        """The first user message, which tells one agent's conversation from another's."""
        return next((str(m["content"]) for m in self.messages if m["role"] == "user"), "")

    @property
    def last(self) -> str:
        """The text of the last message: a prompt or a tool's result, and any notices after it."""
        return str(self.messages[-1]["content"])

    @property
    def tools(self) -> list[str]:
        """The names of the tools on offer."""
        return [tool["function"]["name"] for tool in self.body.get("tools", ())]


class ScriptedModel:
    """A model that answers each request with a step of its script.

    Give it to a loop as its `transport`, or `serve()` it. A step is text, a `Call` or a list of
    them, a `Reply`, a `Cut`, a `Hang` or an `HttpError`.

    Args:
        script: A list of steps, which are used in order. Or a dict of such lists, of which a
            request uses the first whose key is part of its `prompt`. Or a function from a
            `ModelRequest` to a step. With no step left, the answer is a 400 that names the prompt.

    Raises:
        TypeError: A step is none of those.

    Example:
        ```python
        model = ScriptedModel([HttpError(500), Call("read", {"path": "a.py"}), "It is fine."])
        loop = ModelLoop(toolset, "acme/small", transport=model)
        ```
    """

    def __init__(
        self,
        script: Iterable[Step] | Mapping[str, Iterable[Step]] | Callable[[ModelRequest], Step],
    ) -> None:
        self.requests: list[ModelRequest] = []
        """Every request so far, in order."""
        self._choose = script if callable(script) else _following(script)
        self._lock = threading.Lock()

    def serve(self) -> AbstractContextManager[str]:
        """Serve streamed chat completions on a free loopback port, for a `with` block.

        The server runs in threads and on the real clock, so the block may wait for a subprocess.
        An exception in a script's function is raised as the block ends.

        Returns:
            A context manager that gives the base URL.
        """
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
            if delay is not None:
                await trio.sleep(delay)
            receive(chunk)
        if isinstance(step, Hang):
            await trio.sleep_forever()

    def _answer(
        self, body: dict[str, Any], headers: dict[str, str]
    ) -> tuple[Reply | HttpError, int]:
        with self._lock:
            request = ModelRequest(body, headers)
            self.requests.append(request)
            step = within_cap(in_full(self._choose(request)), body)
        # Ids go by the conversation, since the order of parallel requests is up to chance.
        return step, 1 + sum(message["role"] == "assistant" for message in body.get("messages", ()))


def _following(
    script: Iterable[Step] | Mapping[str, Iterable[Step]],
) -> Callable[[ModelRequest], Step]:
    lists: Mapping[str, Iterable[Step]] = script if isinstance(script, Mapping) else {"": script}
    if any(isinstance(steps, str) or not isinstance(steps, Iterable) for steps in lists.values()):
        raise TypeError("script must have its steps in a list, even if there is only one")
    queues = {words: deque(map(in_full, steps)) for words, steps in lists.items()}

    def choose(request: ModelRequest) -> Step:
        queue = next((steps for words, steps in queues.items() if words in request.prompt), None)
        if queue:
            return queue.popleft()
        return HttpError(400, f"the script has no step left for {one_line(request.prompt, 60)!r}")

    return choose
