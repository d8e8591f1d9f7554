"""From an agent's file, or a folder of them, to agents by name."""

import os
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from pathlib import Path

import attrs

from nursery_guard._policy.config.agent_definition import AgentDefinition
from nursery_guard._policy.config.agent_formats import definitions_in, is_agent_file
from nursery_guard._policy.config.faults import ConfigError
from nursery_guard._policy.config.structure import ConfigFindings
from nursery_guard._policy.config.tables import AgentConfig
from nursery_guard._util.logs import logger
from nursery_guard._util.text import one_line, printable

MAX_FILES = 2000
# Such as sonnet, opus[1m], Copilot's "Claude Sonnet 4.5" or opencode's {env:MODEL}.
_ALIAS = re.compile(r"[A-Za-z]+(?:\[\w+\])?|[^ {]*+[ {].*")


def load_agents(
    path: str | os.PathLike[str], *, models: Container[str] = ()
) -> dict[str, AgentConfig]:
    """Read the agents of Claude Code, opencode, Cursor, Gemini CLI, Copilot or Codex.

    An agent is a Markdown file with front matter, a TOML file as in `.codex/agents`, or an entry in
    the `agent` section of an `opencode.json`. Its name is its `name` key, or else its file's path
    below the folder, without the suffix.

    Its instructions are the Markdown's body, `developer_instructions`, or `prompt` or `system`,
    where `{file:PATH}` takes in a `.md` or `.txt` file from that folder or below. `description`,
    `model`, `fallback_models`, `maxTurns` or `steps`, `timeout_mins` and sampling settings such as
    `temperature` are read too. In a list of models, the later ones are fallbacks. Front matter need
    not be valid YAML. Other keys are skipped. So are hidden files, a folder's files without front
    matter, disabled and remote agents, and agents that only a person may start.

    Its `access` comes from `tools`, `disallowedTools`, `permission`, `permissions`,
    `permissionMode`, `readonly`, `sandbox_mode` and `web_search`. It has a kind of access if any
    tool of that kind is allowed by name, or if no main tool is denied. Gemini CLI's and Copilot's
    names for these tools count too.

    | Access | Main tools | Others |
    |---|---|---|
    | `read` | Read | Grep, Glob, List |
    | `write` | Edit, Write | MultiEdit, NotebookEdit, Patch |
    | `shell` | Bash, Shell | PowerShell |
    | `network` | WebFetch | WebSearch |

    A kind of access that depends on `ask`, a `PreToolUse` hook, or a rule for some paths or
    commands is withheld, since that condition cannot be enforced. An unknown key that looks like a
    restriction, a misplaced restriction, or a denial of an unknown tool, leaves no more than
    `read`. An unknown tool gives no access. Each of these logs a warning. A known restriction that
    cannot be read is a fault.

    `Agent(a, b)`, Copilot's `agents` and opencode's `task` permissions set its `delegates`. Their
    patterns match the agents that are read with it or before it. A rule for `*` allows only the
    agents within its own access. If `Agent` or `Task` is denied or left out, it starts nothing.

    A model that is one bare word or has a space, such as `sonnet`, is taken for another tool's
    alias. The agent then has no model, so it runs on the host's. A `#variant` is dropped.

    Args:
        path: A file, or a folder with up to 2,000 such files at any depth. A file may have
            1,000,000 bytes, and its front matter 50,000 characters and 50 levels. A JSON file
            may have 200 agents. An agent may have 1,000 rules of 1,000 characters, of which 100
            may be about starting agents, and so may a JSON file for all its agents.
        models: Aliases that your server does know as models.

    Returns:
        Each agent under its name.

    Raises:
        ConfigError: It lists every fault of every file.

    Example:
        ```python
        config = attrs.evolve(Config(), agents=load_agents(".claude/agents"))
        ```
    """
    agents, found = read_agents(path, models)
    for warning in found.warnings:
        logger.warning("%s", warning)
    return agents


def read_agents(
    path: str | os.PathLike[str],
    models: Container[str],
    earlier: Mapping[str, AgentConfig] | None = None,
) -> tuple[dict[str, AgentConfig], ConfigFindings]:
    """Do as `load_agents` does, but give the warnings and each agent's file as findings.

    The patterns in a rule about starting agents also match the `earlier` agents.
    """
    top, found = Path(path).expanduser(), ConfigFindings()
    agents: dict[str, AgentConfig] = {}
    definitions: dict[str, AgentDefinition] = {}
    for file in _files(top, found):
        in_file = ConfigFindings()
        for name, definition in _agents_in(file, top, in_file):
            if name in agents:
                other_file = found.sources["agents", name]
                in_file.warnings.append(f"replaces the agent of the same name in {other_file}")
            agents[name], definitions[name] = definition.agent(), definition
            found.sources["agents", name] = printable(str(file))
        found.take(in_file, str(file))
    if found.faults:
        raise ConfigError(map(printable, found.faults))
    known = {**(earlier or {}), **agents}
    for name, agent in agents.items():
        within_access = {other: each.access <= agent.access for other, each in known.items()}
        agents[name] = attrs.evolve(agent, delegates=definitions[name].delegates(within_access))
    if not agents:
        found.warnings.append(f"{top}: there is no agent here")
    found.warnings += [f"{top}: {warning}" for warning in _drop_aliases(agents, models)]
    found.warnings = list(map(printable, found.warnings))
    return agents, found


def _files(top: Path, found: ConfigFindings) -> list[Path]:
    if not os.path.isdir(top):
        return [top]

    def unreadable(error: OSError) -> None:
        found.faults.append(f"{error.filename}: cannot be read: {error.strerror}")

    files: list[Path] = []
    seen: set[str] = set()
    for folder, below, names in os.walk(top, onerror=unreadable, followlinks=True):
        seen.add(os.path.realpath(folder))
        below[:] = sorted(
            name
            for name in below
            if not name.startswith(".") and os.path.realpath(Path(folder, name)) not in seen
        )
        visible = (Path(folder, name) for name in names if not name.startswith("."))
        files += (file for file in visible if is_agent_file(file) and not file.is_fifo())
        if len(files) > MAX_FILES:
            found.faults.append(f"{top}: holds more than the limit of {MAX_FILES:,} agent files")
            return []
    return sorted(files)


def _agents_in(
    file: Path, top: Path, found: ConfigFindings
) -> Iterator[tuple[str, AgentDefinition]]:
    """The definitions in a file that are to be used, each with its name."""
    try:
        for default_name, definition in definitions_in(file, top, found):
            if not definition.is_for_models:
                found.warnings.append("is skipped, as it is remote or only a person may start it")
            elif not definition.is_disabled:
                yield definition.name() or default_name, definition
    except ValueError as error:
        found.faults.append(str(error))


def _drop_aliases(agents: dict[str, AgentConfig], models: Container[str]) -> list[str]:
    """Take the aliases out of the agents, and give a warning for each alias."""
    users: defaultdict[str, list[str]] = defaultdict(list)
    for name, agent in agents.items():
        named = filter(None, (agent.model, *agent.fallback_models))
        aliases = {model for model in named if _ALIAS.fullmatch(model) and model not in models}
        for alias in sorted(aliases):
            users[alias].append(name)
        agents[name] = attrs.evolve(
            agent,
            model=None if agent.model in aliases else agent.model,
            fallback_models=tuple(each for each in agent.fallback_models if each not in aliases),
        )
    return [
        f'the model alias "{one_line(alias, 40)}" of {one_line(", ".join(names), 200)} is not '
        "known here, and is left out; an agent without a model runs on --model"
        for alias, names in users.items()
    ]
