import json

import pytest

from nursery_guard.config import AgentConfig, ConfigError, load_agents

ALL = {"read", "write", "shell", "network"}
TEAM = {
    "writer.md": "---\ntools: Read, Edit\n---",
    "review-a.md": "---\ntools: Read\n---",
    "review-b.md": "---\ntools: Read\n---",
}


@pytest.fixture
def load(tmp_path):
    def load(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text if isinstance(text, str) else json.dumps(text))
        return load_agents(tmp_path)

    return load


def markdown(front):
    return {"a.md": f"---\n{front}\n---\nBody."}


@pytest.mark.parametrize(
    ("front", "access"),
    [
        ("readonly: true", "read network"),
        ("readonly: False", "read write shell network"),
        ("read_only: yes\ntools: Read, Edit", "read"),
        ("tools: [read_file, replace, run_shell_command]", "read write shell"),
        ("tools: [grep_search, google_web_search, write_todos]", "read network"),
        ("tools: ['search/codebase', 'edit/editFiles', 'web/fetch']", "read write network"),
        ("tools: [read, execute, todo]", "read shell"),
        ("tools: ['execute/runInTerminal']", "shell"),
        ("tools: ['runCommands/terminalLastCommand', usages]", "read"),
        ("disallowedTools: write_file, run_shell_command", "read network"),
        ("disallowedTools: mcp__mail__send, Skill, TaskStop", "read write shell network"),
        ("allowed-tools: Read", "read"),
        ("disallowed_tools: Bash", "read write network"),
        ("Tools: Read", "read"),
        ("permissionMode: Plan", "read network"),
        ("permission: {external_directory: deny}", "read write shell network"),
        ("mcp-servers: {a: {tools: ['*']}}\ntools: Read", "read"),
    ],
)
def test_each_programs_restrictions_are_read(load, caplog, front, access):
    assert load(markdown(front))["a"].access == set(access.split())
    assert load(markdown(f"description: not: YAML\n{front}"))["a"].access == set(access.split())
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("front", "named"),
    [
        ("excludeTools: [Bash]", "excludeTools"),
        ("sandbox: strict", "sandbox"),
        ("permision: {edit: deny}", "permision"),
        ("permission:\nbash: deny", "bash"),
        ("permission: {bsah: deny}", "bsah"),
        ("disallowedTools: RunAnything", "runanything"),
        ("isReadOnly: true", "isReadOnly"),
        ("mode: read-only", "mode"),
        ("Write: False", "Write"),
        ("network: no", "network"),
        ("options: {permission: {edit: deny}}", "options.permission"),
        ("description: a\n  tools: Read", "tools (not written as a key)"),
        ("description: a\ntools = Read", "tools (not written as a key)"),
        ("description: a\n- read_only: true", "read_only (not written as a key)"),
        ("description: a: b\nallowed tools: Read", "allowed tools (not written as a key)"),
        ("description: a\n---\nmore\ntools: Read", "tools (not written as a key)"),
    ],
)
def test_a_restriction_that_is_not_understood_leaves_only_reading(load, caplog, front, named):
    assert load(markdown(front))["a"].access == {"read"}
    (warning,) = caplog.messages
    assert warning.endswith(f"not understood here: {named}")


@pytest.mark.parametrize(
    "text", ["# Title\n---\ntools: Read\n---", "tools: Read\n---", "+++\ntools = ['Read']\n+++"]
)
def test_front_matter_that_is_not_found_does_not_give_all_access(tmp_path, caplog, text):
    (tmp_path / "a.md").write_text(text)
    assert load_agents(tmp_path / "a.md")["a"].access == {"read"}
    assert "none of its keys is read" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "---\ndescription: |\n  tools: a saw\n---\n",
        "---\nname: a\n---\nTools: a saw\n",
        "---\nname: a\n---\nWrite this:\n```yaml\npermissions: {}\n```\n---\n",
    ],
)
def test_prose_about_tools_is_no_restriction(load, text):
    assert load({"a.md": text})["a"].access == ALL


