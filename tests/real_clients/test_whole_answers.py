import functools
import itertools
import threading
import time

import pytest

from nursery_guard import open_session, start_subagent
from nursery_guard.commands import CommandError, run_coding_agent
from tests.real_clients.model_apis import Call, Cut, Shell
from tests.real_clients.sandbox import ALLOW_SHELL, PROGRAMS

pytestmark = pytest.mark.integration
each_program = pytest.mark.parametrize("cli", PROGRAMS)

START, REST = "It is safe to drop the table, unl", "ess it has rows."


def in_order(*replies):
    """A model that gives these replies, and then repeats the last."""
    coming = itertools.chain(replies, itertools.repeat(replies[-1]))
    return lambda request: next(coming)


async def ask(cli, home, prompt="Go."):
    with home.codex_config.open("a") as config:
        config.write("stream_max_retries = 1\n")
    agent = functools.partial(run_coding_agent, cli=cli, args=ALLOW_SHELL[cli], cwd=home.project)
    async with open_session() as root:
        child = start_subagent(root, agent, prompt, timeout=120)
        try:
            return await child.result()
        except CommandError as error:
            return error


@each_program
@pytest.mark.parametrize("by", ["length", "filter", "stream"])
async def test_a_cut_answer_is_an_error_with_the_partial_work(cli, by, offline):
    error = await ask(cli, offline(in_order(Cut(START, by))))
    assert isinstance(error, CommandError)
    assert error.partial.startswith(START)


@pytest.mark.parametrize("cli", ["claude", "codex"])
async def test_what_follows_a_filter_does_not_pass_for_the_answer(cli, offline):
    error = await ask(cli, offline(in_order(Cut(START, "filter"), ["I must stop there."])))
    assert "cut short by a content filter" in str(error)
    assert error.partial == f"{START}\n\nI must stop there."


@pytest.mark.parametrize(
    ("cli", "by", "answer"),
    [
        ("claude", "length", START + REST),
        ("claude", "stream", REST),  # it asks afresh, without the broken piece
        ("codex", "stream", f"{START}\n\n{REST}"),
        ("opencode", "stream", f"{START}\n\n{REST}"),
    ],
)
async def test_an_answer_that_the_model_goes_on_with_keeps_its_start(cli, by, answer, offline):
    assert await ask(cli, offline(in_order(Cut(START, by), [REST]))) == answer


@each_program
async def test_an_earlier_remark_is_no_answer(cli, offline):
    error = await ask(cli, offline(in_order(["I will look.", Shell("true")], [])))
    assert "gave no final answer" in str(error)
    assert error.partial == "I will look."


@each_program
async def test_a_prompt_that_begins_with_a_slash_reaches_the_model(cli, offline):
    prompt = "/login fails with a 500. Find out why."
    home = offline(lambda request: ["Found it."] * (prompt in request.text))
    assert await ask(cli, home, prompt) == "Found it."


async def test_claude_codes_report_is_kept_when_a_later_turn_follows(offline):
    reported = threading.Event()

    def model(request):
        if "PARENT" not in request.text:
            reported.wait(60)
            time.sleep(1)
            return ["The child's report."]
        if "tool_result" not in request.text:
            return [Call("Agent", {"description": "d", "prompt": "p", "run_in_background": True})]
        if reported.is_set():
            return ["Nothing to add."]
        reported.set()
        return ["The ", "report."]

    assert await ask("claude", offline(model), "PARENT") == "The report.\n\nNothing to add."
