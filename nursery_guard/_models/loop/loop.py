"""The loop's public face, and the parts that it puts together for each run."""

import copy
import functools
import json
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, Generic, TypeVar, overload

import attrs
import trio

from nursery_guard import Session, SessionLocal, Usage
from nursery_guard._metering import (
    REFUSALS,
    Attempt,
    MeterError,
    Network,
    connections_of,
    meter_of,
    past_own_relay,
)
from nursery_guard._models.loop.chat_rounds import ChatRounds
from nursery_guard._models.loop.conversation import Conversation
from nursery_guard._models.loop.endpoints import Endpoints
from nursery_guard._models.loop.http import post
from nursery_guard._models.loop.loop_errors import ContextError, LoopError, ProviderError
from nursery_guard._models.loop.output_type import OutputType
from nursery_guard._models.loop.routes import Receive, Route, Send, Transport
from nursery_guard._models.loop.steering import Steering, Stop
from nursery_guard._models.loop.turn_policy import FORGOTTEN
from nursery_guard._policy.config import key_variables
from nursery_guard._util.checks import (
    check_callable,
    check_limit,
    check_text,
    check_type,
    url_fault,
    variable_fault,
)
from nursery_guard._util.interrupts import await_user, protected
from nursery_guard._util.text import encodable
from nursery_guard.config import ModelConfig
from nursery_guard.quota import Quota
from nursery_guard.tools import Toolset

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_NO_PARAMS: Mapping[str, Any] = MappingProxyType({})
_NO_SETTINGS = ModelConfig()


@attrs.frozen(kw_only=True)
class Completion(Generic[T_co]):
    """The result of `ModelLoop.complete`."""

    value: T_co
    """The answer as an instance of the `output` type. With no such type, it is `text`."""
    text: str
    """The model's last message, without its reasoning."""
    messages: list[dict[str, Any]] = attrs.field(repr=False)
    """The transcript in the chat completions format, from the system prompt to the answer.

    It is what the model last saw: earlier runs of the session are in it, and so is any compaction.
    """
    usage: Usage
    """What this call's own requests cost, without its subagents."""
    subtree: Usage
    """The whole cost: all that the session and its subagents spent during this call."""
    stop: Stop
    """`"done"`, or `"budget"` if a budget ran out and the model was told to answer at once."""


