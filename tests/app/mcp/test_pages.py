"""An answer fits what the clients show: 12,000 bytes for Codex, and 2,000 lines for opencode."""

import html
import re

import pytest
import trio

from nursery_guard.agents import Agent
from tests.app.mcp.harness import NEW, connected, job, notices
from tests.helpers import scheduled


def fitting_text(answer):
    text = "\n".join(part.text for part in answer.content)
    assert len(text.encode()) < 11_000
    assert text.count("\n") < 2_000
    return text


@pytest.mark.parametrize("piece", ["\n", "word ", "潮", "<"])
@scheduled(count=1)
async def test_a_long_result_comes_whole_in_pages_that_fit(tmp_path, piece):
    async def talker(session, prompt):
        return piece * 4_000

    async with connected(tmp_path, NEW) as server:
        server.toolset.agents.add(Agent("talker", "Talks", talker))
        answer, pages = await server.call("task", job(1) | {"subagent_type": "talker"}), []
        while True:
            text = fitting_text(answer)
            pages.append(re.search("<task_result>(.*)</task_result>", text, re.DOTALL)[1])
            more = re.search(r'delegation_read\(id="(.*)", offset=(\d+)\)', text)
            if more is None:
                break
            answer = await server.call("delegation_read", {"id": more[1], "offset": int(more[2])})
    assert html.unescape("".join(pages)) == piece * 4_000


@scheduled(count=1)
async def test_notices_that_do_not_fit_come_with_the_next_answer(tmp_path):
    async with connected(tmp_path, NEW, breadth=20) as server:
        for _ in range(20):
            await server.call("task", job(1, background=True) | {"description": "潮" * 150})
        await trio.sleep(2)
        first, second = await server.call("tusk"), await server.call("tusk")
    assert "More notices are waiting" in fitting_text(first)
    assert "More notices are waiting" not in fitting_text(second)
    assert len({*notices(first), *notices(second)} - {"all-complete", None}) == 20
