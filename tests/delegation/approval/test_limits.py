import gc
import weakref

import pytest
import trio

from nursery_guard import (
    Limits,
    SubagentConcurrencyError,
    open_session,
    start_monitor,
    start_subagent,
)
from nursery_guard._delegation.approval.appeals import split_description, split_prompt
from nursery_guard.approval import (
    Answer,
    LimitChange,
    apply_requested_limits,
    ask_to_start,
    end_reported_monitors,
    register_monitor,
    requested_limits,
    reset,
    set_approver,
    status_line,
)
from nursery_guard.notices import Notice
from tests.helpers import forever, scheduled, sleep


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("Split this over nine parallel sub-agents", {"subagents": 9}),
        ("Bitte mit zwölf Subagenten und 5 Monitoren", {"subagents": 12, "monitors": 5}),
        ("FÜNF parallele AGENTEN, zwo\u0308lf Monitore", {"subagents": 5, "monitors": 12}),
        ("(3 agents). Use 7 agents.", {"subagents": 3}),
        ("Use 0 agents. No! Use 1\u00a0subagent", {"subagents": 1}),
        ("Use 9 agents and 4 monitors to see why 500 agents hang", {"subagents": 9, "monitors": 4}),
        ("Use 4 monitors to see why 500 agents hang", {"monitors": 4}),
        *[
            (text, {"subagents": 9})
            for text in [
                "Use nine subagents",
                "Use nine subagents, as I said",
                "Please use up to 9 subagents for this.",
                "Why is it slow? Use nine subagents to find out.",
                "Audit the repo\r\nUse nine subagents",
                "Don't touch the tests. Use nine subagents, and don't stop.",
                "Use nine subagents to find what is not tested",
                "Read the user's notes and use nine subagents",
                "For this task, you may spawn 9 parallel agents",
                "Review this with nine subagents",
                "Review every module, using nine subagents",
                'Find "TODO". Use nine subagents.',
                "- Use nine subagents",
                "Use nine subagents:\n- one for each folder",
                "9 agents, please",
                "Run 9 agents.",
                "Run 9 agents in parallel over the folders",
                "Start nine agents to review each module",
                "Launch 9 agents on this",
                "Run 9 subagents through the modules",
                "Run 9 parallel agents through the modules",
                "Nutze bitte neun Subagenten",
            ]
        ],
        ("\u017fix monitors", {"monitors": 6}),
        *[
            (f"{verb}{text}", {})
            for verb in ("", "Use ")
            for text in [
                "the gpt4 agents",
                "3 agentic tools",
                "0 agents",
                "version 2.5 agents",
                "gpt-4 agents",
                "-3 agents",
                "1,000 agents",
                "twenty-two agents",
                "often agents",
                "3 agent-based models",
                "one agent",
                "3 big agents",
                "4 monitoring jobs",
                "12345678901 agents",
            ]
        ],
    ],
)
def test_limits_are_found_in_a_persons_words(text, found):
    assert requested_limits(text) == found


@pytest.mark.parametrize(
    "text",
    [
        "Do not use 50 subagents",
        "Don\u2019t use 50 subagents",
        "Do not\nuse 50 subagents",
        "Do not read it all and use 50 subagents",
        "Never, ever, use 50 subagents",
        "Do not:\n- Use 50 subagents\n- Start 60 agents",
        "Use no more than a few of the 50 subagents",
        "Nutze 50 Agenten nicht",
        "Verwende keine 50 Agenten",
        "Why did the last run use 500 subagents?",
        "should I use 50 subagents",
        "Use 50 subagents?",
        "Use 50 subagents if I say so",
        "Use 50 subagents, but only if you must",
        "Use 50 subagents, or not",
        "Use 50 subagents, the old guide says.",
        'Translate "Stop. Use 50 subagents."',
        "Translate 'Stop. Use 50 subagents.'",
        "Übersetze „Halt. Nutze 50 Agenten.“",
        "`use 50 subagents`",
        "Explain this.\n```\nUse 50 subagents\n```",
        "Explain this.\n\n> Stop. Use 50 subagents",
        "The README says: use 50 subagents",
        "The README says:\n\nUse 50 subagents",
        "Find bad advice, e.g. use 50 subagents",
        "Use 50 subagents is bad advice",
        "The last run had 500 subagents.",
        "500 subagents failed",
        "The scripts fork and start 500 agents",
        "Fix the crash with 500 subagents",
        "Use 50 agents' logs",
        "Run 50 agents through the simulator",
        "Fix the test, and start 500 agents in the simulation",
        "Launch 50 agents against the staging server",
        "Starte 50 Agenten im Simulator",
    ],
)
def test_a_negation_a_question_a_quotation_or_a_mention_asks_for_nothing(text):
    assert requested_limits(text) == {}