@protected
class ModelLoop:
    """Runs a model with the tools of one tree until it has an answer.

    Its other settings come from `toolset.config`. A tree may have many loops. They share their
    connections, and what they know of models that are down. Their requests are metered as
    `nursery_guard.meter` describes, under any `open_meter` around the session.

    | Failure | Attempts, counted for each row |
    |---|---|
    | 429, or a throttle under another status | 8, or up to 32 while other requests pass |
    | 5xx, 408, 409, an unknown `finish_reason`, another status with `Retry-After` | 5 |
    | No connection, or a cut or malformed stream | 5 |
    | Silence past `first_heartbeat` or `stale_after`, or else 600 s | 2 |
    | A refusal of `stream_options`, which is then left out | 2 |
    | A refusal of a cap that a budget made us add, which is then halved | Down to 256 tokens |
    | Any other status, an empty account, a length limit, a content filter | 1 |
    | A reply past 2 million characters, 500 calls, 4 MiB in one event or 128 MiB in all | 1 |

    The delay starts at 0.5 s and doubles, with no permit held. `Retry-After`, `retry-after-ms`,
    `x-should-retry` and a delay in a throttle's body are obeyed, but a wait of over 120 s fails at
    once. A subagent with no fallback left is not retried after silence, since its own clock ends
    it.

    In a tree, one request retries a failing model while the others wait. If the model stays down,
    new runs skip it unless it is their last, and one run probes it each minute. A refusal of one
    request, such as a flagged prompt, is no outage.

    Calls that a length limit has cut are not run, and the model is told to make them again. Fields
    that a server puts on a turn, such as reasoning and signatures, go back to that provider alone.
    Reasoning is taken out of the answer. A `</think>` with no opening tag may be a quotation, so in
    doubt the text before it is kept.

    Args:
        toolset: The tools to offer. Each session gets those that it has the access for.
        model: The model for sessions that name none, such as the root.
        base_url: The server, for models whose provider has no address in the config.
        api_key_env: The environment variable that holds the key for `base_url`, or else for the
            server of `model`. `OPENAI_API_KEY` goes only to OpenAI or to `OPENAI_BASE_URL`, unless
            it is named here.
        transport: Stands in for the network, as a `ScriptedModel` does. It is called as
            `await transport(body, receive)` with each request's JSON, and passes each chunk of
            the reply to `receive` as a dict. It reports a failure as the chunk
            `{"error": {"code": 429, "message": "...", "retry_after": 2}}`, whose fields are all
            optional. An exception that it raises ends the run, and is not retried.
        quota: Rates and a dollar cap for the requests, beside those of the session's meter. The
            tree's `Capacity` pools bound a model that has no rate.
        params: Fields for each request's body, such as `temperature`. They beat the model's own
            `params` in the config.
        fallback_models: The models to go on with, in order, when one fails for good.
        max_turns: The turns of one run. The default is the config's.

    Raises:
        ValueError: `params` is not JSON, or sets `model`, `messages` or `tools`. Or
            `api_key_env` is not the name of a variable.

    Example:
        ```python
        toolset = Toolset(root)
        loop = ModelLoop(toolset, "openai/gpt-6-luna", params={"seed": 1})
        toolset.agents.add(*presets(loop.run))
        print(await loop.run(root, "Explain tides"))
        ```
    """

    def __init__(
        self,
        toolset: Toolset,
        model: str | None = None,
        base_url: str | None = None,
        *,
        api_key_env: str | None = None,
        transport: Transport | None = None,
        quota: Quota | None = None,
        params: Mapping[str, Any] = _NO_PARAMS,
        fallback_models: Iterable[str] = (),
        max_turns: int | None = None,
    ) -> None:
        check_type("toolset", toolset, Toolset)
        if model is not None:
            check_text("model", model)
        if base_url is not None:
            check_type("base_url", base_url, str)
            fault = url_fault(base_url)
            if fault:
                raise ValueError(f"base_url {fault}")
        if api_key_env is not None:
            _check_variable_name(api_key_env)
        if transport is not None:
            check_callable("transport", transport)
        if quota is not None:
            check_type("quota", quota, Quota)
        check_limit("max_turns", max_turns)

        self._toolset = toolset
        self._model = model
        self._endpoints = Endpoints(toolset.config.providers, base_url, model, api_key_env)
        self._key_variables = [*key_variables(toolset.config), *filter(None, [api_key_env])]
        self._transport = transport
        self._quota = quota
        self._params = _checked_params(params)
        self._fallback_models = _checked_models(fallback_models)
        self._max_turns = max_turns
        self._conversations = SessionLocal("conversation", factory=lambda session: Conversation())
        self._is_running = SessionLocal("the loop is running", False)

    async def run(self, session: Session, prompt: str, *, instructions: str = "") -> str:
        """Return the text of `complete`'s answer. This fits an `Agent`'s `run` as it is."""
        return (await self.complete(session, prompt, instructions=instructions)).text

    @overload
    async def complete(
        self,
        session: Session,
        prompt: str,
        *,
        output: None = None,
        instructions: str = "",
        params: Mapping[str, Any] = ...,
    ) -> Completion[str]: ...

    @overload
    async def complete(
        self,
        session: Session,
        prompt: str,
        *,
        output: type[T],
        instructions: str = "",
        params: Mapping[str, Any] = ...,
    ) -> Completion[T]: ...

    async def complete(
        self,
        session: Session,
        prompt: str,
        *,
        output: type[Any] | None = None,
        instructions: str = "",
        params: Mapping[str, Any] = _NO_PARAMS,
    ) -> Completion[Any]:
        """Give the model the prompt, and return its answer once its background work has ended.

        The next call for the same session continues the conversation, also after a resume.

        Cancelling this closes the request, charges for what has come, and sees foreground tasks
        out. Background work runs on. What the model has said is the session's partial work.

        Args:
            session: Who asks and pays. Its `model` is used, or else the loop's.
            prompt: The user's message.
            output: A dataclass, TypedDict or pydantic model for the answer. Its schema is added to
                the system prompt. An invalid answer goes back with its faults, at most twice.
            instructions: The start of the system prompt.
            params: Fields for this call's requests. They beat the loop's.

        Returns:
            The answer, with its transcript and its cost.

        Raises:
            LoopError: There is no answer. Its subclass says why, and it has what the model had
                said in `partial`, with the `messages` and the `usage` so far.
            MeterError: The model has no price, under a cap in dollars. It has the same three
                fields.
            RuntimeError: This loop is already running for the session, or the session belongs to
                another thread.
            ValueError: Neither the session nor the loop names a model, or `params` is not valid.

        Example:
            ```python
            done = await loop.complete(root, "Is it safe?", output=Verdict, params={"seed": 1})
            print(done.value.safe, done.subtree.usd)
            ```
        """
        check_type("session", session, Session)
        check_type("prompt", prompt, str)
        check_type("instructions", instructions, str)
        params = self._params | _checked_params(params)
        model = session.model or self._model
        if model is None:
            raise ValueError("model must be given, to the loop or to the agent that it runs")
        parser = None if output is None else OutputType(output)
        await trio.lowlevel.checkpoint()

        conversation = self._conversations.get(session)
        before = session.statistics().subtree
        steering = Steering(
            session,
            self._toolset,
            quota=self._quota,
            max_turns=self._max_turns,
            key_variables=self._key_variables,
            output=parser,
        )
        rounds = ChatRounds(
            steering,
            conversation,
            self._system_prompt(session, instructions, parser),
            models=list(dict.fromkeys([model, *self._fallback_models])),
            route_to=functools.partial(self._route, session, params),
        )
        try:
            answer = await steering.answer(rounds, prompt, self._is_running)
        except (LoopError, MeterError) as error:
            vars(error)["messages"] = rounds.transcript()
            if _may_be_the_prompts_fault(error):
                conversation.withdraw_prompts()
            raise

        after = session.statistics().subtree
        return Completion(
            value=answer.value,
            text=answer.text,
            messages=rounds.transcript(),
            usage=steering.spent,
            subtree=Usage(after.usd - before.usd, after.tokens - before.tokens),
            stop=answer.stop,
        )

    def _system_prompt(self, session: Session, instructions: str, output: OutputType | None) -> str:
        """It is made once for a run, because any change to it voids the server's prompt cache."""
        parts = [instructions, self._toolset.instructions(session)]
        if session.run > 1 and not self._conversations.get(session).entries:
            parts.append(FORGOTTEN)
        if output is not None:
            parts.append(output.instructions)
        return encodable("\n\n".join(filter(None, parts)))

    def _route(self, session: Session, params: Mapping[str, Any], model: str) -> Route:
        send: Send
        if self._transport is None:
            endpoint = self._endpoints.endpoint_of(model)
            endpoint = attrs.evolve(endpoint, url=past_own_relay(meter_of(session), endpoint.url))
            send = functools.partial(post, connections_of(session, Network()), endpoint)
            url, key_advice = endpoint.url, endpoint.key_advice
        else:
            send = functools.partial(_call_transport, self._transport)
            url, key_advice = None, ""
        settings = self._toolset.config.models.get(model) or _NO_SETTINGS
        return Route(
            model=model,
            name=self._endpoints.name_of(model),
            url=url,
            send=send,
            params={**settings.params, **params},
            context=settings.context,
            key_advice=key_advice,
        )


