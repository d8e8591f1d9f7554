"""From a Markdown file, or a folder of them, to agents by name."""

import os
import re
from collections import defaultdict
from collections.abc import Container, Iterator
from pathlib import Path

import attrs

from nursery_guard._util.logs import logger
from nursery_guard._util.text import one_line, printable
from nursery_guard.config._agent_file import AgentFile
from nursery_guard.config._error import ConfigError
from nursery_guard.config._load import read_settings_text
from nursery_guard.config._named_tables import AgentConfig
from nursery_guard.config._structure import ConfigFindings

MAX_FILES = 2000
_ALIAS = re.compile(r"[A-Za-z]+(?:\[\w+\])?")  # such as sonnet or opus[1m]


def load_agents(
    path: str | os.PathLike[str], *, models: Container[str] = ()
) -> dict[str, AgentConfig]:
    """Read agents from Markdown, as in `.claude/agents` or `.opencode/agents`.

    An agent's name is its `name` key, or else its file's path below the folder, without `.md`.
    The body is its instructions. Its access comes from `tools`, `disallowedTools`, `permission`,
    `permissions` and `permissionMode: plan`, and without those it has all access. A kind of
    access that depends on `ask`, or on a rule for some paths or commands, is withheld with a
    warning. Unknown keys, disabled agents, hidden files and a folder's README are skipped.
    Warnings are logged.

    A model that is one bare word, such as `sonnet`, is taken for another tool's alias. The agent
    then has no model, so it runs on the host's.

    Args:
        path: A file, or a folder with up to 2,000 `.md` files at any depth. A file may have
            1,000,000 bytes, and its front matter 50,000 characters and 50 levels.
        models: Bare words that your server does know as models.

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
    path: str | os.PathLike[str], models: Container[str]
) -> tuple[dict[str, AgentConfig], ConfigFindings]:
    """Do as `load_agents` does, but give the warnings and each agent's file as findings."""
    top, found = Path(path).expanduser(), ConfigFindings()
    agents: dict[str, AgentConfig] = {}
    for file in _files(top, found):
        in_file = ConfigFindings()
        for name, agent in _read_file(file, top, in_file):
            if name in agents:
                earlier = found.sources["agents", name]
                in_file.warnings.append(f"replaces the agent of the same name in {earlier}")
            agents[name], found.sources["agents", name] = agent, printable(str(file))
        found.faults += [f"{file}: {fault}" for fault in in_file.faults]
        found.warnings += [f"{file}: {warning}" for warning in in_file.warnings]
    if found.faults:
        raise ConfigError(map(printable, found.faults))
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
        files += (file for file in visible if file.suffix.lower() == ".md" and not file.is_fifo())
        if len(files) > MAX_FILES:
            found.faults.append(f"{top}: holds more than the limit of {MAX_FILES:,} .md files")
            return []
    return sorted(files)


def _read_file(file: Path, top: Path, found: ConfigFindings) -> Iterator[tuple[str, AgentConfig]]:
    """The file's agent, if it has one."""
    from nursery_guard.config._front_matter import split_front_matter  # PyYAML is slow to import

    try:
        keys, body = split_front_matter(read_settings_text(file))
    except ValueError as error:
        found.faults.append(str(error))
        return
    if keys is None:
        if not body.strip():
            found.warnings.append("is empty, and is skipped")
            return
        if file != top and (file.stem.isupper() or file.stem.lower() == "readme"):
            return
        found.warnings.append("does not begin with front matter, so the agent has all access")
    content = AgentFile(keys or {}, body, found)
    if not content.is_disabled:
        by_path = file.stem if file == top else file.relative_to(top).with_suffix("").as_posix()
        yield content.name() or by_path, content.agent()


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
