import re

from nursery_guard._app.cli import check
from tests.helpers import PROJECT


def rows(out):
    return {name: rest for name, *rest in (re.split(r"  +", line) for line in out.splitlines())}


def test_it_shows_each_limit_and_where_it_came_from(run):
    status, out, err = run("check", PROJECT / "tests/policy/config/other-tool.jsonc")
    assert (status, err) == (0, "")
    expected = {
        "limits.depth": ["4", "background_task.maxDepth"],
        "limits.live": ["unlimited", "default"],
        "capacity.total": ["6", "background_task.maxBackgroundAgents"],
        "capacity.providers.local": ["unlimited", "background_task.providerConcurrency"],
        'capacity.models."acme/large"': ["1", "background_task.modelConcurrency"],
        "clocks.stale_after": ["240 s", "background_task.staleTimeoutMs"],
        "clocks.task_timeout": ["1800 s", "default for background_task.syncPollTimeoutMs"],
    }
    assert {name: rows(out)[name] for name in expected} == expected


def test_of_two_keys_it_names_the_winner_and_warnings_go_to_stderr(run, tmp_path):
    file = tmp_path / "c.json"
    file.write_text('{"maxSubagents": 2, "background_task": {"maxDescendants": 5, "x": 1}}')
    status, out, err = run("check", file)
    assert (status, rows(out)["limits.live"]) == (0, ["2", "maxSubagents"])
    assert err == f"nursery-guard: warning: {file}: background_task.x: unknown key, ignored\n"


def test_it_lists_agents_prices_and_providers_as_plain_text(run, tmp_path):
    file = tmp_path / "pyproject.toml"
    file.write_text(r"""[tool.nursery-guard]
        agents."\u001b[2J" = { model = "a/b", access = ["read"] }
        prices."a/b" = { input = 0.5, output = 2.0 }
        providers.a.api_key_env = "hush"
    """)
    out = run("check", file)[1]
    assert rows(out)[r'agents."\x1b[2J"'] == ["read", r'tool.nursery-guard.agents."\x1b[2J"']
    assert rows(out)['prices."a/b"'][0] == "$0.5 in, $2 out"
    assert "providers.a" in rows(out)
    assert "hush" not in out


def test_it_prints_every_fault_and_exits_with_1(run, tmp_path):
    file = tmp_path / "c.toml"
    file.write_text("[limits]\ndepth = 0\ntre = 1")
    status, out, err = run("check", file)
    assert (status, out) == (1, "")
    assert err.splitlines() == [
        f"nursery-guard: {file}: limits.depth: must be an integer from 1 to 10, not 0",
        f"nursery-guard: {file}: limits.tre: unknown key; did you mean tree?",
    ]


def test_it_shows_the_settings_of_models_and_of_each_agent(run, tmp_path):
    file = tmp_path / "c.toml"
    file.write_text("""
        models.m = { context = 8000, params = { temperature = 0.5, user = "hush" } }
        prices.m = { input = 1, output = 2, cached_input = 0.1 }
        agents.a = { cli = "claude", args = ["hush"], timeout = 60, budget.usd = 2 }
        agents.b = { fallback_models = ["m", "n"], max_turns = 3, params.seed = 0 }
    """)
    out = run("check", file)[1]
    expected = {
        "loop.max_resumes": "200",
        "models.m.context": "8000",
        "models.m.params.temperature": "0.5",
        "prices.m": "$1 in ($0.1 cached), $2 out",
        "agents.a.cli": "claude",
        "agents.a.timeout": "60 s",
        "agents.a.budget.usd": "2",
        "agents.b.fallback_models": "m, n",
        "agents.b.max_turns": "3",
        "agents.b.params.seed": "0",
    }
    assert {name: rows(out)[name][0] for name in expected} == expected
    assert "hush" not in out


