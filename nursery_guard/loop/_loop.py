"""The loop's public face, and what it keeps from one run to the next."""

import logging

import trio

from nursery_guard import Session
from nursery_guard._util.checks import check_callable, check_text, check_type, url_fault
from nursery_guard._util.extras import require
from nursery_guard._util.keys import Keys
from nursery_guard.config._config import key_variables
from nursery_guard.loop._conversation import Conversations
from nursery_guard.loop._endpoints import Endpoint, Endpoints
from nursery_guard.loop._errors import LoopError
from nursery_guard.loop._partial_work import Work
from nursery_guard.loop._requests import Asker, Transport
from nursery_guard.loop._turns import Turns
from nursery_guard.tools import Toolset

logger = logging.getLogger("nursery_guard")

_FORGOTTEN = "This task is being continued, but your earlier conversation is no longer kept."


class ModelLoop:
    """Runs models with the tools of one tree, by the settings in `toolset.config`.

    `model` is for sessions that name none, such as the root. `transport` stands in for the
    network, as a `nursery_guard.testing.ScriptedModel` does.
    """

    def __init__(
        self,
        toolset: Toolset,
        model: str | None = None,
        base_url: str | None = None,
        *,
        transport: Transport | None = None,
    ) -> None:
        check_type("toolset", toolset, Toolset)
        if model is not None:
            check_text("model", model)
        if base_url is not None:
            check_type("base_url", base_url, str)
            if fault := url_fault(base_url):
                raise ValueError(f"base_url {fault}")
        if transport is None:
            require("openai", extra="openai")
        else:
            check_callable("transport", transport)
        self._toolset, self._model, self._transport = toolset, model, transport
        self._endpoints = Endpoints(toolset.config.providers, base_url, model)
        self._clients: dict[Endpoint, Transport] = {}
        self._setting_up = trio.Lock()
        self._conversations = Conversations()
        self._unpriced: set[str] = set()

    async def run(self, session: Session, prompt: str, *, instructions: str = "") -> str:
        """Give the model the prompt, and return its answer once its background work has ended.

        Cancelling this closes the request and sees foreground tasks out. What the model has said
        is the session's partial work, and the next run of this session id continues from there.
        """
        check_type("session", session, Session)
        check_type("prompt", prompt, str)
        check_type("instructions", instructions, str)
        if (model := session.model or self._model) is None:
            raise ValueError("model must be given, to the loop or to the agent that it runs")
        await trio.lowlevel.checkpoint()
        toolset, config = self._toolset, self._toolset.config
        self._warn_if_unpriced(session, model)
        work = Work(session, Keys(key_variables(config)))
        with self._conversations.continued(session.id) as conversation:
            forgotten = _FORGOTTEN if session.run > 1 and not conversation.messages else ""
            # Made once for the run, because any change to it voids the server's prompt cache.
            system = "\n\n".join(
                filter(None, (instructions, toolset.instructions(session), forgotten))
            )
            conversation.tell(prompt)
            transport = self._transport or await self._client(self._endpoints.endpoint_of(model))
            asker = Asker(session, config, model, self._endpoints.name_of(model), transport, work)
            try:
                return await Turns(session, toolset, conversation, asker, work.keys, system).take()
            except LoopError as error:
                error.partial = work.partial
                raise

    async def _client(self, endpoint: Endpoint) -> Transport:
        async with self._setting_up:
            if endpoint not in self._clients:
                self._clients[endpoint] = await trio.to_thread.run_sync(
                    _new_client, endpoint, abandon_on_cancel=True
                )
        return self._clients[endpoint]

    def _warn_if_unpriced(self, session: Session, model: str) -> None:
        in_dollars = session.budget is not None and session.budget.usd is not None
        if in_dollars and model not in self._toolset.config.prices and model not in self._unpriced:
            self._unpriced.add(model)
            logger.warning(
                "%s has no price in toolset.config, so no dollar budget can stop it", model
            )


def _new_client(endpoint: Endpoint) -> Transport:
    from nursery_guard.loop._http import HttpTransport

    return HttpTransport(endpoint)