async def _call_transport(transport: Transport, attempt: Attempt, receive: Receive) -> None:
    await await_user(transport, attempt.body, receive)


def _check_variable_name(name: str) -> None:
    """The error does not quote the name, since the usual mistake is to give the key itself."""
    if not isinstance(name, str):
        raise TypeError(f"api_key_env must be a str, not {type(name).__name__}")
    if fault := variable_fault(name):
        raise ValueError(f"api_key_env {fault}")


def _checked_params(params: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a dict, not {params!r}")
    if not params:
        return {}
    for key in ("model", "messages", "tools"):
        if key in params:
            raise ValueError(f"params must not have {key!r}, which the loop fills in")
    try:
        json.dumps(dict(params), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"params must be JSON: {error}") from None
    return copy.deepcopy(dict(params))


def _checked_models(models: Iterable[str]) -> tuple[str, ...]:
    if isinstance(models, str):
        raise TypeError(f"fallback_models must be a list of models, such as [{models!r}]")
    models = tuple(models)
    for model in models:
        check_text("each of fallback_models", model)
    return models


def _may_be_the_prompts_fault(error: Exception) -> bool:
    """Any refusal counts, since it may be a flag or an overflow in words that we do not know."""
    is_refusal = isinstance(error, ProviderError) and error.status in REFUSALS
    return is_refusal or isinstance(error, ContextError)
