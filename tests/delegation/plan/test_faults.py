import pickle
import random
import re

import pytest

from nursery_guard.plan import PlanError, parse_plan
from tests.delegation.plan import SAMPLE, edited

BUILD = "## Phase 2: Build [IN PROGRESS]"
CITED = "→ `ref:calm-teal-heron`"


def faults(text, store=None):
    with pytest.raises(PlanError) as caught:
        parse_plan(text, store)
    return caught.value.faults


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("---\nstatus", "status", 1, "no front matter"),
        ("04\n---", "04", 1, "not closed"),
        ("status: in-progress\n", "", 1, 'lacks "status:"'),
        ("in-progress", "started", 2, "one of not-started, in-progress, complete, blocked"),
        ("phase: 2", "phase: 3", 3, "the number of a phase"),
        pytest.param("phase: 2", "phase: " + "9" * 5000, 3, "the number of a phase", id="huge"),
        ("phase: 2", "phase: 2\nphase: 1", 4, "already set on line 3"),
        ("2026-03-04", "2026-02-30", 4, "a real date"),
        ("2026-03-04", "20260304", 4, "a real date"),
        ("## Goal", "## Gaol", 27, "no goal"),
        ("## Goal", "## Goal\n123456789\n## Other", 9, "at least 10 characters"),
        ("## Notes", "## Goal", 26, "line 9 has the goal"),
        ("| user |", "|  |", 16, "no source"),
        ("| user |", "| - |", 16, "no source"),
        ("| user |", "|", 16, "no source"),
        ("| user |", "| a | b |", 16, "more cells"),
        ("| user |", "| ref:nope |", 16, "not a citation"),
        ("Expire entries after six hours", "", 16, "no decision"),
        ("| Source |", "|", 13, "must begin with the header"),
        ("## Notes", "## Context & Decisions", 26, "in a table"),
        ("## Notes", "## Phase 3: Ship [PENDING]", 26, "no task"),
        ("## Notes", "## Phase 2: More [PENDING]\n- [ ] 2.3 Go", 26, "already begins on line 22"),
        ("## Phase 1: Research [COMPLETE]\n- [x] 1.1", "\n", 20, "in no phase"),
        ("2.2", "2.1", 24, "already used on line 23"),
        ("2.2", "21.2", 24, "must begin with 2"),
        (" Fall back to it on a feed error", "", 24, "no text"),
        ("feed error", "feed error <- CURRENT", 24, "task 2.1 on line 23 is already current"),
        ("\n- [x] 1.2", " - [x] 1.2", 19, "a second task"),
        ("← CURRENT", "← CURENT", 23, "misspelt marker"),
        ("← CURRENT", "← CURRENT for now", 23, "misplaced"),
        (" ← CURRENT", "\n  ← CURRENT", 24, "not on a task"),
        (CITED, f"\n  {CITED}", 20, "not on a task"),
        (CITED, f"{CITED}, `ref:a-b-c`", 19, "at most one"),
        (CITED, "→ `ref calm-teal-heron`", 19, "misspelt marker"),
        ("- [ ] 2.2", "```\n- [ ] 2.2", 24, "never closed"),
        ("- [ ] 2.2", "<!--\n- [ ] 2.2", 24, "never closed"),
        ("- [ ] 2.2", "```\n- [ ] 2.3 Go\n```sh\nls\n```\n- [ ] 2.2", 24, "line 26 starts another"),
    ],
)
def test_one_slip_is_one_fault_with_its_line(old, new, line, cause):
    [fault] = faults(edited(old, new))
    assert fault.startswith(f"line {line}: ")
    assert cause in fault


@pytest.mark.parametrize(
    "heading",
    [
        "## Phase 2: Build",
        "## Phase 2: Build [DONE]",
        "## Phase 2: [PENDING]",
        "## Phase 2 Build [PENDING]",
        "## Phase 2 - Build",
        "## Phse 2: Build [PENDING]",
        "## Step 2: Build",
        "## 2. Build",
        "# Phase 2: Build [PENDING]",
        "### Phase 2: Build [PENDING]",
        "**Phase 2: Build [PENDING]**",
    ],
)
def test_a_mistyped_phase_heading_is_a_fault(heading):
    [fault] = faults(edited(BUILD, heading))
    assert fault.startswith(f'line 22: "{heading}" is not a phase heading')


