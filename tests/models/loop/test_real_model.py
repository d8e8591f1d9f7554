"""A real model that runs away, and that outgrows its context. These tests are opt-in.

They need llama.cpp's server on loopback, SmolLM2-360M-Instruct as a GGUF file, and a chat template
that adds tools to the model's own: schemas in <tools>, calls in <tool_call> and results in
<tool_response>.

    llama-server -m smollm2-360m.gguf --host 127.0.0.1 --port 8080 -t 1 -c 1024 -np 1 \\
        --temp 0 -n 200 --jinja --chat-template-file with-tools.jinja
    export NURSERY_GUARD_TEST_SERVER=http://127.0.0.1:8080/v1
    pytest -s tests/models/loop/test_real_model.py
"""

import itertools
import os
from collections import Counter
from urllib.parse import urlsplit

import pytest
import trio

from nursery_guard import Capacity, Limits, events, open_session
from nursery_guard.agents import Agent
from nursery_guard.config import Config, ModelConfig
from nursery_guard.loop import ContextError, LoopError, ModelLoop, TurnLimitError
from nursery_guard.testing import assert_no_leaks
from nursery_guard.tools import Tool, Toolset
from tests.helpers import of_kind

URL = os.environ.get("NURSERY_GUARD_TEST_SERVER")
CONTEXT = 1024
PROMPT = (
    'Call the task tool with description "tides", prompt "What causes tides?" '
    'and subagent_type "helper". After each result, call it again.'
)


pytestmark = pytest.mark.skipif(not URL, reason="NURSERY_GUARD_TEST_SERVER is not set")


async def test_the_limits_stop_a_real_runaway_and_leave_no_slot_held():
    assert urlsplit(URL).hostname in ("127.0.0.1", "::1", "localhost")
    config, seen = Config(limits=Limits(tree=3), max_turns=6), []
    began = trio.current_time()
    async with open_session(
        config.limits, id="root", capacity=Capacity(total=1), observers=[seen.append]
    ) as root:
        toolset = Toolset(root, config=config, only=["task"])
        loop = ModelLoop(toolset, "local/smol", URL)

        async def helper(session, prompt):
            return await loop.run(session, PROMPT)  # every level is told to delegate

        toolset.agents.add(Agent("helper", "Finds things out.", helper))
        try:
            end = await loop.run(root, PROMPT)
        except LoopError as error:
            end = error

    stats, refusals = root.statistics(), Counter(e.gate for e in of_kind(seen, events.Refused))
    print(f"\n{trio.current_time() - began:.0f} s, {stats.subtree.tokens} tokens")
    print(f"{len(of_kind(seen, events.Charged))} turns, refusals {dict(refusals)}")
    for ended in of_kind(seen, events.Ended):
        print(ended.session_id, ended.state, ended.error or "")
    print(f"root: {end!r}")
    assert refusals["tree"], "the model never reached the limit"
    assert stats.started == 3
    assert_no_leaks(root)


def filler(topic, sentences):
    return " ".join(
        f"Note {n} on {topic} says that the water rose again." for n in range(sentences)
    )


@pytest.mark.parametrize("context", [None, CONTEXT], ids=["by the server's error", "by the config"])
async def test_a_real_conversation_outlives_its_context_window(context):
    pages, seen = itertools.count(), []

    async def next_page(session):
        """Read the next page."""
        return filler(f"page {next(pages)}", 90)

    config = Config(models={"local/smol": ModelConfig(context=context)}, max_turns=3)
    async with open_session(observers=[seen.append]) as root:
        tools = [Tool(next_page, access=())]
        toolset = Toolset(root, config=config, tools=tools, only=["next_page"])
        # Left to itself, it reads out each page until it is cut off.
        loop = ModelLoop(toolset, "local/smol", URL, params={"temperature": 0, "stop": ["."]})

        async def ask(prompt):
            try:
                return await loop.run(root, prompt)
            except TurnLimitError as error:  # it is apt to call the tool for ever
                return error

        print(f"\n{await ask('Call the next_page tool.')!r}")
        with pytest.raises(ContextError):
            await ask(filler("the sea", 200))
        for topic in ("rivers", "lakes", "ponds"):
            print(repr(await ask(f"{filler(topic, 22)}\nReply with the one word OK.")))

    requests, compactions = of_kind(seen, events.Requested), of_kind(seen, events.Compacted)
    print([(each.status, each.input_tokens, each.cached_tokens, each.error) for each in requests])
    print([(each.method, each.tokens_before, each.tokens_after) for each in compactions])
    assert {each.method for each in compactions} == {"shortened", "summarised"}
    assert requests[-1].status == 200
