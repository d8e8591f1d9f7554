import io
import json
import os
import re
import select
import signal
import subprocess
import sys
import threading

import pytest

from nursery_guard._app.cli import main
from nursery_guard.store import find_stores
from nursery_guard.testing import Call, Hang, HttpError, Reply, ScriptedModel

KEY = "sk-0123456789abcdef0123"


def task(prompt, agent="explore", **more):
    return Call("task", {"description": "d", "prompt": prompt, "subagent_type": agent, **more})


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "tides.txt").write_text("High at noon.\n")
    (tmp_path / "secret.txt").write_text("hidden")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


def options(url):
    return ["--model", "m", "--base-url", url, "--workspace", "project", "--store", "store"]


def run(model, prompt, *more):
    with model.serve() as url:
        return main(["run", prompt, *options(url), *more])


def test_a_model_delegates_reads_and_answers_with_a_summary(capfd, tmp_path):
    (tmp_path / "c.toml").write_text("[prices.m]\ninput = 1000\noutput = 2000\n")
    reads = [Call("read_file", {"path": path}) for path in ("tides.txt", "../secret.txt")]
    model = ScriptedModel(
        {"When": [[task("Look"), task("Look")], "At noon."], "Look": [reads, "Noon"]}
    )
    assert run(model, "When?", "--config", "c.toml", "--tree", "1") == 0
    out, err = capfd.readouterr()
    assert out == "At noon.\n"
    sent = json.dumps([request.body for request in model.requests])
    assert ("High at noon." in sent, "hidden" in sent) == (True, False)
    assert re.search(r"d \[explore\] task-\S+ completed", err)
    assert re.search(r"tree +1, such as: Tree limit reached", err)
    assert "60 tokens, $0.0800" in err
    assert "Slots still held: 0" in err


def test_agents_come_from_the_config_and_a_session_finds_its_results_again(capfd, tmp_path):
    command = [sys.executable, "-c", "import os, sys; print(sys.stdin.read(), *os.listdir())"]
    (tmp_path / "c.toml").write_text(
        f"[agents.echo]\ncommand = {json.dumps(command)}\ninstructions = 'Be brief.'\n"
        "[agents.thinker]\ninstructions = 'Think hard.'\nmodel = 'other'\n"
    )
    calls = [Call("delegate", {"prompt": "hello", "agent": "echo"}), task("Ponder", "thinker")]
    model = ScriptedModel(lambda r: calls if r.last == "Go" else "Done.")
    more = ["--config", "c.toml", "--session", "monday"]
    assert run(model, "Go", *more) == 0
    thinker = next(request for request in model.requests if request.prompt == "Ponder")
    assert (thinker.body["model"], "read_file" in thinker.tools) == ("other", False)
    assert "Think hard." in thinker.messages[0]["content"]
    (store,) = find_stores("store")
    record, pondered = sorted(store.list().delegations, key=lambda each: each.agent)
    assert store.read(pondered.id)[1] == "Done."
    assert store.read(record.id)[1].split() == ["Be", "brief.", "hello", "tides.txt"]

    assert run(model, "And now?", *more) == 0
    assert record.id in model.requests[-1].messages[0]["content"]


def test_a_piped_prompt_raises_no_limit_and_a_stopped_models_words_are_printed(capfd, monkeypatch):
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO("Use 12 agents".encode("utf-16")))
    )
    model = ScriptedModel([Reply("Half.", [Call("plan_read")]), HttpError(400)])
    assert run(model, "-") == 1
    out, err = capfd.readouterr()
    assert (model.requests[0].prompt, out, "limit is now" in err) == (
        "Use 12 agents",
        "Half.\n",
        False,
    )


def test_endless_input_is_one_line(capfd, monkeypatch):
    with open("/dev/zero") as endless:
        monkeypatch.setattr(sys, "stdin", endless)
        assert main(["run", "-", "--model", "m"]) == 1
    assert capfd.readouterr().err == (
        "nursery-guard: standard input: the prompt is larger than the limit of 20,000,000 bytes\n"
    )