def test_it_shows_agents_in_markdown_with_or_without_a_config(run, tmp_path):
    reviewer = PROJECT / "tests/policy/config/agents/reviewer.md"
    status, out, err = run("check", "--agents", reviewer.parent)
    assert (status, rows(out)["agents.tide-reviewer"]) == (0, ["network, read", str(reviewer)])
    assert 'the model alias "sonnet"' in err

    (tmp_path / "c.toml").write_text("[models.sonnet]\n[agents.tide-reviewer]")
    status, out, err = run("check", tmp_path / "c.toml", "--agents", reviewer)
    assert rows(out)["agents.tide-reviewer.model"][0] == "sonnet"
    assert err.endswith(": replaces agents.tide-reviewer, which was given before\n")
    assert "alias" not in err


def test_it_needs_something_to_check(run):
    assert run("check")[::2] == (
        1,
        "nursery-guard: there is nothing to check: give a config file, or --agents\n",
    )


def test_it_shows_the_quota_without_the_stores_password(run, tmp_path):
    file = tmp_path / "c.toml"
    file.write_text('quota.store = "redis://:hush@localhost"\nrates.acme.concurrent = 2')
    out = run("check", file)[1]
    assert rows(out)["quota.store"] == ["a redis:// URL", "quota.store"]
    assert rows(out)["rates.acme.concurrent"] == ["2", "rates.acme"]
    assert "hush" not in out


def test_no_secret_is_printed_wherever_it_was_pasted(run, tmp_path, monkeypatch):
    key = "hush-" * 15
    monkeypatch.setenv("ACME_LOGIN", key)
    file = tmp_path / "c.toml"
    file.write_text(f"""
        providers.acme.api_key_env = "ACME_LOGIN"
        agents.a = {{ model = "{key}", delegates = ["{key}"], params.password = 271828 }}
        agents.b = {{ command = ["x"], model = "https://me:hush@example.org", env = ["hush_1"] }}
    """)
    status, out, err = run("check", file)
    assert (status, rows(out)["agents.a.params.password"][0]) == (0, "set")
    assert "no agent has that name" in err
    assert "hush" not in out + err

    file.write_text(f'"{key}" = 1\n"redis://:hush@example.org" = 2\nbudget.usd = "{key}"')
    status, _, err = run("check", file)
    assert (status, len(err.splitlines())) == (1, 3)
    assert "hush" not in err


def test_it_shows_what_is_let_through_and_who_may_start_whom(run, tmp_path):
    file = tmp_path / "c.toml"
    file.write_text("""
        workspace.allow = ["build/"]
        agents.a = { command = ["x"], env = ["PATH"] }
        agents.b.delegates = ["a"]
        agents.c.delegates = []
    """)
    _, out, err = run("check", file)
    names = ("workspace.allow", "agents.a.env", "agents.b.delegates", "agents.c.delegates")
    assert ([rows(out)[name][0] for name in names], err) == (["build/", "PATH", "a", "none"], "")


def test_it_shows_the_price_of_each_model_and_its_source(run, tmp_path):
    file = tmp_path / "c.toml"
    file.write_text("""
        agents.a = { model = "openai/gpt-4o", fallback_models = ["acme/odd", "acme/own"] }
        prices."acme/own" = { input = 1, output = 2 }
    """)
    shown = rows(run("check", file)[1])
    assert shown['prices."openai/gpt-4o"'] == ["$2.5 in ($1.25 cached), $10 out", "genai-prices"]
    assert shown['prices."acme/odd"'][0] == "not known"
    assert shown['prices."acme/own"'][0] == "$1 in, $2 out"


def test_it_looks_up_only_so_many_prices_and_counts_the_rest(run, tmp_path, monkeypatch):
    monkeypatch.setattr(check, "_MOST_LOOKED_UP", 1)
    file = tmp_path / "c.toml"
    file.write_text('agents.a.fallback_models = ["a/1", "a/2", "a/3"]')
    assert rows(run("check", file)[1])["prices"] == ["2 more models", "not looked up"]
