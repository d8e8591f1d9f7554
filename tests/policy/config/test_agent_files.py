from pathlib import Path

import pytest

from nursery_guard._policy.config import agent_folders
from nursery_guard.config import AgentConfig, ConfigError, load_agents

SAMPLES = Path(__file__).with_name("agents")
ALL = "read write shell network"


@pytest.fixture
def agent(tmp_path):
    def agent(front):
        (tmp_path / "a.md").write_text(f"---\n{front}\n---\nBody.", encoding="utf-8")
        (loaded,) = load_agents(tmp_path / "a.md").values()
        return loaded

    return agent


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def test_a_folder_gives_the_agents_of_both_tools():
    assert load_agents(SAMPLES) == {
        "tide-reviewer": AgentConfig(
            "Use this agent after a forecast changes. Examples:\n\n"
            '<example>\nuser: "Check the tables"\n</example>',
            access={"read", "network"},
            instructions="You review tide tables for Zoë.\n\n---\n\nReport each wrong row.",
            max_turns=12,
            delegates=(),
        ),
        "team/scribe": AgentConfig(
            "Writes the harbour's notices.",
            access={"read", "write"},
            model="acme/large",
            instructions="Write plainly.",
            fallback_models=("acme/small", "other/medium"),
            params={"temperature": 0.2, "top_p": 0.9},
            max_turns=30,
        ),
    }
    assert list(load_agents(SAMPLES / "team/scribe.md")) == ["scribe"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_a_file_reads_however_it_was_saved(tmp_path, encoding, end):
    text = "\n" + (SAMPLES / "reviewer.md").read_text("utf-8").replace("---\n", "--- \n", 2)
    (tmp_path / "r.MD").write_bytes(text.replace("\n", end).encode(encoding))
    assert load_agents(tmp_path) == load_agents(SAMPLES / "reviewer.md")


def rules(*triples):
    parts = (f"- {{action: '{a}', resource: '{r}', effect: {e}}}" for a, r, e in triples)
    return "\n".join(["permissions:", *parts])


@pytest.mark.parametrize(
    ("front", "access"),
    [
        ("", ALL),
        ("color: red", ALL),
        ("tools: Read, Bash", "read shell"),
        ("tools: Grep WebSearch", "read network"),
        ("tools: [Glob, MultiEdit]", "read write"),
        ("tools:\n  - Read\n  - Agent(bash, edit)", "read"),
        ("tools: []", ""),
        ("tools:", ""),
        ("tools: TodoWrite", ""),
        ("tools: *", ALL),
        ("tools: ['*']", ALL),
        ("disallowedTools: Write, Edit", "read shell network"),
        ("disallowedTools: [Grep, WebSearch]", ALL),
        ("tools: Read, Bash\ndisallowedTools: Bash", "read"),
        ("permissionMode: plan", "read network"),
        ("tools:\n  write: false\n  edit: false\n  bash: False", "read network"),
        ("tools:\n\tbash: false", "read write network"),
        ("permission:\n\xa0\xa0bash:\xa0deny ", "read write network"),
        ("tools: {read: true}", ALL),
        ("tools: {write: true, edit: false}", ALL),
        ("tools: {'*': false, grep: true}", "read"),
        ("tools: {'web*': false, 'mymcp_*': false}", "read write shell"),
        ('"tools": Read', "read"),
        ("permission: {'ba?h': deny}", "read write network"),
        ("permission: allow", ALL),
        ("permission: deny", ""),
        ("permission: {edit: deny, webfetch: deny}", "read shell"),
        ("permission: {read: deny}", "write shell network"),
        ("permission: {'*': allow, edit: deny}", "read shell network"),
        ("permission: {'*': deny, read: allow}", "read"),
        ("permission: {read: allow, '*': deny}", ""),
        ("permission: {bash: {'git *': allow, '*': deny}}", "read write network"),
        ("tools: {write: true}\npermission: {edit: deny}", "read shell network"),
        (rules(("edit", "*", "deny"), ("shell", "*", "deny")), "read network"),
        (rules(("*", "*", "deny"), ("websearch", "*", "allow")), "network"),
    ],
)
def test_access_comes_from_each_form(agent, caplog, front, access):
    assert agent(front).access == set(access.split())
    assert agent(f"description: not: YAML\n{front}").access == set(access.split())
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("front", "kind"),
    [
        ("tools: Bash(git diff:*, git log)", "shell"),
        ("disallowedTools: Bash(rm *)", "shell"),
        ("permission: {edit: ask}", "write"),
        ("permission: {bash: {'*': deny, 'git diff': allow}}", "shell"),
        (rules(("read", "*.env", "deny")), "read"),
        ("permission: {'*': ask, grep: allow, edit: deny, bash: deny}", "read or network"),
    ],
)
def test_access_with_conditions_is_withheld_with_a_warning(agent, caplog, front, kind):
    assert agent(front).access.isdisjoint(kind.split())
    (warning,) = caplog.messages
    assert f"a.md: the agent gets no {kind} access" in warning


@pytest.mark.parametrize(
    ("front", "description"),
    [
        ("description: Use when: tests fail", "Use when: tests fail"),
        ("description:no space", "no space"),
        ('description: "He said "go" twice"', 'He said "go" twice'),
        ("description: [beta] `Finds` bugs", "[beta] `Finds` bugs"),
        ("description: *Very* careful", "*Very* careful"),
        ("description: First\n<example>\nuser: hello", "First\n<example>\nuser: hello"),
        ("# note\ndescription: no # of rows\nhooks: {{broken", "no"),
        ("{description: 2026-13-45}", "2026-13-45"),
        ("description: !!python/name:os.system ''", ""),
    ],
)
def test_front_matter_is_taken_loosely(agent, front, description):
    assert agent(front).description == description