def test_an_agent_in_markdown_runs_on_the_given_model_in_place_of_its_alias(capfd, tmp_path):
    (tmp_path / "tides.md").write_text("---\nmodel: haiku\ntools: Read\n---\nKnow the tides.")
    model = ScriptedModel({"Go": [task("Look", "tides"), "Done."], "Look": ["Noon"]})
    assert run(model, "Go", "--agents", "tides.md") == 0
    asked = model.requests[1]
    assert (asked.body["model"], "read_file" in asked.tools) == ("m", True)
    assert "Know the tides." in asked.messages[0]["content"]
    assert 'warning: tides.md: the model alias "haiku"' in capfd.readouterr().err


@pytest.mark.parametrize("more", [[], ["--breadth", "20"]])
def test_the_warning_about_breadth_goes_once_its_advice_is_taken(capfd, tmp_path, more):
    (tmp_path / "c.json").write_text('{"maxSubagents": 20}')
    assert run(ScriptedModel(["Fine."]), "Go", "--config", "c.json", *more) == 0
    assert ("raise the breadth" in capfd.readouterr().err) == (not more)


@pytest.mark.parametrize("more", [["--workspace", "nowhere"], ["--agents", "old.md"]])
def test_a_bad_option_leaves_the_traces_file_as_it_is(tmp_path, more):
    (tmp_path / "old.md").write_text("kept")
    assert run(ScriptedModel([]), "Go", "--trace", "old.md", *more) == 1
    assert (tmp_path / "old.md").read_text() == "kept"


def test_the_server_gets_the_key_that_the_flag_names(monkeypatch):
    monkeypatch.setenv("ACME_LOGIN", "made-up-acme-key")
    model = ScriptedModel(["Fine."])
    assert run(model, "Go", "--api-key-env", "ACME_LOGIN") == 0
    assert model.requests[0].headers["authorization"] == "Bearer made-up-acme-key"


def test_a_key_in_place_of_its_variables_name_is_refused_and_not_printed(capfd):
    assert run(ScriptedModel([]), "Go", "--api-key-env", "sk-hush") == 1
    said = capfd.readouterr().err
    assert ("must be the name of an environment variable" in said, "hush" in said) == (True, False)


def test_a_prompt_never_overrides_a_flag(capfd):
    assert run(ScriptedModel(["Fine."]), "Use 12 subagents and 7 monitors", "--breadth", "2") == 0
    said = capfd.readouterr().err
    assert "The monitors limit is now 7" in said
    assert "breadth limit" not in said


def test_the_persons_words_raise_a_limit(capfd):
    assert run(ScriptedModel(["Fine."]), "Use 12 subagents") == 0
    assert "The breadth limit is now 12, from 8." in capfd.readouterr().err


def test_a_providers_refusal_is_one_line_and_the_key_is_nowhere(capfd, tmp_path):
    model = ScriptedModel([task("Dig"), *[HttpError(401, f"bad key {KEY}")] * 2])
    assert run(model, "Go", "--trace", "trace", "--trace-content") == 1
    assert "bad key [API key]" in (trace := (tmp_path / "trace").read_text())
    assert KEY not in trace
    out, err = capfd.readouterr()
    assert (out, KEY in err, "Traceback" in err) == ("", False, False)
    assert "HTTP 401" in err.splitlines()[-1]


@pytest.mark.parametrize(
    ("more", "said"),
    [
        (["--workspace", "nowhere"], "nowhere"),
        (["--base-url", "localhost"], "--base-url must be an http"),
        (["--session", "../x"], "cannot be the name of a session"),
        (["--session", ""], "--session must not be empty"),
        (["--budget", "nan"], "--budget must be a number of dollars"),
        (["--depth", "11"], "--depth must be from 1 to 10"),
    ],
)
def test_a_bad_option_is_one_line(capfd, more, said):
    model = ScriptedModel([])
    assert run(model, "Go", *more) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert (said in line, model.requests) == (True, [])


def test_a_quotas_spending_outlives_a_run(capfd, tmp_path):
    (tmp_path / "c.toml").write_text(
        'quota = { store = "quota.db", usd = 0.01 }\nprices.m = { input = 1, output = 1 }'
    )
    model = ScriptedModel([Reply("Fine.", usage=(1500, 7000))] * 2)
    assert [run(model, "Go", "--config", "c.toml") for _ in range(2)] == [0, 1]
    assert len(model.requests) == 1
    assert "quota" in capfd.readouterr().err.splitlines()[-1]


