"""What subagents were asked and said: in a trace with content, in a journal, and nowhere else."""

import contextlib
import json

import httpx2
import openai
import pytest

from nursery_guard import events, open_session, spawn_subagent
from nursery_guard._metering import Transcriber
from nursery_guard.loop import ModelLoop
from nursery_guard.meter import async_client, open_meter
from nursery_guard.testing import Call, ScriptedModel, run_seeded
from nursery_guard.tools import Toolset
from nursery_guard.trace import open_trace, read_trace
from tests.app.cli.test_view import view
from tests.metering.helpers import gpt_on, post
from tests.metering.provider import Provider

PROMPT = "Where do the herons of the estuary nest?"


def record(path, work, *, content=False, journal=None, observers=()):
    async def run():
        async with (
            open_trace(path, content=content) as trace,
            open_session(observers=[trace, *observers]) as root,
            open_meter(root, journal=journal),
        ):
            with contextlib.suppress(Exception):
                await spawn_subagent(root, work)

    run_seeded(run, seed=0)


async def converse(session, turns=2):
    http, messages = async_client(transport=Provider(output=2).transport), []
    for text in [PROMPT, *["Go on."] * (turns - 1)]:
        messages.append({"role": "user", "content": text})
        reply = await post(http, messages=messages)
        messages.append(reply.json()["choices"][0]["message"])


def subagent(capsys, *args):
    return json.loads(view(capsys, *args, "--json").out)["sessions"][1]


def test_only_an_observer_that_wants_content_is_told_it_and_each_part_once(tmp_path):
    seen = []
    record(tmp_path / "t", lambda s: converse(s, 30), content=True, observers=[seen.append])
    said = [each for each in read_trace(tmp_path / "t") if isinstance(each, events.Said)]
    assert [each.role for each in said] == ["user", "assistant"] * 30
    assert said[0].text == PROMPT
    assert not any(isinstance(each, events.Said) for each in seen)


def test_a_journal_gives_what_a_trace_with_content_has_even_for_a_rerun(tmp_path, capsys):
    journal, page = tmp_path / "journal", tmp_path / "page.html"
    for name in "first", "rerun", "content":
        record(tmp_path / name, converse, journal=journal, content=name == "content")
    expected = subagent(capsys, tmp_path / "content")["said"]
    assert [each["text"] for each in expected[::2]] == [PROMPT, "Go on."]
    for name in "first", "rerun":
        assert subagent(capsys, tmp_path / name, "--journal", journal)["said"] == expected
        for options in [], ["--journal", journal]:
            view(capsys, tmp_path / name, "--html", page, *options)
            assert (PROMPT in page.read_text(encoding="utf-8")) == bool(options)
    assert "replayed" not in view(capsys, tmp_path / "first").out
    assert "($0.0000 paid, $0.000" in view(capsys, tmp_path / "rerun").out

    record(tmp_path / "other", converse)
    assert "has none of" in view(capsys, tmp_path / "other", "--json", "--journal", journal).err
    assert "needs --html" in view(capsys, tmp_path / "first", "--journal", journal, status=1).err
    over = view(capsys, tmp_path / "first", "--journal", journal, "--html", journal, status=1)
    assert "overwrite" in over.err


def test_another_journal_lends_no_words_to_replayed_requests(tmp_path, capsys):
    async def another(session):
        await post(async_client(transport=Provider(output=7).transport))

    for name in "first", "rerun":
        record(tmp_path / name, converse, journal=tmp_path / "own")
    record(tmp_path / "other", another, journal=tmp_path / "another")
    out, err = view(capsys, tmp_path / "rerun", "--json", "--journal", tmp_path / "another")
    assert json.loads(out)["sessions"][1]["said"] == []
    assert "has none of" in err


def test_each_of_two_roots_with_one_id_gets_its_whole_conversation(tmp_path, capsys):
    async def run():
        async with (
            open_trace(tmp_path / "t", append=True) as trace,
            open_session(id="same", observers=[trace]) as root,
            open_meter(root, journal=tmp_path / "j"),
        ):
            await converse(root)

    for _ in range(2):
        run_seeded(run, seed=0)
    found = json.loads(view(capsys, tmp_path / "t", "--json", "--journal", tmp_path / "j").out)
    first, second = (each["said"] for each in found["sessions"])
    assert (first[0]["text"], second) == (PROMPT, first)


