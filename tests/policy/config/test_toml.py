import math

import attrs
import pytest
import trio

from nursery_guard import (
    Budget,
    BudgetExhaustedError,
    Capacity,
    Limits,
    SubagentTimeoutError,
    spawn_subagent,
    start_subagent,
)
from nursery_guard.config import AgentConfig, Config, ModelConfig, Price, Provider
from tests.helpers import forever, scheduled, sleep

EVERYTHING = """
limits = { depth = 10, tree = "unlimited", breadth = 4.0, live = 9, monitors = 1 }
budget = { usd = 2.5, tokens = 1e6, hard = true }
loop.max_turns = 7
prices."acme/small" = { input = 0.25, output = 1 }
providers.acme = { base_url = "http://127.0.0.1:8000/v1", api_key_env = "ACME_KEY" }

[capacity]
default = 3
providers = { acme = 2 }
models = { "acme/small" = "unlimited" }

[clocks]
stale_after = 60
first_heartbeat = 90.5
stop_grace = 0
task_timeout = "unlimited"
delegation_timeout = 10
approval_timeout = 20

[agents.researcher]
description = "Looks things up"
access = ["network", "read"]
model = "acme/small"
command = ["some-agent", "-p"]
instructions = "Be brief."
"""


def test_the_file_reaches_every_setting(load):
    config = load(EVERYTHING)
    assert config.limits == Limits(depth=10, tree=None, breadth=4, live=9, monitors=1)
    assert [config.capacity().limit_for(m) for m in ("acme/small", "acme/x", "b/x")] == [None, 2, 3]
    assert (config.stale_after, config.first_heartbeat, config.stop_grace) == (60, 90.5, 0)
    assert config.task_timeout is None
    assert (config.delegation_timeout, config.approval_timeout, config.max_turns) == (10, 20, 7)
    assert config.prices == {"acme/small": Price(0.25, 1)}
    assert config.providers == {"acme": Provider("http://127.0.0.1:8000/v1", "ACME_KEY")}
    assert config.agents["researcher"] == AgentConfig(
        "Looks things up", {"network", "read"}, "acme/small", ("some-agent", "-p"), "Be brief."
    )
    assert config.warnings == ()
    assert config.capacity() is not config.capacity()
    assert config.budget() is not config.budget()


def test_the_file_reaches_the_settings_of_models_and_of_each_agent(load):
    config = load("""
        loop.max_resumes = 0
        models."acme/small" = { context = 8000, params = { temperature = 0, stop = ["END"] } }
        prices."acme/small" = { input = 1, output = 2, cached_input = 0.1, cache_write = 1.25 }
        agents.coder = { cli = "codex", args = ["--sandbox", "read-only"] }

        [agents.lead]
        params = { seed = 7 }
        fallback_models = ["acme/small"]
        max_turns = 3
        timeout = 60
        budget = { usd = 2, hard = true }
    """)
    assert config.max_resumes == 0
    small = ModelConfig(context=8000, params={"temperature": 0, "stop": ["END"]})
    assert config.models == {"acme/small": small}
    assert config.prices["acme/small"] == Price(1, 2, cached_input=0.1, cache_write=1.25)
    assert config.agents["coder"] == AgentConfig(cli="codex", args=("--sandbox", "read-only"))
    lead = config.agents["lead"]
    assert lead == AgentConfig(
        params={"seed": 7},
        fallback_models=("acme/small",),
        max_turns=3,
        timeout=60,
        budget=Budget(usd=2, hard=True),
    )
    assert (lead.budget().usd, lead.budget().hard, AgentConfig().budget()) == (2, True, None)
    assert lead.budget() is not lead.budget()


def test_resumes_are_limited_unless_the_file_says_otherwise(load):
    assert Config().max_resumes == 200
    assert load('loop.max_resumes = "unlimited"').max_resumes is None


def test_a_model_loops_setting_beside_a_program_draws_a_warning(load):
    assert load('agents.a = { cli = "claude", max_turns = 3 }').warnings == (
        "c.toml: agents.a.max_turns: ignored, as a program has its own loop",
    )


def test_args_need_a_cli(faults):
    assert faults('agents.a = { command = ["x"], args = ["-p"] }') == [
        "agents.a: args are for a cli; a command's arguments go in its own list"
    ]


def test_an_empty_file_gives_the_defaults(load):
    config = load("")
    assert config == Config()
    assert (config.limits, config.stale_after, config.budget()) == (Limits(), None, None)
    assert config.capacity().limit_for("a/b") == Capacity().limit_for("a/b")
    assert (config.task_timeout, config.delegation_timeout) == (1800, 900)
    assert (config.approval_timeout, config.max_turns) == (300, 50)


def test_a_config_is_frozen(load):
    config = load(EVERYTHING)
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        config.stale_after = 1
    with pytest.raises(TypeError):
        config.agents["other"] = AgentConfig()


def test_pyproject_is_read_under_its_own_table(load, faults):
    top = '[project]\nname = "x"\n[tool.ruff]\nfix = true\n'
    ours = "[tool.nursery-guard.limits]\n"
    assert load(top + ours + "tree = 9", "pyproject.toml").limits.tree == 9
    assert faults(top + ours + "tre = 9", "pyproject.toml") == [
        "tool.nursery-guard.limits.tre: unknown key; did you mean tree?"
    ]
    assert faults(top, "pyproject.toml") == ["there is no [tool.nursery-guard] table"]


