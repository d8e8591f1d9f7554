"""The real Claude Code, headless, under `nursery-guard guard`."""

import itertools
import json
import os
import re
import signal
import threading

import pytest

from nursery_guard.events import Admitted, Ended, Requested
from tests.real_clients.guarded_claude import (
    Guarded,
    agent,
    job_of,
    owning_up,
    shell_hook,
    turn_of,
    write_settings,
)
from tests.real_clients.model_apis import TOKENS, Call, Refusal, Shell
from tests.real_clients.sandbox import other_processes, wait_until

pytestmark = pytest.mark.integration


def test_a_model_that_always_delegates_ends_at_the_tree_limit(offline):
    numbers, asked_by, at_work, most_at_work = itertools.count(), [], set(), []

    @owning_up
    def model(request):
        job = job_of(request)
        asked_by.append(job)
        at_work.add(job or "")
        most_at_work.append(len(at_work - {""}))
        if re.search("[Ww]aiting will not help", request.last) and (job or "Tree" in request.last):
            at_work.discard(job)
            return ["Done"]
        return [agent(f"{job or 0}.{next(numbers)}", background=False) for _ in range(3)]

    home = offline(model)
    # The person's own base URL, hooks and --settings must all go on working.
    url = os.environ.pop("ANTHROPIC_BASE_URL")
    hooks = {"Stop": shell_hook("echo file >> ran")}
    file = write_settings(
        home, {"env": {"ANTHROPIC_BASE_URL": url}, "hooks": hooks, "allowedHttpHookUrls": []}
    )
    before = file.read_bytes()
    guarded = Guarded(home, "--live", 5, "--tree", 9, "--depth", 3)
    done = guarded.run(
        "--settings", json.dumps({"hooks": {"Stop": shell_hook("echo flag >> ran")}})
    )

    assert (done.returncode, done.stdout) == (0, "Done\n"), done.stderr
    jobs, admitted = set(asked_by) - {None}, guarded.events(Admitted)
    assert len(jobs) == len(admitted) == 9
    assert max(job.count(".") for job in jobs) == 2
    assert max(most_at_work) <= max(each.live for each in admitted) == 5
    assert {"live", "tree", "depth"} == set(guarded.refusals())
    assert set(guarded.runs().values()) == {"completed"}

    names = {each.session_id: each.name for each in admitted}
    charged_to = [names.get(each.session_id) for each in guarded.events(Requested)]
    assert sorted(filter(None, charged_to)) == sorted(filter(None, asked_by))
    counts = f"{len(charged_to)} requests, {len(charged_to) * TOKENS:,} tokens"
    assert re.fullmatch(
        rf"nursery-guard: 9 subagents, \d+ refusals, {counts}, \$0\.\d+\n", done.stderr
    )
    assert sorted((home.project / "ran").read_text().split()) == ["file", "flag"]
    assert file.read_bytes() == before


def test_each_kind_of_end_frees_its_slot_and_no_sooner(offline):
    """The main conversation's turn stays open, so that no end is merely swept up after it."""
    held, let_go = {}, threading.Event()
    long_call = Shell("touch in-tool; while [ ! -e let-go ]; do sleep 0.1; done")

    def subagent(job, turn):
        if job == "orphan" or (job, turn) == ("sent_back", 1):
            held.setdefault(job, job in guarded.holders())
            let_go.wait(60)
        first_turns = {
            "error": Refusal("Broken"),
            "turns": [Shell("true")],
            "stopped": [Shell("touch in-sleep; sleep 40")],
            "long": [long_call],
            "parent": [agent("orphan")],
            "sent_back": ["SEND-ME-BACK"],
        }
        return first_turns.get(job, ["Fine"]) if not turn or job == "error" else ["Fine"]

    def id_of(job, request):
        calls, results = (turn["content"] for turn in request.turns[1:3])
        (call,) = (each["id"] for each in calls if each["input"]["description"] == job)
        (result,) = (each for each in results if each.get("tool_use_id") == call)
        return re.search(r"agentId: (\w+)", json.dumps(result))[1]

    @owning_up
    def model(request):
        if job := job_of(request):
            return subagent(job, turn_of(request))
        match turn_of(request):
            case 0:
                jobs = ["fine", "error", "stopped", "long", "parent", "sent_back", "denied"]
                return [
                    *map(agent, jobs),
                    agent("turns", subagent_type="brief"),
                    agent("unknown", subagent_type="no-such-type"),
                ]
            case 1:
                wait_until(lambda: len(held) == len(list(home.project.glob("in-*"))) == 2, 45)
                guarded.wait_for_holders("stopped", "long", "parent", "orphan", "sent_back")
                let_go.set()
                (home.project / "let-go").touch()
                return [
                    Call("TaskStop", {"task_id": id_of("stopped", request)}),
                    Call("SendMessage", {"to": id_of("fine", request), "message": "More"}),
                ]
            case 2:
                wait_until(lambda: "fine again" in guarded.runs(), 45)
                guarded.wait_for_holders()
                held["at the end"] = guarded.holders()
        return ["Done"]

    home = offline(model)
    block = """echo '{"decision": "block", "reason": "Go on"}'"""
    hooks = {
        "PreToolUse": shell_hook("! grep -q JOB-denied || exit 2", "Agent"),
        "SubagentStop": shell_hook(f"! grep -q SEND-ME-BACK || {block}"),
    }
    write_settings(home, {"hooks": hooks})
    guarded = Guarded(home, "--live", 10, "--breadth", 10)
    brief = {"brief": {"description": "Brief", "prompt": "Be brief", "maxTurns": 1}}
    done = guarded.run("--agents", json.dumps(brief))

    assert (done.returncode, set(done.stdout.split())) == (0, {"Done"}), done.stdout + done.stderr
    assert held == {"orphan": True, "sent_back": True, "at the end": set()}
    runs = guarded.runs()
    runs.pop("parent again", None)  # the orphan's notice may wake it
    assert runs == {
        **dict.fromkeys(["fine", "fine again", "long", "parent", "orphan"], "completed"),
        **dict.fromkeys(["sent_back", "turns"], "completed"),
        **dict.fromkeys(["stopped", "denied", "unknown"], "cancelled"),
        "error": "failed",
    }
    assert len(done.stderr.splitlines()) == 1