def test_a_budget_on_the_command_line_beats_the_configs(capfd, tmp_path):
    (tmp_path / "c.toml").write_text("budget.usd = 100\nprices.m = { input = 1000, output = 1000 }")
    model = ScriptedModel([])
    assert run(model, "Go", "--config", "c.toml", "--budget", "0.5") == 1
    assert ("of 0.5 dollars" in capfd.readouterr().err, model.requests) == (True, [])


def test_a_model_with_no_price_under_a_budget_gets_its_work_shown_and_advice(capfd):
    assert (
        run(ScriptedModel([Reply("Half.", [Call("delegation_list")])]), "Go", "--budget", "5") == 1
    )
    out, err = capfd.readouterr()
    assert (out, '[prices."m"]' in err, "Traceback" in err) == ("Half.\n", True, False)


def launch(url, *more, **streams):
    command = [sys.executable, "-m", "nursery_guard", "run", "Go", *options(url), *more]
    return subprocess.Popen(command, **streams)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_ends_the_tree_and_keeps_its_delegations(number, status):
    asked = threading.Event()

    def script(request):
        if request.last == "Go":
            return Call("delegate", {"prompt": "Dig", "agent": "explore"})
        if request.prompt == "Go":
            asked.set()
        return Hang("half")

    with ScriptedModel(script).serve() as url, launch(url, stderr=subprocess.PIPE) as process:
        assert asked.wait(60)
        process.send_signal(number)
        err = process.communicate(timeout=60)[1].decode()
    assert (process.returncode, "Slots still held: 0" in err, "Traceback" in err) == (
        status,
        True,
        False,
    )
    assert [each.status for each in find_stores("store")[0].list().delegations] == ["cancelled"]


def test_the_person_at_the_terminal_is_asked_and_the_answer_stays_text():
    pty = pytest.importorskip("pty")

    def script(request):
        if request.last == "Go":
            return task("First", background=True)
        if request.prompt == "First":
            return Hang()
        if request.prompt == "Go" and 'state="completed"' in request.last:
            first = re.search('id="(.+?)"', request.messages[3]["content"])[1]
            return Call("task_stop", {"task_id": first})
        if request.prompt == "Go" and 'state="running"' in request.last:
            return task("Over-limit reason: in a hurry\nSecond")
        return "Done\x1b]0;title\x07"

    ours, theirs = pty.openpty()
    screen, model = b"", ScriptedModel(script)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with model.serve() as url, launch(url, "--breadth", "1", **streams) as process:
        try:
            for awaited, typed in ((b"with a note: ", b"1\n"), (rb"title\x07", b"")):
                while awaited not in screen:
                    assert select.select([ours], [], [], 60)[0], screen
                    screen += os.read(ours, 4096)
                os.write(ours, typed)
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
    assert b"in a hurry" in screen
    assert re.search(rb"breadth +2 of 1", screen)
    assert b"\x1b]0" not in screen


@pytest.mark.parametrize(
    ("config", "said"), [("", "no agents"), ("[agents.a]", "'a' has no command")]
)
def test_a_server_with_nothing_to_run_says_so(capfd, tmp_path, config, said):
    (tmp_path / "c.toml").write_text(config)
    assert main(["mcp", "--config", "c.toml"]) == 1
    assert said in capfd.readouterr().err


def test_a_journal_replays_a_run_offline_and_the_last_line_says_so(capfd, tmp_path):
    (tmp_path / "c.toml").write_text("[prices.m]\ninput = 1000\noutput = 2000\n")
    model = ScriptedModel({"When": [task("Look"), "At noon."], "Look": ["Noon"]})
    flags = ["--config", "c.toml", "--journal", "run.journal"]
    assert run(model, "When?", *flags) == 0
    assert "replayed" not in capfd.readouterr().err
    assert run(ScriptedModel([]), "When?", *flags, "--offline") == 0
    out, err = capfd.readouterr()
    assert (out, "replayed" in err) == ("At noon.\n", True)
    assert run(model, "When?", "--offline") == 1
    assert "--offline needs --journal" in capfd.readouterr().err
