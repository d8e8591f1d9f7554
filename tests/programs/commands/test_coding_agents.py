"""Streams that the real programs wrote, played back. `tests/real_clients/record.py` makes them."""

import json
import re

import pytest
import trio

from nursery_guard import (
    Budget,
    State,
    Usage,
    events,
    open_session,
    resume_subagent,
    spawn_subagent,
    start_subagent,
)
from nursery_guard._programs.commands import coding_agent
from nursery_guard._programs.commands.bill import Bill, Spending
from nursery_guard._programs.commands.dialects import DIALECTS
from nursery_guard.commands import CommandError, run_coding_agent
from tests.helpers import of_kind
from tests.programs.commands.programs import (
    STREAMS,
    codex_says,
    is_alive,
    own_arguments,
    rows,
    until,
)

REQUEST_TOKENS = 1050
REQUEST_USD = {"claude": 0.00386, "codex": 0.00105, "opencode": 0.0022}
"""Codex's is from `PRICES`. The others report their own."""
each_program = pytest.mark.parametrize("cli", DIALECTS)


@each_program
async def test_the_answer_the_partial_work_and_the_usage_are_read(cli, playing):
    async with open_session() as root:
        child = start_subagent(root, playing(cli, rows(cli, "first")), "go", model="acme/m")
        assert await child.result() == "High tide is at noon."
    assert child.partial == "I will look.\n\nHigh tide is at noon."
    assert root.statistics().subtree == Usage(2 * REQUEST_USD[cli], 2 * REQUEST_TOKENS)


@pytest.mark.parametrize(
    ("cli", "start", "resume"),
    [
        (
            "claude",
            "-p --output-format stream-json --verbose --include-partial-messages -m x",
            "--resume {}",
        ),
        ("codex", "exec --json -m x", "resume {} -"),
        ("opencode", "run --format json -m x", "--session {}"),
    ],
)
async def test_a_resume_continues_the_conversation_and_is_charged_only_for_what_is_new(
    cli, start, resume, playing, tmp_path
):
    def given():
        return own_arguments(tmp_path), (tmp_path / "prompt").read_text()

    id = re.search(r'(?:session_id|thread_id|sessionID)": "(.+?)"', json.dumps(rows(cli, "first")))
    options = {"args": ["-m", "x"], "instructions": "Be brief."}
    async with open_session() as root:
        agent = playing(cli, rows(cli, "first"), **options)
        child = start_subagent(root, agent, "High?", model="acme/m")
        await child.wait()
        assert given() == (start, "Be brief.\n\nHigh?")
        agent = playing(cli, rows(cli, "resumed"), **options)
        assert await resume_subagent(root, child, agent, "Low?").result() == "Low tide is at six."
        assert given() == (f"{start} {resume.format(id[1])}", "Low?")
        assert root.statistics().subtree.tokens == 3 * REQUEST_TOKENS
        assert root.statistics().subtree.usd == pytest.approx(3 * REQUEST_USD[cli])
        await spawn_subagent(root, agent, "Another")
        assert given()[0] == start


@each_program
@pytest.mark.parametrize("status", [0, 1])
async def test_an_error_that_the_program_reports_is_the_failures_cause(cli, status, playing):
    agent = playing(cli, rows(cli, "refused"), f"echo noise >&2; exit {status}")
    async with open_session() as root:
        with pytest.raises(CommandError, match=r"It reported: .*No credit is left") as caught:
            await spawn_subagent(root, agent, "go")
    assert (caught.value.returncode, caught.value.stderr) == (status, "noise\n")


async def test_an_error_that_was_retried_is_no_failure(playing):
    retried = [{"type": "error", "message": "Reconnecting 1/5"}, *rows("codex", "first")]
    async with open_session() as root:
        assert await spawn_subagent(root, playing("codex", retried), "") == "High tide is at noon."


@each_program
async def test_rows_that_mean_nothing_to_us_are_skipped(cli, playing, monkeypatch):
    monkeypatch.setattr(coding_agent, "MAX_ROW", 20_000)
    too_long = {"type": "text", "part": {"text": "x" * 200_000}}
    noise = ["Update available!", "", "[1]", "{", "[" * 10_000, {"type": "new"}, too_long]
    mixed = [each for row in rows(cli, "first") for each in (*noise, row)]
    async with open_session() as root:
        child = start_subagent(root, playing(cli, mixed), "go")
        assert await child.result() == "High tide is at noon."
    assert child.partial == "I will look.\n\nHigh tide is at noon."


def spoiled(value):
    """Each copy of a JSON value that has one part, at any depth, of the wrong kind."""
    yield from (None, "x", -1, float("nan"), 10**400, [], {})
    if isinstance(value, dict):
        for key, part in value.items():
            yield from (value | {key: each} for each in spoiled(part))


