import datetime

import attrs
import pytest

from nursery_guard.plan import Decision, Task, parse_plan
from tests.delegation.plan import SAMPLE, edited

CURRENT = "- [ ] **2.1 Write the cache layer** ← CURRENT"
LAST = "- [ ] 2.2 Fall back to it on a feed error"
REF = "ref:calm-teal-heron"


def assert_reads_like_the_sample(text):
    assert parse_plan(text) == attrs.evolve(parse_plan(SAMPLE), text=text)


def test_every_part_of_a_plan_is_read():
    plan = parse_plan(SAMPLE)
    assert (plan.status, plan.phase, plan.updated) == ("in-progress", 2, datetime.date(2026, 3, 4))
    assert plan.goal == "Serve tide forecasts from a local cache when the upstream feed is down."
    assert [(one.number, one.name, one.status, len(one.tasks)) for one in plan.phases] == [
        (1, "Research", "COMPLETE", 2),
        (2, "Build", "IN PROGRESS", 2),
    ]
    assert plan.decisions == (
        Decision("Keep the cache in SQLite", "One file, safe across crashes", f"`{REF}`", REF),
        Decision("Expire entries after six hours", "Asked for in the brief", "user", None),
    )
    assert plan.tasks == (
        Task("1.1", True, "Compare cache stores", False, REF),
        Task("1.2", True, "Measure how often the feed fails", False, None),
        Task("2.1", False, "Write the cache layer", True, None),
        Task("2.2", False, "Fall back to it on a feed error", False, None),
    )
    assert (plan.current, plan.warnings, plan.text) == (plan.tasks[2], (), SAMPLE)


def test_no_task_need_be_current():
    assert parse_plan(edited(" ← CURRENT", "")).current is None


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("\n", " \t\n\n"),
        ("- [ ] ", "-\xa0[\xa0]\xa0"),
        ("---\nstatus", "\ufeff\n---\nstatus"),
        ("[x]", "[X]"),
        ("- [", "* ["),
        ("- [", "\t-\t["),
        ("→", "->"),
        ("← CURRENT", "<- current"),
        ("[IN PROGRESS]", "[in-progress]"),
        ("## Phase 1: Research [COMPLETE]", "##\tphase 1 : Research [complete] ##"),
        ("in-progress", '"In Progress"  # for now'),
        ("phase: 2", "phase: '2'\nowner:\n  status: away"),
        ("2026-03-04", '"2026-03-04"'),
        ("Context & Decisions", "context and decisions"),
        ("|---|---|---|", ":-- | :-: | --:"),
        (f"→ `{REF}`", f"→ {REF}"),
        (CURRENT, "- [ ] **2.1** Write the cache layer **← CURRENT**"),
        (CURRENT, "- [ ] 2.1 **Write the cache layer** ← **CURRENT**"),
        (CURRENT, "- [ ] **2.1 Write the cache layer ← CURRENT**"),
        (CURRENT, "- [ ] __2.1: Write the cache layer__ ← CURRENT"),
        (LAST, f"### Later\n  - [docs](x), [x](y)\n- [1] A footnote\n- 1.5 s at most\n{LAST}"),
        (LAST, f"````md\n```\n## Phase 7: No [PENDING]\n- [ ] 7.1 ← CURRENT\n```\n````\n{LAST}"),
        (LAST, f"- ~~~\n  - [ ] no\n  ~~~\n```inline``` code\n\n    # a comment\n{LAST}"),
        (LAST, f"<!--\n## Phase 7: No [PENDING]\n- [ ] 7.1 No\n-->\n<!-- - [ ] no -->\n{LAST}"),
        (LAST, f"Like so:\n\n    - [ ] 2.2 No ← CURRENT\n    - [ ] no\n\n\t```\n\n{LAST}"),
        (LAST, f"\n    {LAST}"),
        (LAST, f"Then:\n    {LAST}"),
        (LAST, f"### Then\n\n    {LAST}"),
        ("## Notes", "## Notes\n```\n- [ ] 2.3 An example\n```"),
        ("## Notes", "## Phase 2 notes\nWords.\n## Notes\n- [ ] Ask\n- [ ] 2.1 Again ← CURRENT"),
    ],
)
def test_a_plan_as_people_type_it_reads_like_a_clean_one(old, new):
    assert_reads_like_the_sample(edited(old, new))


@pytest.mark.parametrize(
    "line",
    [
        f"**2.1 Go** → `{REF}` ← CURRENT",
        f"**2.1 Go → `{REF}` ← CURRENT**",
        f"**2.1 Go** ← CURRENT → `{REF}`",
    ],
)
def test_a_task_may_have_both_markers(line):
    plan = parse_plan(edited(CURRENT, f"- [ ] {line}"))
    assert plan.current == Task("2.1", False, "Go", True, REF)


@pytest.mark.parametrize(
    "content",
    ["Map a -> b", "Set x <- current value", "Use **kwargs", "Pin ref: main", f"Read {REF} again"],
)
def test_text_that_only_resembles_a_marker_is_kept(content):
    plan = parse_plan(edited(LAST, f"- [ ] 2.2 {content}"))
    assert (plan.tasks[-1], plan.warnings) == (Task("2.2", False, content, False, None), ())


def test_a_cell_may_hold_an_escaped_bar():
    assert parse_plan(edited("| user |", r"| a \| b |")).decisions[1].source == "a | b"


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [
        ("[COMPLETE]", "[IN PROGRESS]", "line 22: phases 1 and 2 are both in progress"),
        ("## Notes", "## Later\n- [ ] 3.1 Ship", "line 27: this task is in no phase"),
        ("## Notes", "## Notes\n### Phase 3: Ship\n- [ ] 3.1 Go", "line 28: this task is in no"),
        ("Context & Decisions", "Choices", "line 13: this table is read only under"),
        (LAST, f"```\nls\n{LAST}\n```\npwd", "line 26: task 2.2 is not read"),
        (
            LAST,
            "```\n## Phase 3: Go [PENDING]\n- [ ] 3.1 Go\n```",
            "line 26: task 3.1 is not read",
        ),
        (LAST, f"<!-- open\n{LAST}\n<!-- closed -->", "line 25: task 2.2 is not read"),
        (LAST, f"<!-- {LAST} -->", "line 24: task 2.2 is not read"),
        (LAST, f"Then:\n\n    {LAST}", "line 26: task 2.2 is not read"),
        ("- [ ] 2.2", "- 2.2", "line 24: not read as a task"),
        ("← CURRENT", "(CURRENT)", "line 23: the end of task 2.1 is read as plain text"),
        (f"→ `{REF}`", f"({REF})", "line 19: the end of task 1.1 is read as plain text"),
        ("cache stores", "cache\n  stores", "line 20: this citation belongs to no task"),
        ("→ `ref:", "→ `rfe:", "line 19: the end of task 1.1 is read as plain text"),
        ("← CURRENT", "← NOW", "line 23: the end of task 2.1 is read as plain text"),
        ("→ `ref:", "→ `", "line 19: the end of task 1.1 is read as plain text"),
    ],
)
def test_what_may_be_a_slip_draws_a_warning(old, new, warning):
    [found] = parse_plan(edited(old, new)).warnings
    assert found.startswith(warning)