@pytest.mark.parametrize("tool", ["look_around", "mcp__files__read", "mcp_*", "web search/*"])
def test_an_unknown_tool_gives_no_access_and_is_named(load, caplog, tool):
    assert load(markdown(f"tools: ['{tool}', TodoWrite]"))["a"].access == set()
    (warning,) = caplog.messages
    assert warning.endswith(f"give no access: {tool}")


def test_a_hook_that_guards_a_tool_withholds_it(load, caplog):
    front = "tools: Read, Bash\nhooks:\n  PreToolUse:\n    - matcher: Bash|Edit\n"
    assert load(markdown(front))["a"].access == {"read"}
    assert "gets no shell access" in caplog.text


@pytest.mark.parametrize(
    ("front", "delegates"),
    [
        ("", None),
        ("tools: Read, Agent", None),
        ("tools: [read, agent]\nagents: ['*']", None),
        ("permission: {task: allow}", None),
        ("tools: Read", ()),
        ("tools: {task: false}", ()),
        ("disallowedTools: Task", ()),
        ("permission: {task: deny}", ()),
        ("permission: {task: ask}", ()),
        ("permission: {'*': deny, read: allow}", ()),
        ("permissions: [{action: subagent, resource: '*', effect: deny}]", ()),
        ("agents: []", ()),
        ("tools: [read]\nagents: [writer]", ()),
        ("tools: [read, agent]\nagents: [writer]", ("writer",)),
        ("tools: Read, Agent(writer, Elsewhere)", ("writer", "Elsewhere")),
        ("tools: Task(writer), Task(review-a)\ndisallowedTools: Agent(writer)", ("review-a",)),
        ("permission: {edit: deny, task: {'*': deny, writer: allow}}", ("writer",)),
        ("permission: {task: {'*': deny, 'review-*': allow, '*-b': ask}}", ("review-a",)),
        ("disallowedTools: Agent(review-a)", ("a", "review-b", "writer")),
        # To deny one agent must not give the right to start a writer.
        ("readonly: true\ndisallowedTools: Agent(review-a)", ("a", "review-b")),
    ],
)
def test_the_right_to_delegate_is_read_from_each_form(load, front, delegates):
    assert load(TEAM | markdown(front))["a"].delegates == delegates


def test_a_copilot_agent_has_its_files_name_and_a_list_of_models(load, caplog):
    agents = load({"plan.agent.md": "---\nmodel: [a/b, 'Big Model 4 (copilot)', c/d]\n---"})
    assert (agents["plan"].model, agents["plan"].fallback_models) == ("a/b", ("c/d",))
    assert 'alias "Big Model 4 (copilot)"' in caplog.text


@pytest.mark.parametrize("front", ["disable-model-invocation: true", "kind: remote"])
def test_an_agent_that_no_model_here_may_start_is_skipped(load, caplog, front):
    assert load(markdown(front)) == {}
    assert "a.md: is skipped" in caplog.text


def test_geminis_time_limit_holds(load):
    assert load(markdown("timeout_mins: 2"))["a"].timeout == 120


@pytest.mark.parametrize(
    "description",
    [
        "Use it. Examples:\n\n<example>\nuser: fix it\nname: x\ntools: Bash\n</example>",
        "Use it when: asked\nContext: a page\nuser: fix it\nassistant: I will",
        "The first line\nand the second",
    ],
)
def test_a_description_over_several_lines_is_whole_and_hides_no_key(load, description):
    agent = load(markdown(f"description: {description}\ncolor: red\ntools: Read"))["a"]
    assert (agent.description, agent.access) == (description, {"read"})


def test_a_codex_agent_is_read(load, caplog):
    text = """
        name = "critic"
        description = "Finds faults"
        developer_instructions = "Be brief."
        model = "gpt-6"
        model_reasoning_effort = "high"
        sandbox_mode = "read-only"
        features.multi_agent = false
        mcp_servers.docs.url = "https://example.org"
    """
    assert load({"c.toml": text, "other.toml": "x = 1"}) == {
        "critic": AgentConfig(
            "Finds faults",
            {"read"},
            "gpt-6",
            instructions="Be brief.",
            params={"reasoning_effort": "high"},
            delegates=(),
        )
    }
    (warning,) = caplog.messages
    assert "other.toml: has no developer_instructions" in warning