@each_program
async def test_no_field_of_the_wrong_kind_breaks_a_reader(cli):
    written = []
    async with open_session() as root:
        for row in rows(cli, "first") + rows(cli, "refused"):
            bill = Bill(root)
            dialect = DIALECTS[cli](written.append, bill)
            for each in spoiled(row):
                if isinstance(each, dict):
                    before = bill.reported
                    dialect.read(each)
                    assert 0 <= bill.reported.usd - before.usd < 1
                    assert 0 <= bill.reported.tokens - before.tokens < 10_000
    assert {type(text) for text in written} == {str}


async def test_an_id_that_could_pass_for_an_option_is_not_used(playing, tmp_path):
    started = {"type": "thread.started", "thread_id": "--yolo"}
    agent = playing("codex", [started, *codex_says("Hi.")])
    async with open_session() as root:
        for _ in range(2):
            await agent(root, "go")
    assert own_arguments(tmp_path) == "exec --json"


async def test_an_end_with_no_answer_is_an_error_with_the_work_and_the_complaint(playing):
    agent = playing("opencode", [*rows("opencode", "first")[:4], "Permission rejected."])
    async with open_session() as root:
        with pytest.raises(CommandError) as caught:
            await spawn_subagent(root, agent, "go")
    assert caught.value.partial == "I will look."
    assert str(caught.value) == (
        "The command 'sh' gave no final answer. Its standard error ends:\nPermission rejected."
    )


async def test_an_answer_holds_no_escape_and_no_key(playing, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "sk-0123456789abcdef")
    async with open_session() as root:
        agent = playing("codex", codex_says("\x1b[1msk-0123456789abcdef \ud800"))
        child = start_subagent(root, agent, "go")
        assert await child.result() == child.partial == r"[API key] \ud800"


async def test_any_row_is_a_heartbeat(playing):
    seen = []
    async with open_session(observers=[seen.append]) as root:
        child = start_subagent(root, playing("codex", [{"type": "new"}], "exec sleep 300"), "go")
        await until(lambda: of_kind(seen, events.Progress))
        assert (child.state, child.partial) == (State.RUNNING, None)
        child.cancel()


@pytest.mark.parametrize("cli", ["claude", "opencode"])
@pytest.mark.parametrize("limit", [{"tokens": 1000}, {"usd": 0.001}], ids=["tokens", "usd"])
async def test_a_hard_budget_stops_a_program_that_is_still_running(cli, limit, playing, tmp_path):
    agent = playing(cli, rows(cli, "first")[:-1], "exec sleep 300")
    agent.keywords["command"][2] = "echo $$ >pid; " + agent.keywords["command"][2]
    with trio.fail_after(60):
        async with open_session(budget=Budget(**limit, hard=True)) as root:
            child = start_subagent(root, agent, "go", model="acme/m")
    assert (child.state, child.partial[:12]) == (State.CANCELLED, "I will look.")
    assert not is_alive((tmp_path / "pid").read_text())


@pytest.mark.parametrize(
    ("cli", "budget", "warnings"),
    [("codex", {"usd": 1}, 1), ("codex", {"tokens": 10**6}, 0), ("opencode", {"usd": 1}, 0)],
)
async def test_tokens_with_no_price_draw_one_warning_under_a_dollar_budget(
    cli, budget, warnings, playing, log
):
    async with open_session(budget=Budget(**budget)) as root:
        for _ in range(2):
            await spawn_subagent(root, playing(cli, rows(cli, "first")), "go")
    assert ["has a price" in message for message in log.messages] == [True] * warnings


@pytest.mark.parametrize(
    ("totals", "charged"),
    [([100, 250], [100, 150]), ([100, 0, 250], [100, 150]), ([100, 30, 50], [100, 30, 20])],
    ids=["rising", "a run that could not begin", "counted afresh"],
)
async def test_a_conversations_total_is_charged_by_its_rise(totals, charged):
    seen = []
    async with open_session(observers=[seen.append]) as root:
        bill = Bill(root)
        for total in totals:
            bill.total(Spending(fresh=total))
            bill.settle()
    assert [event.tokens for event in of_kind(seen, events.Charged)] == charged


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"cli": "gemini"}, ValueError, "cli must be one of claude, codex, opencode"),
        ({"cli": "codex", "args": "-m x"}, TypeError, "args must be a list"),
        ({"cli": "codex"}, CommandError, "'codex' could not be started: No such file"),
    ],
)
async def test_a_fault_is_named(options, error, words, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    async with open_session() as root:
        with pytest.raises(error, match=words):
            await run_coding_agent(root, "go", **options)


def test_the_recordings_name_no_folder():
    for path in STREAMS.iterdir():
        assert not re.search(r"/(tmp|home|root|work|Users)\b", path.read_text())
