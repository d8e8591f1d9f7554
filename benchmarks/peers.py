"""A model that always delegates to three, in this library and in three agent frameworks.

Each library has one agent that can start copies of itself, and a scripted model in the process. The
model makes three parallel calls to the library's delegation tool, and answers once it has results.

- CPU: the model stops delegating at the fifth level, which makes 120 subagents. Limits are raised
  to let them all run. The figure is the process's CPU time for the tree, setup included, over 120:
  the median of three rounds in which the libraries take turns, after one to warm up. In its turn,
  a library runs whole trees for at least a second. Here every request goes through the gate, with
  a quota's rate, a capacity, a price and a budget. Each library's model is a bare function that
  returns its reply whole and keeps nothing. No peer saves anything, so the row with a store, which
  syncs each task's start, progress and result to disk, stands apart.
- Runaway: the model never stops, and each library has its default limits. The script itself gives
  up at 300 subagents.

Tracing and telemetry are off. openai-agents nests by `Agent.as_tool`, pydantic-ai-harness by
`SubAgents(include_self=True)`, and deepagents by a compiled subagent, as its own subagents cannot
delegate at all.
"""

import asyncio
import contextlib
import importlib.metadata
import itertools
import json
import os
import tempfile
import time

import trio

from benchmarks._measure import medians, table
from nursery_guard import Budget, Capacity, Limits, open_session
from nursery_guard.agents import Agent
from nursery_guard.config import Config, Price
from nursery_guard.loop import ModelLoop
from nursery_guard.quota import Rate, open_quota
from nursery_guard.store import Store
from nursery_guard.tools import Toolset

LEVELS, SUBAGENTS = 5, 120
GIVE_UP_AT = 300
ROUNDS = 3
SHORTEST_TURN = 1
"""CPU seconds. One tree of a fast library is too short to time steadily."""


class Script:
    """The model. A prompt is the number of its agent's level."""

    def __init__(self, runs_away):
        self.runs_away = runs_away
        self.subagents = -1  # the root is not one
        self.ids = (f"call_{number}" for number in itertools.count())

    def prompts(self, prompt, is_first_turn):
        """The prompts to delegate in this turn. With none, the model answers."""
        if not is_first_turn:
            return []
        self.subagents += 1
        if self.gave_up or (int(prompt) == LEVELS and not self.runs_away):
            return []
        return [str(int(prompt) + 1)] * 3

    @property
    def gave_up(self):
        return self.subagents > GIVE_UP_AT


def nursery_guard(script, has_store=False):
    def call(index, prompt):
        job = {"description": "a part", "subagent_type": "worker", "prompt": prompt}
        function = {"name": "task", "arguments": json.dumps(job)}
        return {"index": index, "id": next(script.ids), "function": function}

    async def model(body, receive):
        await trio.lowlevel.checkpoint()  # so that requests overlap, and wait at the gate
        messages = body["messages"]
        prompts = script.prompts(messages[1]["content"], len(messages) == 2)
        calls = [call(index, prompt) for index, prompt in enumerate(prompts)]
        delta = {"tool_calls": calls} if calls else {"content": "Done."}
        usage = {"prompt_tokens": 10, "completion_tokens": 5}
        receive({"choices": [{"delta": delta, "finish_reason": "stop"}], "usage": usage})

    async def run(folder):
        limits = Limits() if script.runs_away else Limits(depth=LEVELS, tree=None, live=None)
        config = Config(prices={"acme/model": Price(1, 1)})
        async with (
            open_quota({"acme": Rate(concurrent=16)}) as quota,
            open_session(limits, capacity=Capacity(default=16), budget=Budget(usd=100)) as root,
        ):
            store = Store(folder, session="peers") if has_store else None
            toolset = Toolset(root, config=config, store=store)
            loop = ModelLoop(toolset, "acme/model", transport=model, quota=quota)
            toolset.agents.add(Agent("worker", "Does a part.", loop.run, model="acme/model"))
            await loop.run(root, "1")

    with tempfile.TemporaryDirectory() as folder:
        trio.run(run, folder)


def openai_agents(script):
    import agents
    from openai.types import responses

    class Model(agents.Model):
        async def get_response(self, system_instructions, input, *args, **kwargs):
            output = [
                responses.ResponseFunctionToolCall(
                    type="function_call",
                    call_id=next(script.ids),
                    name="task",
                    arguments=json.dumps({"input": prompt}),
                )
                for prompt in script.prompts(input[0]["content"], len(input) == 1)
            ]
            if not output:
                text = responses.ResponseOutputText(
                    type="output_text", text="Done.", annotations=[]
                )
                fields = {"type": "message", "role": "assistant", "status": "completed"}
                output = [responses.ResponseOutputMessage(id="m", content=[text], **fields)]
            return agents.ModelResponse(output=output, usage=agents.Usage(), response_id=None)

        def stream_response(self, *args, **kwargs):
            raise NotImplementedError

    agents.set_tracing_disabled(True)
    agent = agents.Agent(name="worker", model=Model())
    agent.tools.append(agent.as_tool("task", "Does a part."))
    asyncio.run(agents.Runner.run(agent, "1"))