@pytest.mark.parametrize(
    "front",
    [
        "temperature: '0.5'\nmaxTokens: 100\nreasoningEffort: low\ntop_p: null",
        "options: {temperature: .5, max_tokens: 100, reasoningEffort: low}",
        "request: {body: {temperature: 5e-1, max_tokens: 100, reasoning_effort: low}}",
    ],
)
def test_sampling_settings_become_params(agent, front):
    assert agent(front).params == {"temperature": 0.5, "max_tokens": 100, "reasoning_effort": "low"}


@pytest.mark.parametrize("listed", ["a/b, c/d", "[a/b, c/d#low, haiku]", "[{model: a/b}, c/d]"])
def test_fallback_models_are_read_in_each_form(agent, listed):
    assert agent(f"fallback_models: {listed}").fallback_models == ("a/b", "c/d")


@pytest.mark.parametrize(
    ("written", "model", "warnings"),
    [("inherit", None, 0), ("opus[1m]", None, 1), ("qwen3:8b", "qwen3:8b", 0), ("a/b", "a/b", 0)],
)
def test_only_an_alias_draws_a_warning(agent, caplog, written, model, warnings):
    assert (agent(f"model: {written}").model, len(caplog.messages)) == (model, warnings)


def test_an_alias_draws_one_warning_for_all_its_agents_unless_the_server_knows_it(tmp_path, caplog):
    write(tmp_path, dict.fromkeys(("a.md", "b.md"), "---\nmodel: sonnet\n---"))
    assert load_agents(tmp_path, models={"sonnet"})["a"].model == "sonnet"
    assert load_agents(tmp_path)["a"].model is None
    (warning,) = caplog.messages
    assert 'the model alias "sonnet" of a, b is not known here' in warning


def test_what_is_no_agent_is_skipped(tmp_path, caplog):
    files = dict.fromkeys(("README.md", "._a.md", ".old/a.md", "a.txt"), "Words.")
    write(tmp_path, files | {"off.md": "---\ndisable: true\n---"})
    (tmp_path / "loop").symlink_to(tmp_path)
    assert load_agents(tmp_path) == {}
    assert caplog.messages == [f"{tmp_path}: there is no agent here"]


def test_a_bare_file_an_empty_file_and_a_repeated_name_draw_warnings(tmp_path, caplog):
    write(tmp_path, {"a.md": "---\n---", "b.md": "---\nname: a\n---\nLater.", "c.md": "\n"})
    write(tmp_path, {"d.md": "Only a body."})
    assert load_agents(tmp_path) == {
        "a": AgentConfig(access=set(ALL.split()), instructions="Later.")
    }
    assert [message.removeprefix(f"{tmp_path}/") for message in caplog.messages] == [
        f"b.md: replaces the agent of the same name in {tmp_path / 'a.md'}",
        "c.md: is empty, and is skipped",
        "d.md: does not begin with front matter, and is skipped",
    ]
    assert load_agents(tmp_path / "d.md")["d"].instructions == "Only a body."
    assert caplog.messages[-1].endswith("so the agent has all access")


@pytest.mark.parametrize(
    ("front", "fault"),
    [
        ("permission:\n  *: deny", "permission: each value must be allow, ask, deny"),
        ("permission: {edit: never}", "permission: each value must be"),
        ("x: &no {edit: deny}\npermission: *no", "permission: each value must be"),
        ("permissions: [edit]", "permissions: each rule must have an action"),
        ("tools:\n  bash: false\n   edit: false", "tools: must be a list"),
        (" tools: Read\ndescription: a: b", 'the front matter must be "key: value" lines'),
        ("temperature: 0,5", 'temperature: must be a number, not "0,5"'),
        ("temperature: nan", "temperature: must be a number"),
        ("steps: 0", "steps: must be an integer of at least 1"),
        ("name: [a, b]", "name: must be one line of text"),
        ("a: " + "[" * 1000, "nested more than 50"),
        ("#" * 50_000, "longer than the limit of 50,000 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_what_cannot_be_read_is_refused_by_name(agent, front, fault):
    with pytest.raises(ConfigError) as caught:
        agent(front)
    (line,) = caught.value.faults
    assert "a.md: " in line
    assert fault in line


def test_the_faults_of_all_files_are_listed_at_once(tmp_path):
    write(tmp_path, {"a.md": "---\nname: a", "b.md": "---\nseed: x\n---"})
    (tmp_path / "c.md").symlink_to("nowhere")
    with pytest.raises(ConfigError) as caught:
        load_agents(tmp_path)
    assert [fault.removeprefix(f"{tmp_path}/") for fault in caught.value.faults] == [
        "a.md: the front matter is not closed; end it with a line of ---",
        'b.md: seed: must be a number, not "x"',
        "c.md: cannot be read: No such file or directory",
    ]


def test_a_folder_with_too_many_files_is_refused(monkeypatch):
    monkeypatch.setattr(agent_folders, "MAX_FILES", 1)
    with pytest.raises(ConfigError, match="more than the limit of 1 "):
        load_agents(SAMPLES)