def test_monitors_and_the_agents_of_a_workflow_are_counted(offline):
    asked_by, told = [], []
    script = """export const meta = {name: "w", description: "w", phases: []}
        for (const job of ["a", "b", "c"]) await agent("JOB-" + job)"""

    def monitor(name, command, seconds):
        return Call(
            "Monitor", {"description": name, "command": command, "timeout_ms": seconds * 1000}
        )

    @owning_up
    def model(request):
        if job := job_of(request):
            asked_by.append(job)
            return ["Fine"]
        told.append(request.last)
        match turn_of(request):
            case 0:
                return [monitor("expires", "sleep 100", 3), monitor("refused", "true", 9)]
            case 1:
                guarded.wait_for_holders()
                return [monitor("ends", "true", 100), Call("Workflow", {"script": script})]
        return ["Done"]

    guarded = Guarded(offline(model), "--monitors", 1, "--tree", 2, "--live", 1)
    done = guarded.run()

    assert (done.returncode, set(done.stdout.split())) == (0, {"Done"}), done.stdout + done.stderr
    assert "Monitor limit reached: 1 of 1" in told[1]
    assert asked_by == ["a", "b"]
    assert guarded.refusals() == ["monitors", "tree"]
    assert [each.state.value for each in guarded.events(Ended)] == ["completed"] * 4


def test_at_the_budget_the_client_stops_with_our_message(offline):
    requests = []
    home = offline(lambda request: requests.append(request) or [Shell("true")])
    os.environ["CLAUDE_CODE_OAUTH_TOKEN"] = "sk-ant-oat01-made-up-for-tests"
    del os.environ["ANTHROPIC_API_KEY"]
    config = home.path / "config.toml"
    config.write_text("[prices.scripted]\ninput = 0\noutput = 1000\n")
    guarded = Guarded(home, "--config", config, "--budget", 1.2)
    done = guarded.run("--model", "scripted")

    assert done.returncode == 1
    assert "Budget limit reached" in done.stdout
    assert guarded.refusals() == ["budget"]
    assert 0 < len(requests) * 0.05 <= 1.2
    assert f"${len(requests) * 0.05:.2f} of $1.20 at list prices" in done.stderr.replace(
        "$1 ", "$1.00 "
    )


def test_if_the_client_dies_every_slot_comes_free(offline):
    @owning_up
    def model(request):
        if job_of(request):
            return [Shell("echo $PPID > pid; mv pid in-tool; sleep 3")]
        return [agent("child", background=False)]

    guarded = Guarded(home := offline(model))
    with guarded.start() as guard:
        wait_until((home.project / "in-tool").exists, 30)
        os.kill(int((home.project / "in-tool").read_text()), signal.SIGKILL)
        assert guard.wait(30) == -signal.SIGKILL
    assert guarded.runs() == {"child": "cancelled"}


def test_if_the_guard_dies_no_subagent_starts(offline):
    """Here the model is reached without the relay, so the hook alone has to fail closed."""
    requests = []

    @owning_up
    def model(request):
        requests.append(request)
        if len(requests) > 1:
            return ["Done"]
        guard.kill()
        guard.wait()
        return [agent("child", background=False)]

    home = offline(model)
    os.environ["CLAUDE_CODE_USE_FOUNDRY"] = "1"
    os.environ["ANTHROPIC_FOUNDRY_BASE_URL"] = os.environ["ANTHROPIC_BASE_URL"]
    os.environ["ANTHROPIC_FOUNDRY_API_KEY"] = "made-up-for-tests"
    with Guarded(home).start() as guard:
        assert guard.communicate(timeout=40)[0] == "Done\n"
    assert [job_of(request) for request in requests] == [None, None]
    assert "hook" in requests[1].last
    wait_until(lambda: not any("claude" in each for each in other_processes()), 45)