def deepagents(script):
    from deepagents import create_deep_agent
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult
    from langchain_core.runnables import RunnableLambda

    class Model(BaseChatModel):
        @property
        def _llm_type(self):
            return "scripted"

        def bind_tools(self, tools, **kwargs):
            return self

        def _generate(self, messages, *args, **kwargs):
            prompt = next(message.text for message in messages if message.type == "human")
            calls = [
                {
                    "id": next(script.ids),
                    "name": "task",
                    "args": {"description": each, "subagent_type": "worker"},
                }
                for each in script.prompts(prompt, messages[-1].type == "human")
            ]
            message = AIMessage("" if calls else "Done.", tool_calls=calls)
            return ChatResult(generations=[ChatGeneration(message=message)])

        async def _agenerate(self, messages, *args, **kwargs):  # or it would use a thread
            return self._generate(messages)

    async def run_a_copy(state):
        return await agent.ainvoke(state)

    worker = {
        "name": "worker",
        "description": "Does a part.",
        "runnable": RunnableLambda(run_a_copy),
    }
    agent = create_deep_agent(Model(), subagents=[worker])
    asyncio.run(agent.ainvoke({"messages": [{"role": "user", "content": "1"}]}))


def pydantic_ai_harness(script):
    import pydantic_ai
    from pydantic_ai.models.function import FunctionModel
    from pydantic_ai_harness.sub_agents import SubAgents

    async def reply(messages, info):
        prompt = next(p.content for p in messages[0].parts if p.part_kind == "user-prompt")
        is_first_turn = not any(message.kind == "response" for message in messages)
        parts = [
            pydantic_ai.ToolCallPart("delegate_task", {"agent_name": "self", "task": each})
            for each in script.prompts(prompt, is_first_turn)
        ]
        if not any(tool.name == "delegate_task" for tool in info.function_tools):
            parts = []
        return pydantic_ai.ModelResponse(parts or [pydantic_ai.TextPart("Done.")])

    depth = {} if script.runs_away else {"max_depth": LEVELS, "forward_usage": False}
    capability = SubAgents(include_self=True, **depth)
    agent = pydantic_ai.Agent(FunctionModel(reply), name="worker", capabilities=[capability])
    with contextlib.suppress(pydantic_ai.UsageLimitExceeded):  # a limit that stops a runaway
        asyncio.run(agent.run("1"))


LIBRARIES = {
    "nursery-guard": nursery_guard,
    "openai-agents": openai_agents,
    "deepagents": deepagents,
    "pydantic-ai-harness": pydantic_ai_harness,
}


def cpu_for_each_subagent(library):
    def case():
        subagents, began = 0, time.process_time()
        while time.process_time() - began < SHORTEST_TURN:
            script = Script(runs_away=False)
            library(script)
            assert script.subagents == SUBAGENTS, f"{library.__name__} ran {script.subagents}"
            subagents += script.subagents
        return (time.process_time() - began) / subagents

    return case


def started_in_a_runaway(library):
    script = Script(runs_away=True)
    library(script)
    return f"over {GIVE_UP_AT:,}" if script.gave_up else script.subagents


def main():
    os.environ.update(
        OPENAI_AGENTS_DISABLE_TRACING="1",
        LANGSMITH_TRACING="false",
        LANGCHAIN_TRACING_V2="false",
        OTEL_SDK_DISABLED="true",
        PYDANTIC_AI_NO_BANNER="1",
    )
    try:
        versions = {name: importlib.metadata.version(name) for name in LIBRARIES}
    except importlib.metadata.PackageNotFoundError as missing:
        print(f'Not run: {missing.name} is missing. Install the peers: pip install ".[peers]"')
        return

    libraries = {f"{name} {versions[name]}": library for name, library in LIBRARIES.items()}
    libraries["nursery-guard, with a store"] = lambda script: nursery_guard(script, has_store=True)
    cases = {name: cpu_for_each_subagent(library) for name, library in libraries.items()}
    medians(cases, rounds=1)
    cpu = medians(cases, ROUNDS)
    ours = next(iter(cpu.values()))
    rows = [
        (
            name,
            f"{cpu[name] * 1000:.2f}",
            f"{cpu[name] / ours:.1f}",
            started_in_a_runaway(library),
        )
        for name, library in libraries.items()
    ]
    table(["Library", "CPU ms a subagent", "Times ours", "Subagents in a runaway"], rows)