@pytest.mark.parametrize(
    ("lines", "access"),
    [
        ("", "read write shell network"),
        ('sandbox_mode = "workspace-write"', "read write shell"),
        ('sandbox_mode = "read-only"\nweb_search = "live"', "read network"),
        ('web_search = "disabled"\nfeatures.shell_tool = false', "read write"),
        ('approval_policy = "untrusted"', "read network"),
        ('default_permissions = "careful"', "read"),
    ],
)
def test_a_codex_agents_settings_decide_its_access(load, lines, access):
    agents = load({"c.toml": f'developer_instructions = "Go."\n{lines}'})
    assert agents["c"].access == set(access.split())


def test_opencodes_agents_are_read_with_the_rules_for_all_of_them(load):
    agents = {
        "lead": {
            "description": "Plans",
            "prompt": "{file:./prompts/lead.txt} Be brief.",
            "temperature": 0.1,
            "tools": {"write": False, "edit": False},
            "permission": {"task": {"*": "deny", "coder": "allow"}},
        },
        "coder": {"permission": {"bash": "allow"}, "steps": 5},
        "plan": {"model": "a/b"},
        "title": {"model": "a/b"},
        "old": {"disable": True},
    }
    document = {"permission": {"bash": "deny"}, "agent": agents}
    assert load({"opencode.json": document, "prompts/lead.txt": "Lead.\n"}) == {
        "lead": AgentConfig(
            "Plans",
            {"read", "network"},
            instructions="Lead. Be brief.",
            params={"temperature": 0.1},
            delegates=("coder",),
        ),
        "coder": AgentConfig(access=ALL, max_turns=5),
        "plan": AgentConfig(access={"read", "network"}, model="a/b"),
    }


def test_the_second_version_of_opencodes_section_is_read(load):
    rules = [{"action": "shell", "resource": "*", "effect": "deny"}]
    agents = load({"opencode.jsonc": {"agents": {"a": {"system": "Go.", "permissions": rules}}}})
    assert agents == {"a": AgentConfig(access=ALL - {"shell"}, instructions="Go.")}


@pytest.mark.parametrize("path", [".env", "../notes.md", "link.md"])
def test_a_prompt_cannot_take_in_a_secret_or_a_file_from_elsewhere(load, tmp_path, path):
    load({"notes.md": "Private.", "project/.env": "KEY=1"})
    (tmp_path / "project/link.md").symlink_to(".env")
    with pytest.raises(ConfigError, match=r"agent\.a: prompt: .* must be a \.md or \.txt file"):
        load({"project/opencode.json": {"agent": {"a": {"prompt": f"{{file:{path}}}"}}}})


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        (markdown("readonly: mostly"), "readonly: must be one of true, false"),
        (markdown("permissionMode: careful"), "permissionMode: must be one of"),
        (markdown("disallowedTools: Bash\ndisallowedTools: Edit"), "is written more than once"),
        (markdown("agents: {a: b}"), "agents: must be one line"),
        ({"c.toml": 'description = "a"\nsandbox_mode = "tight"'}, "sandbox_mode: must be one of"),
        ({"opencode.json": {"agent": {"a": {"steps": 0}}}}, "agent.a: steps: must be"),
        ({"opencode.json": {"agent": {"a": 1}}}, "agent.a: must be an object"),
        ({"opencode.json": {"agent": {n: {} for n in range(201)}}}, "at most 200 agents"),
        (markdown("tools: " + "Read " * 1001), "limit of 1,000 rules about tools"),
        (markdown(f"tools: Agent({'a,' * 101})"), "or 100 about starting agents"),
        (markdown("tools: " + "a*" * 501), "longer than the limit of 1,000 characters"),
    ],
)
def test_what_cannot_be_read_is_a_fault(load, files, fault):
    with pytest.raises(ConfigError, match=fault):
        load(files)
