import json
from pathlib import Path

import pytest

from nursery_guard import Limits
from nursery_guard.config import Config, load_config


def section(**keys):
    return {"background_task": keys}


def test_another_tools_file_loads_as_it_is():
    config = load_config(Path(__file__).with_name("other-tool.jsonc"))
    assert config.limits == Limits(depth=4)
    assert (config.stale_after, config.first_heartbeat, config.task_timeout) == (240, 1800, 1800)
    limits = {"acme/large": 1, "acme/x": 2, "local/x": None, "router/acme/small:free": 4, "b/x": 3}
    assert {model: config.capacity().limit_for(model) for model in limits} == limits
    assert (config.agents, config.warnings) == ({}, ())


@pytest.mark.parametrize("total", [1, 10, 5.0, None])
def test_max_background_agents_is_the_total(load, total):
    document = section(maxBackgroundAgents=total) if total else section()
    ours = "clocks = { stale_after = 180, first_heartbeat = 1800 }\n"
    ours += f"capacity.total = {json.dumps(total or 'unlimited')}"
    assert load(json.dumps(document), "c.json") == load(ours)


@pytest.mark.parametrize("shown", ["0", "-1", "2.5", "true", '"five"', '"unlimited"', "null"])
def test_a_wrong_total_is_refused_by_name(faults, shown):
    assert faults(f'{{"background_task": {{"maxBackgroundAgents": {shown}}}}}', "c.json") == [
        f"background_task.maxBackgroundAgents: must be an integer of at least 1, not {shown}"
    ]


@pytest.mark.parametrize(
    ("document", "limits", "cut"),
    [
        (section(maxDepth=9), Limits(depth=10), False),
        (section(maxDepth=10), Limits(depth=10), True),
        ({"experimental": {"subagent_max_depth": 3.9}}, Limits(depth=3), False),
        ({"experimental": {"subagent_max_depth": -2}}, Limits(depth=1), False),
        ({"experimental": {"subagent_max_depth": 1e300}}, Limits(depth=10), True),
        ({"experimental": {"subagent_max_depth": 7}} | section(maxDepth=1), Limits(depth=2), False),
        ({"maxSubagents": 9, "experimental": True}, Limits(live=9, monitors=3), False),
        ({"maxMonitors": 9}, Limits(live=4, monitors=9), False),
        ({"maxSubagents": 2} | section(maxDescendants=6), Limits(live=2), False),
        ({"maxSubagents": 8} | section(maxDescendants=6), Limits(live=6), False),
    ],
)
def test_their_keys_become_our_limits(load, document, limits, cut):
    config = load(json.dumps(document), "c.json")
    assert config.limits == limits
    assert sum("cut to 10 levels" in warning for warning in config.warnings) == cut


@pytest.mark.parametrize(("theirs", "depth"), [(0, 1), (1, 2), (9, 10)])
def test_subagent_depth_counts_the_levels_below_the_root(load, theirs, depth):
    for document in {"subagent_depth": theirs}, {"experimental": {"subagent_depth": theirs}}:
        config = load(json.dumps(document), "opencode.json")
        assert (config.limits.depth, config.warnings) == (depth, ())


def test_a_negative_subagent_depth_is_refused(faults):
    assert faults('{"subagent_depth": -1}', "c.json") == [
        "subagent_depth: must be an integer of at least 0, not -1"
    ]


@pytest.mark.parametrize(
    ("document", "said"),
    [
        ({"maxSubagents": 9}, "maxSubagents: allows 9"),
        (section(maxBackgroundAgents=20), "maxBackgroundAgents: allows 20"),
        (section(defaultConcurrency=3, modelConcurrency={"a/b": 12}), "lConcurrency: allows 12"),
        (section(providerConcurrency={"a": 0}), "providerConcurrency: allows any number of"),
    ],
)
def test_more_at_once_than_the_default_breadth_draws_a_warning(load, document, said):
    (warning,) = load(json.dumps(document), "c.json").warnings
    assert f"{said} subagents at once, but by default one agent may have only 8" in warning


@pytest.mark.parametrize(
    "document", [{"maxSubagents": 8}, section(maxBackgroundAgents=6, defaultConcurrency=20)]
)
def test_a_file_that_fits_in_the_default_breadth_draws_none(load, document):
    assert load(json.dumps(document), "c.json").warnings == ()


def test_milliseconds_become_seconds(load):
    keys = section(staleTimeoutMs=60000, messageStalenessTimeoutMs=90500, syncPollTimeoutMs=7e4)
    config = load(json.dumps(keys), "c.json")
    assert (config.stale_after, config.first_heartbeat, config.task_timeout) == (60, 90.5, 70)


def test_every_fault_is_listed_at_once(faults):
    keys = section(providerConcurrency={"a": -1}, modelConcurrency=[], staleTimeoutMs=59999)
    found = faults(json.dumps(keys | {"maxMonitors": 0}), "c.json")
    assert [fault.split(": ")[0].removeprefix("background_task.") for fault in found] == [
        "providerConcurrency.a",
        "modelConcurrency",
        "staleTimeoutMs",
        "maxMonitors",
    ]
    assert faults('{"background_task": 3}', "c.json") == [
        "background_task: must be an object, not 3"
    ]


def test_an_unknown_key_in_the_section_draws_a_warning(load):
    assert load(json.dumps(section(maxDeph=2, colour=1)), "c.json").warnings == (
        "c.json: background_task.maxDeph: unknown key, ignored; did you mean maxDepth?",
        "c.json: background_task.colour: unknown key, ignored",
    )


def test_a_file_with_nothing_for_us_gives_the_defaults_and_says_so(load):
    config = load('{"theme": "dark"}', "c.json")
    assert config == Config()
    assert "the defaults apply" in config.warnings[0]


def test_of_a_key_written_twice_the_last_counts_as_in_the_tools_that_own_the_file(load):
    assert load('{"maxSubagents": 9, "maxSubagents": 2}', "c.json").limits.live == 2


def test_a_section_of_agents_is_not_passed_over_in_silence(load):
    (warning,) = load('{"subagent_depth": 1, "agent": {"a": {}}}', "opencode.json").warnings
    assert "--agents" in warning


def test_a_section_with_too_many_keys_is_refused(faults):
    text = json.dumps(section(modelConcurrency=dict.fromkeys(range(30_000), -1)))
    assert faults(text, "c.json") == ["background_task: has more than the limit of 30,000 keys"]