def test_every_fault_is_listed_at_once(faults):
    text = """
    total = 1
    limits = { depth = 11, bredth = 2 }
    capacity.models = { "a/b" = 0, "a/c" = true }
    prices."a/b".input = 1
    """
    assert faults(text) == [
        "limits.depth: must be an integer from 1 to 10, not 11",
        "limits.bredth: unknown key; did you mean breadth?",
        'capacity.models."a/b": must be an integer of at least 1, or "unlimited", not 0',
        'capacity.models."a/c": must be an integer of at least 1, or "unlimited", not true',
        'prices."a/b".output: is missing',
        "total: unknown key; did you mean capacity.total?",
    ]


@pytest.mark.parametrize(
    "line",
    [
        "limits = 3",
        "agents = []",
        'limits.depth = "unlimited"',
        "limits.tree = 2.5",
        "limits.tree = 2026-01-01",
        "limits.tree = 0x" + "f" * 5000,
        'capacity.providers."a/b" = 1',
        'capacity.models."" = 1',
        "clocks.stale_after = 0",
        "clocks.stale_after = nan",
        'clocks.stop_grace = "5s"',
        "budget.usd = -1",
        "budget.token = 1",
        'budget.hard = "no"',
        "loop.max_turns = inf",
        'agents.a.access = "read"',
        'agents.a.access = ["root"]',
        'agents.a.command = "ls -l"',
        "agents.a.command = []",
        'agents.a.command = ["a\\u0000"]',
        "agents.a.description = 1",
        'agents.a.cli = "gemini"',
        "agents.a.budget = 5",
        "agents.a.budget.usd = -1",
        "agents.a.budget.dollars = 1",
        "agents.a.timeout = 0",
        "agents.a.max_turns = 0",
        'agents.a.fallback_models = "a/b"',
        "agents.a.params = { temperature = nan }",
        "models.a.params = { since = 2026-01-01 }",
        'models.a.params = { model = "b" }',
        "models.a.context = 0",
        "loop.max_resumes = -1",
        'providers.a.base_url = "localhost:8000"',
    ],
    ids=lambda line: line[:40],
)
def test_a_wrong_value_is_refused_by_name(faults, line):
    [fault] = faults(line)
    assert fault.startswith(line.split(" = ")[0] + ": ")
    assert "secret" not in fault


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ('providers.a.api_key = "sk-hush"', "environment variable"),
        ('agents.a.apiKey = "sk-hush"', "environment variable"),
        ('providers.a.api_key_env = "sk-hush"', "environment variable"),
        ('providers.a.base_url = "http://me:hush@localhost"', "no user or password"),
        ('providers.a.base_url = "http://me:hush"', "no user or password"),
        ('providers.a = "sk-hush"', "must be a table"),
        ("providers.a.api_key = sk-hush", "line 1"),
    ],
)
def test_a_secret_is_refused_and_never_echoed(faults, line, advice):
    [fault] = faults(line)
    assert advice in fault
    assert "hush" not in fault


@scheduled(count=2)
async def test_a_session_gets_the_capacity_clocks_and_budget(load):
    config = load("capacity.total = 1\nclocks.stale_after = 60\nbudget.usd = 1\nlimits.tree = 9")
    events, start = [], trio.current_time()
    async with config.open_session(id="top", observers=[events.append]) as root:
        assert (root.id, root.limits.tree) == ("top", 9)
        start_subagent(root, sleep, 10)
        with pytest.raises(SubagentTimeoutError):
            await spawn_subagent(root, forever)
        assert trio.current_time() - start == 70
        root.charge(usd=1)
        with pytest.raises(BudgetExhaustedError):
            start_subagent(root, sleep)
    assert events[0].session_id == "top"


@scheduled(count=1)
async def test_an_unlimited_first_heartbeat_does_not_fall_back_to_stale_after(load):
    config = load('[clocks]\nstale_after=1\nfirst_heartbeat="unlimited"\nstop_grace="unlimited"')
    assert config.first_heartbeat == math.inf
    async with config.open_session() as root:
        assert await spawn_subagent(root, sleep, 1000, "done") == "done"


@pytest.mark.parametrize(
    "setting",
    [
        'args = ["--sandbox", "workspace-write"]',
        'command = ["jail", "-s", "x", "/opt/codex", "--sandbox=danger-full-access"]',
    ],
)
def test_arguments_that_undo_read_only_are_a_fault(load, faults, setting):
    agent = f'[agents.a]\ncli = "codex"\n{setting}\n'
    (fault,) = faults(agent + 'access = ["read", "network"]')
    assert fault.startswith("agents.a: --sandbox would let this read-only agent write")
    assert load(agent + 'access = ["write"]').agents["a"].cli == "codex"


def test_env_takes_names_and_is_for_programs(load, faults):
    (fault,) = faults('agents.a = { command = ["x"], env = ["TOKEN=hush"] }')
    assert (
        fault == "agents.a.env: must be the name of an environment variable, never the key itself"
    )
    (warning,) = load('agents.a.env = ["TOKEN"]').warnings
    assert "agents.a.env: ignored" in warning


def test_a_configs_repr_leaves_out_what_may_hold_a_key(load):
    config = load("""
        agents.a = { cli = "claude", command = ["hush"], args = ["hush"] }
        agents.b.params.key = "hush"
        models.m.params.key = "hush"
        providers.p.base_url = "https://example.org/?key=hush"
    """)
    assert "hush" not in repr(config)
