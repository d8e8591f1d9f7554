"""The real Claude Code's terminal interface under `nursery-guard guard`, in a pseudo-terminal."""

import os
import re
import threading

import pytest

from nursery_guard.approval import Answered
from nursery_guard.events import Admitted
from tests.real_clients.guarded_claude import Guarded, agent, job_of, turn_of, write_settings
from tests.real_clients.model_apis import Shell

pytestmark = pytest.mark.integration

ENTER, ESCAPE, CTRL_C, STOP_AGENTS = "\r", "\x1b", "\x03", "\x18\x0b"


def test_a_person_is_asked_raises_a_limit_stops_agents_and_clears(offline):
    asked_by, told, steps, lock = [], [], [], threading.Lock()

    def model(request):
        if job := job_of(request):
            asked_by.append(job)
            return ["Use 9 subagents."] if turn_of(request) else [Shell("sleep 100")]
        with lock:
            told.append(request.last)
            return steps.pop(0) if steps else ["Idle"]

    def say(words, *replies):
        steps[:] = replies
        terminal.say(words)

    home = offline(model)
    write_settings(home, {"statusLine": {"type": "command", "command": "echo 'my own' line"}})
    guarded = Guarded(home, "--live", 1, "--budget", 50)
    with guarded.terminal() as terminal:
        terminal.wait_for("agents 0/1 · monitors 0/3 · $0/$50")
        assert re.search(r"my own line.*\n.*agents 0/1", terminal.text)

        say("Begin", [agent("first"), agent("refused")], [agent("allowed", reason="It is urgent")])
        terminal.wait_for('Its reason: "It is urgent"')
        assert 'Its task: "JOB-allowed"' in terminal.text
        assert "Over-limit reason:" in told[1]
        assert guarded.holders() <= {"first"}
        terminal.wait_for("1. Yes")
        terminal.answer(ENTER)
        terminal.wait_for("agents 2/1")
        terminal.wait_for("Idle")

        say("Once more", [agent("declined", reason="I would like to")])
        terminal.wait_for('Its reason: "I would like to"')
        terminal.answer(ESCAPE)
        terminal.wait_for(lambda: "Its reason" not in terminal.text)

        say("Use 3 subagents.", [agent("third")], ["Three run"])
        terminal.wait_for("The live limit is now 3, from 1.")
        terminal.wait_for("agents 3/3")
        terminal.wait_for(lambda: "Three run" in terminal.text and "third" in asked_by)
        assert sorted(asked_by) == ["allowed", "first", "third"]
        assert [each.answer for each in guarded.events(Answered)] == ["Allow once", "Deny"]

        terminal.press(STOP_AGENTS)
        terminal.wait_for("again")
        terminal.press(STOP_AGENTS)
        terminal.wait_for("agents 0/3")
        assert set(guarded.runs().values()) == {"cancelled"}

        terminal.resize(100)
        terminal.wait_for(lambda: "─" * 100 in terminal.text.splitlines())
        say("/clear")
        terminal.wait_for("agents 0/1")
        assert re.search(r"agents 0/1 · monitors 0/3 · \$0\.\d+/\$50", terminal.text)
        say("Anew", [agent("fourth")])
        terminal.wait_for("agents 1/1")
        terminal.wait_for(lambda: "fourth" in guarded.runs())
        assert guarded.events(Admitted)[-1].started == 1


def test_an_interrupt_frees_the_slot_and_ctrl_c_ends_the_client_as_usual(offline):
    def model(request):
        if job_of(request):
            return [Shell("touch in-tool; sleep 100")]
        return [agent("child", background=False)]

    home = offline(model)
    os.environ["CLAUDE_CODE_DISABLE_BACKGROUND_TASKS"] = "1"
    guarded = Guarded(home)
    with guarded.terminal() as terminal:
        terminal.wait_for("agents 0/4 · monitors 0/3 · $0")
        terminal.say("Begin")
        terminal.wait_for((home.project / "in-tool").exists)
        terminal.wait_for("agents 1/4")
        terminal.press(ESCAPE)
        terminal.wait_for("agents 0/4")

        def press_ctrl_c_until_it_ends():
            if "nursery-guard:" not in terminal.text:
                terminal.press(CTRL_C)
            return "nursery-guard: 1 subagent, 0 refusals" in terminal.text

        terminal.wait_for(press_ctrl_c_until_it_ends)
        assert terminal.process.wait(30) == 0
    assert guarded.runs() == {"child": "cancelled"}