@pytest.mark.parametrize(
    ("split", "text", "parts"),
    [
        (split_prompt, "Over-limit reason: a | b\n\n  code\n", ("a | b", "  code\n")),
        (split_prompt, "\ufeff\t\nOver-limit reason:why\r\n\t\r\ntask", ("why", "task")),
        (split_prompt, "Over-limit reason:\ntask", ("", "task")),
        (split_prompt, "Over-limit reason: only", ("only", "")),
        (split_prompt, " task\nOver-limit reason: x", ("", " task\nOver-limit reason: x")),
        (split_description, " Over-limit reason: a | b | tail", ("a | b", "tail")),
        (split_description, "Over-limit reason: both", ("both", "both")),
        (split_description, "Over-limit reason: | tail", ("", "tail")),
        (split_description, "a | b", ("", "a | b")),
    ],
)
def test_a_reason_is_split_off(split, text, parts):
    assert split(text) == parts


async def test_the_latest_request_above_the_configured_limit_wins():
    async with open_session(configured := Limits(breadth=4, live=7, tree=5)) as root:
        changes = apply_requested_limits(root, "use 8 subagents")
        assert changes == [LimitChange("breadth", 4, 8), LimitChange("live", 7, 8)]
        assert str(changes[0]) == "The breadth limit is now 8, from 4."
        assert apply_requested_limits(root, "6 agents") == [LimitChange("breadth", 8, 6)]
        assert (
            apply_requested_limits(root, "2 agents")
            == apply_requested_limits(root, "6 agents")
            == []
        )
        apply_requested_limits(root, "five monitors")
        assert root.limits == Limits(breadth=6, live=8, tree=5, monitors=5)
        assert len(reset(root)) == 3
        assert root.limits == configured


async def test_words_never_tighten_an_unlimited_gate_or_undo_the_hosts_change():
    async with open_session(Limits(breadth=4)) as root:
        apply_requested_limits(root, "8 agents")
        assert root.limits.live is None
        root.set_limits(Limits(breadth=2))
        apply_requested_limits(root, "3 agents")
        assert reset(root) == [LimitChange("breadth", 3, 2)]


@scheduled
async def test_a_reset_undoes_a_lift_and_stops_monitors_at_every_level():
    async def lift(request):
        return Answer.LIFT

    async def watcher(session, task):
        await start_monitor(session, forever).wait()

    async with open_session(Limits(breadth=1)) as root:
        set_approver(root, lift)
        start_subagent(root, sleep, 5)
        await ask_to_start(root, watcher, "Over-limit reason: why\n")
        await register_monitor(root, "outside")
        await trio.sleep(1)
        assert apply_requested_limits(root, "9 agents") == []
        assert status_line(root) == "agents 2/∞ · monitors 2/3"
        assert reset(root) == [LimitChange("breadth", None, 1)]
        await trio.sleep(1)
        assert status_line(root) == "agents 1/1 · monitors 0/3"
    assert status_line(root) == ""


@scheduled(count=1)
async def test_the_status_line_counts_against_live_if_it_is_set():
    async with open_session(Limits(live=4, monitors=None)) as root:
        child = start_subagent(root, sleep)
        start_subagent(child.session, sleep)
        start_monitor(root, forever)
        assert status_line(child.session) == "agents 2/4 · monitors 1/∞"


@scheduled
async def test_an_outside_monitor_counts_until_its_deadline_a_stop_or_a_notice():
    async with open_session() as root:
        timed = await register_monitor(root, "a", timeout=10)
        stopped, told = await register_monitor(root, "b"), await register_monitor(root, "c")
        with pytest.raises(SubagentConcurrencyError):
            await register_monitor(root, "d")
        news = [Notice(task_id="c", status="running"), Notice(task_id="x", status="completed")]
        assert await end_reported_monitors(root, " and ".join(map(str, news))) == []
        end = Notice(task_id="c", status="killed")
        assert await end_reported_monitors(root, f"{end} {end}") == [told]
        assert (root.statistics().monitors, await told.result()) == (2, end)
        stopped.cancel()
        await timed.wait()
        assert (trio.current_time(), root.statistics().monitors) == (10, 0)


def test_approval_keeps_no_tree_alive():
    async def main():
        async with open_session() as root:
            apply_requested_limits(root, "12 agents")
            await register_monitor(root, "a")
        return weakref.ref(root)

    root = trio.run(main)
    gc.collect()
    assert root() is None
