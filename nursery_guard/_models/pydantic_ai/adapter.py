"""`as_agent`, and the parts that it puts together for each run."""

from collections.abc import Callable, Iterable
from typing import Any

import trio
from pydantic_ai.agent import AbstractAgent

from nursery_guard import Budget, Session, SessionLocal
from nursery_guard._models.loop.steering import Steering
from nursery_guard._models.loop.turn_policy import FORGOTTEN
from nursery_guard._models.pydantic_ai.agent_rounds import AgentRounds, KeptMessages
from nursery_guard._models.pydantic_ai.model_facts import name_of
from nursery_guard._places.crossing import far_loop_for
from nursery_guard._policy.config import key_variables
from nursery_guard._util.checks import check_limit, check_type
from nursery_guard._util.interrupts import protected
from nursery_guard.agents import Agent
from nursery_guard.quota import Quota
from nursery_guard.tools import Toolset


def as_agent(
    agent: AbstractAgent[Any, Any],
    toolset: Toolset,
    *,
    name: str | None = None,
    description: str | None = None,
    access: Iterable[str] = (),
    quota: Quota | None = None,
    max_turns: int | None = None,
    timeout: float | None = None,
    budget: Callable[[], Budget | None] | None = None,
    deps: object = None,
) -> Agent:
    """Make an `Agent` that runs a pydantic-ai agent, with the toolset's tools beside its own.

    The pydantic-ai agent is not changed. It runs on the host's asyncio loop, so **a trio host must
    open its tree inside `open_bridge()`**.

    Its requests are treated as a `ModelLoop`'s are. They pass the meter, are streamed for
    the sake of heartbeats and partial work, and are retried here in place of in the provider's
    client. A server that refuses streams is asked without them. The agent's own event handlers get
    a reply's events once that reply is whole.

    For rates, pools and prices, a model is called `provider/model`, as in
    `anthropic/claude-sonnet-5-5`. Each member of a `FallbackModel` is gated and charged by its own
    name, also for a reply that is rejected. Members are retried only once all have failed. A model
    that was built on `meter.async_client()` is charged once, like any other.

    Its turns follow a `ModelLoop`'s rules too. Notices and messages reach the model between turns,
    and it answers only once its background work has ended. A model that repeats itself is stopped.
    The next run for the same session continues the conversation.

    Args:
        agent: The pydantic-ai agent. An output that is not text is returned as JSON.
        toolset: The tools to offer. Each session gets those that it has the access for.
        name: What other models call it. The default is the pydantic-ai agent's name.
        description: What it is good for. The default is the pydantic-ai agent's description.
        access: What it may touch. Count its own tools in, since they are always offered.
        quota: Rates and a dollar cap for its requests, beside those of the session's meter. The
            tree's `Capacity` pools bound a model that has no rate.
        max_turns: The turns of one run. The default is the config's. A turn that waited for a
            subagent is not counted.
        timeout: The seconds that each run may take.
        budget: Makes the budget for each new subagent. A soft budget keeps back the cost of a
            last turn without tools.
        deps: What the agent's own tools get as `ctx.deps`.

    Returns:
        An agent to add to `toolset.agents`. Its `run(session, prompt)` serves the root too. That
        raises a `LoopError` as a `ModelLoop` does, such as a `ProviderError` for an answer that a
        length limit or a filter has cut, and pydantic-ai's own errors as they are. Both have what
        the model had said in `partial`. Cancelling it closes the request, charges for what has
        come, and sees foreground tasks out.

    Raises:
        ValueError: Neither this call nor the pydantic-ai agent gives a name.

    Example:
        ```python
        helper = as_agent(pydantic_ai.Agent("anthropic:claude-sonnet-5-5"), toolset, name="helper")
        toolset.agents.add(helper)
        print(await helper.run(root, "Explain tides"))
        ```
    """
    if not isinstance(agent, AbstractAgent):
        raise TypeError(f"agent must be a pydantic_ai.Agent, not {agent!r}")
    check_type("toolset", toolset, Toolset)
    if quota is not None:
        check_type("quota", quota, Quota)
    check_limit("max_turns", max_turns)
    if name is None and agent.name is None:
        raise ValueError("name must be given, here or to the pydantic-ai agent")

    histories = SessionLocal("pydantic-ai conversation", factory=lambda session: KeptMessages())
    is_running = SessionLocal("the agent is running", False)

    @protected
    async def run(session: Session, prompt: str) -> str:
        check_type("session", session, Session)
        check_type("prompt", prompt, str)
        far_loop_for("pydantic-ai")
        await trio.lowlevel.checkpoint()

        history = histories.get(session)
        instructions = toolset.instructions(session)
        if session.run > 1 and not history.messages:
            instructions = f"{instructions}\n\n{FORGOTTEN}"
        keys = key_variables(toolset.config)
        steering = Steering(session, toolset, quota=quota, max_turns=max_turns, key_variables=keys)
        rounds = AgentRounds(agent, deps, instructions, history, steering)
        return await rounds.answer(prompt, is_running)

    return Agent(
        (agent.name or "") if name is None else name,
        (agent.description or "") if description is None else description,
        run,
        access=access,
        model=None if agent.model is None else name_of(agent.model),
        timeout=timeout,
        budget=budget,
    )
