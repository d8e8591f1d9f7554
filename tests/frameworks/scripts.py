"""Scripted pydantic-ai models, and a tree to run them in."""

import inspect
from contextlib import asynccontextmanager

import attrs
import pydantic_ai as ai
from pydantic_ai.models.function import FunctionModel

from nursery_guard import Session
from nursery_guard.config import Config
from nursery_guard.pydantic_ai import as_agent
from nursery_guard.tools import Toolset
from tests.helpers import of_kind
from tests.places.bridge.helpers import bridged

MODEL = "function/scripted"


def task(prompt, **more):
    arguments = {"description": "A job", "prompt": prompt, "subagent_type": "helper", **more}
    return ai.ToolCallPart("task", arguments)


def texts(messages):
    return [str(getattr(part, "content", "")) for message in messages for part in message.parts]


class Script:
    """A model that gives each conversation its steps in turn, by the first word of its prompt.

    A step is a text, a call, a list of calls, an error to raise, or a function that gives one of
    those. The last step is repeated. Every reply costs 100 tokens of input and 10 of output.
    """

    def __init__(self, **steps):
        self.steps = steps
        self.requests = {key: [] for key in steps}
        self.infos = {key: [] for key in steps}
        self.model = FunctionModel(self._reply, model_name="scripted")

    def told(self, key, turn=-1):
        """All that came after the model's last reply."""
        messages = self.requests[key][turn]
        replies = [n for n, each in enumerate(messages) if isinstance(each, ai.ModelResponse)]
        return "\n".join(texts(messages[replies[-1] + 1 if replies else 0 :]))

    def offered(self, key):
        return {tool.name for tool in self.infos[key][0].function_tools}

    async def _reply(self, messages, info):
        key = texts(messages)[0].split()[0]
        steps, asked = self.steps[key], self.requests[key]
        step = steps[min(len(asked), len(steps) - 1)]
        asked.append(list(messages))
        self.infos[key].append(info)
        if callable(step):
            step = step()
        if inspect.isawaitable(step):
            step = await step
        if isinstance(step, Exception):
            raise step
        parts = step if isinstance(step, list) else [step]
        parts = [
            ai.TextPart(part)
            if isinstance(part, str)
            else ai.ToolCallPart(part.tool_name, part.args)  # with a new id
            for part in parts
        ]
        return ai.ModelResponse(parts, usage=ai.RequestUsage(input_tokens=100, output_tokens=10))


@attrs.frozen
class Tree:
    root: Session
    toolset: Toolset
    seen: list

    def add(self, agent, name="helper", **options):
        """Make an agent of a script, a model or a pydantic-ai agent, and return its `run`."""
        if not isinstance(agent, ai.Agent):
            agent = ai.Agent(agent.model if isinstance(agent, Script) else agent)
        member = as_agent(agent, self.toolset, name=name, **options)
        self.toolset.agents.add(member)
        return member.run

    def events(self, kind):
        return of_kind(self.seen, kind)


@asynccontextmanager
async def open_tree(*args, config=None, tools=(), only=None, **options):
    seen = []
    async with bridged(*args, id="root", observers=[seen.append], **options) as root:
        toolset = Toolset(root, config=config or Config(), tools=tools, only=only)
        yield Tree(root, toolset, seen)