@pytest.mark.parametrize(
    "start",
    [
        *("- [ ]", "- [ ] 2", "- [ ] 2.2.1", "- [ ] 2.2a", "  - [x]"),
        *("- [] 2.2", "- [~] 2.2", "- [done] 2.2", "- [x 2.2", "- [x) 2.2", "- ( ) 2.2"),
        *("[ ] 2.2", "1. [ ] 2.2", "> - [ ] 2.2", "• [ ] 2.2", "- **[ ] 2.2"),
        *("# [ ] 2.2", "#- [ ] 2.2", "# - [ ] 2.2", "## - [x] **2.2", "<!-- a --> - [ ] 2.2"),
    ],
)
def test_a_checkbox_that_is_no_task_is_a_fault(start):
    [fault] = faults(edited("- [ ] 2.2", start))
    assert re.match("line 24: .* is not a task", fault)


@pytest.mark.parametrize("ref", ["ref:a-b", "ref:a-b-c-d", "ref:A-b-c", "ref: a-b-c", "ref:../x"])
def test_a_malformed_citation_is_a_fault(ref):
    [fault] = faults(edited(CITED, f"→ `{ref}`"))
    assert fault.startswith(f'line 19: "{ref}" is not a citation')


def test_given_a_store_every_citation_outside_code_must_be_in_it():
    text = SAMPLE + "\nSee ref:a-b-c.\n```\nref:x-y-z\n```"
    assert parse_plan(text, {"calm-teal-heron", "a-b-c"}).text == text
    assert [fault.split(" names no")[0] for fault in faults(text, set())] == [
        'line 15: "ref:calm-teal-heron"',
        'line 19: "ref:calm-teal-heron"',
        'line 29: "ref:a-b-c"',
    ]


def test_an_empty_text_is_told_all_that_it_lacks():
    assert [fault.split(";")[0] for fault in faults("")] == [
        "line 1: no front matter",
        "line 1: the plan has no goal",
        "line 1: the plan has no phase",
    ]


def test_the_error_holds_every_fault_in_order_shows_fifty_and_pickles():
    text = edited(BUILD, BUILD + "\n- [ ] \x1b[2J" * 60).replace("in-progress", "on")
    with pytest.raises(PlanError) as caught:
        parse_plan(text)
    error = pickle.loads(pickle.dumps(caught.value))
    assert [int(re.search(r"\d+", fault)[0]) for fault in error.faults] == [2, *range(23, 83)]
    assert str(error).split("\n") == [*error.faults[:50], "and 11 more"]
    assert "\x1b" not in str(error)


def test_a_plan_has_a_size_limit():
    assert len(parse_plan(SAMPLE.ljust(1_000_000)).tasks) == 4
    assert "limit of 1,000,000" in faults(SAMPLE.ljust(1_000_001))[0]


def test_misuse_names_the_argument():
    with pytest.raises(TypeError, match="text"):
        parse_plan(SAMPLE.encode())
    with pytest.raises(TypeError, match="store"):
        parse_plan(SAMPLE, "a/folder")


def test_no_single_typo_loses_a_task_in_silence():
    rng = random.Random(0)
    for _ in range(1500):
        at = rng.randrange(len(SAMPLE))
        text = SAMPLE[:at] + rng.choice(["", *" \n\0#*-[]`x2:"]) + SAMPLE[at + rng.randrange(2) :]
        try:
            plan = parse_plan(text)
        except PlanError:
            continue
        assert len(plan.tasks) == 4 or plan.warnings, text


@pytest.mark.parametrize(
    "heading",
    [
        "### Task 1: Compare stores",
        "#### 1.1 Compare stores",
        "## Task 1: Compare",
        "## 1.1 Compare",
    ],
)
def test_tasks_that_are_written_as_headings_are_named_as_the_cause(heading):
    start, end = SAMPLE.index("- [x] 1.1"), SAMPLE.index("## Phase 2")
    with pytest.raises(PlanError) as caught:
        parse_plan(f"{SAMPLE[:start]}{heading}\nSome words.\n{SAMPLE[end:]}")
    assert caught.value.faults == (
        f'line 18: phase 1 has no task, because a heading such as "{heading}" on line 19 '
        'is not one; write each task as "- [ ] 1.1 text"',
    )
