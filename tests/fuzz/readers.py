"""Each reader, with what must hold of it for any bytes. Only its own error is let pass."""

import argparse
import contextlib
import io
import json
from pathlib import Path

from nursery_guard._app.cli import view
from nursery_guard._delegation.approval.appeals import split_description, split_prompt
from nursery_guard._policy.config.agent_folders import read_agents
from nursery_guard.agents import Agent
from nursery_guard.approval import requested_limits
from nursery_guard.config import ConfigError, load_config
from nursery_guard.notices import Notice, parse_notices
from nursery_guard.plan import PlanError, parse_plan
from nursery_guard.store import DamagedFileError, Store
from nursery_guard.trace import TraceError


def _sample(path):
    return _text((Path(__file__).parents[1] / path).read_bytes())


def _text(data):
    try:
        return data.decode(errors="surrogatepass")
    except UnicodeDecodeError:
        return data.decode(errors="surrogateescape")


def _config(data, path):
    path.write_bytes(data)
    try:
        config = load_config(path)
    except ConfigError as error:
        lines = error.faults
        assert lines
    else:
        lines = config.warnings
        config.capacity(), config.budget()  # the core takes whatever the reader took
        for each in config.agents.values():
            each.budget()
    assert all(line.isprintable() and len(line) < 1000 for line in lines)


def toml(data, folder):
    _config(data, folder / "c.toml")


def jsonc(data, folder):
    _config(data, folder / "c.jsonc")


def agent(data, folder):
    _agents(data, folder / "a.md")


def codex_agent(data, folder):
    _agents(data, folder / "a.toml")


def opencode_agents(data, folder):
    _agents(data, folder / "opencode.json")


def _agents(data, path):
    path.write_bytes(data)
    try:
        agents, found = read_agents(path, ())
    except ConfigError as error:
        lines = error.faults
        assert lines
    else:
        lines = found.warnings
        for name, each in agents.items():
            Agent(
                name,
                each.description,
                print,
                access=each.access,
                model=each.model,
                delegates=each.delegates,
            )
            json.dumps(each.params, allow_nan=False)
    assert all(line.isprintable() and len(line) < 1000 for line in lines)


def plan(data, folder):
    try:
        lines = parse_plan(_text(data), {"calm-teal-heron"}).warnings
    except PlanError as error:
        lines = error.faults
        assert lines
    assert all(line.isprintable() and len(line) < 1000 for line in lines)


def delegation(data, folder):
    store = Store(folder, project="p", session="s")
    store.path.mkdir(parents=True, exist_ok=True)
    (store.path / "calm-teal-heron.md").write_bytes(data)
    listing = store.list()
    assert len(listing.delegations) + len(listing.damaged) == 1
    with contextlib.suppress(DamagedFileError):
        header, _ = store.read("calm-teal-heron")
        assert listing.delegations == (header,)


def notices(data, folder):
    found = parse_notices(_text(data))
    assert parse_notices("".join(map(str, found))) == found
    forged = Notice(task_id="a", summary=_text(data))
    assert parse_notices(str(forged)) == [forged]


def words(data, folder):
    text = _text(data)
    assert all(count > 0 for count in requested_limits(text).values())
    for reason, rest in split_prompt(text), split_description(text):
        assert reason in text
        assert rest in text


def _view(path, *options):
    parser = argparse.ArgumentParser()
    view.configure(parser)
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        view.main(parser.parse_args([str(path), *options]))
    assert out.getvalue().replace("\n", "").isprintable()
    return out.getvalue()


def trace(data, folder):
    (path := folder / "t.jsonl").write_bytes(data)
    with contextlib.suppress(TraceError):
        _view(path)
        _view(path, "--html", str(folder / "t.html"))
        printed = _view(path, "--json").partition("\n")[0]
        json.dumps(json.loads(printed), allow_nan=False)


_DELEGATIONS = "delegation/store/plugin", "delegation/store/version-1/project/session"
_NOTICE = Notice(task_id="calm-teal-heron", status="failed", error=" <a> & \x1b", remaining=2)
SAMPLES = {
    toml: [_sample("fuzz/every-table.toml")],
    jsonc: [_sample("policy/config/other-tool.jsonc")],
    agent: [_sample(f"policy/config/agents/{name}.md") for name in ("reviewer", "team/scribe")],
    codex_agent: [_sample("fuzz/codex-agent.toml")],
    opencode_agents: [_sample("fuzz/opencode-agents.jsonc")],
    plan: [_sample("delegation/plan/plan.md")],
    delegation: [_sample(f"{folder}/calm-teal-heron.md") for folder in _DELEGATIONS],
    notices: [f"Before\n{_NOTICE}\nbetween\n{Notice(type='all-complete')}"],
    words: ["Over-limit reason: 12 parallel sub-agents | zwölf Monitore\n\nUse 007 agents\n"],
    trace: [_sample("observe/trace/version-1.jsonl")],
}