@pytest.mark.parametrize("status", [400, 200])
@pytest.mark.parametrize("content", [False, True])
def test_a_providers_error_that_quotes_the_prompt_is_content(tmp_path, status, content):
    body = json.dumps({"error": {"message": f"Flagged: {PROMPT}", "code": "bad_input"}})
    failure = httpx2.Response(400, text=body)
    if status == 200:
        headers = {"content-type": "text/event-stream"}
        failure = httpx2.Response(200, headers=headers, text=f"data: {body}\n\n")

    async def work(session):
        gpt = gpt_on(Provider(failure=lambda body: failure))
        try:
            async for _ in await gpt.chat.completions.create(model="m", messages=[], stream=True):
                pass
        except openai.APIError as error:
            raise RuntimeError("no answer") from error

    record(tmp_path / "t", work, content=content)
    text = (tmp_path / "t").read_text()
    assert ("herons" in text, "bad_input" in text, "no answer" in text) == (content, True, True)
    assert "caused by" in text


def test_a_default_trace_has_the_first_line_with_text_of_each_error_and_cause(tmp_path, capsys):
    async def work(session):
        wrapped = ValueError("\n  cannot read it\nsecret; Other: secret")
        wrapped.__cause__ = OSError("the disk is full\nsecret")
        raise ExceptionGroup("", [wrapped, KeyError("k"), TypeError("no\nsecret")])

    record(tmp_path / "t", work)
    assert "secret" not in (tmp_path / "t").read_text()
    assert subagent(capsys, tmp_path / "t")["error"] == (
        "ValueError: cannot read it; caused by OSError: the disk is full; "
        "KeyError: 'k'; TypeError: no"
    )


_CALL = {"name": "ls", "arguments": '{"at":"."}'}
HISTORIES = {
    "chat": {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "Look."}]},
            {"role": "assistant", "content": None, "tool_calls": [{"function": _CALL}]},
            {"role": "tool", "content": "a.txt"},
        ]
    },
    "responses": {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": "Look."},
            {"type": "reasoning", "encrypted_content": "x"},
            {"type": "function_call", **_CALL},
            {"type": "function_call_output", "output": "a.txt"},
        ],
    },
    "messages": {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            {"role": "user", "content": "Look."},
            {"content": [{"type": "tool_use", "name": "ls", "input": {"at": "."}}]},
            {"role": "user", "content": [{"type": "tool_result", "content": "a.txt"}]},
        ],
    },
    "gemini": {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "contents": [
            {"role": "user", "parts": [{"text": "Look."}]},
            {"role": "model", "parts": [{"functionCall": {"name": "ls", "args": {"at": "."}}}]},
            {"role": "user", "parts": [{"functionResponse": {"response": "a.txt"}}]},
        ],
    },
}


@pytest.mark.parametrize("api", HISTORIES)
def test_a_call_that_comes_back_in_the_next_request_is_not_new(api):
    transcriber = Transcriber()
    first = transcriber.take(
        1, {"system": "Be brief.", "prompt": "Look."}, "", [(*_CALL.values(),)]
    )
    assert first == (
        [("system", "Be brief."), ("user", "Look.")],
        [("tool_call", 'ls {"at": "."}')],
    )
    [(role, text)], answer = transcriber.take(1, HISTORIES[api], "One file.", [])
    assert (role, text.strip('"'), answer) == ("tool_result", "a.txt", [("assistant", "One file.")])


def test_a_retry_shows_its_prompt_again():
    transcriber = Transcriber()
    news = [transcriber.take(run, {"prompt": PROMPT}, "No.", [])[0] for run in (1, 1, 2)]
    assert news == [[("user", PROMPT)], [], [("user", PROMPT)]]


def test_the_loops_turns_are_found_in_its_journal(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))

    async def work(session):
        model = ScriptedModel([Call("delegation_list"), "None."])
        await ModelLoop(Toolset(session.root), "acme/big", transport=model).run(session, PROMPT)

    for name in "first", "rerun":
        record(tmp_path / name, work, journal=tmp_path / "j")
        said = subagent(capsys, tmp_path / name, "--journal", tmp_path / "j")["said"]
        assert [each["text"] for each in said if each["role"] != "system"] == [
            *(PROMPT, "delegation_list {}", "There are no delegations.", "None.")
        ]
