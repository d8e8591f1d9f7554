"""From a path to a `Config`, or to every fault in the file."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from types import MappingProxyType
from typing import Any

import attrs

from nursery_guard import Limits
from nursery_guard._policy.config.config import Config
from nursery_guard._policy.config.faults import ConfigError
from nursery_guard._policy.config.foreign import translate
from nursery_guard._policy.config.structure import EMPTY, ConfigFindings, Key, dotted
from nursery_guard._policy.config.syntax import parse_toml
from nursery_guard._policy.config.tables import Tables
from nursery_guard._util.files import read_text
from nursery_guard._util.text import printable
from nursery_guard.quota import Rate

MAX_BYTES = 1_000_000


def load_config(path: str | os.PathLike[str]) -> Config:
    """Read a config file: our own TOML, a `pyproject.toml`, or another tool's JSON or JSONC.

    The suffix decides the format. With another suffix, a file that begins with `{` or a `/`
    comment is JSON. It may be UTF-8, UTF-16 or UTF-32, with any line ends. It may have 1,000,000
    bytes and 50 levels of nesting. TOML, or JSON's `background_task`, may have 30,000 keys, and a
    table's name 10,000 characters. The patterns of `allow` may have 20,000 characters in all.

    Only these keys of a JSON file are read. Those from `maxBackgroundAgents` on are in its section
    `background_task`.

    | Key | Sets |
    |---|---|
    | `subagent_depth`, `experimental.subagent_depth` | `limits.depth`, to the value + 1 |
    | `experimental.subagent_max_depth` | `limits.depth` |
    | `maxSubagents` | `limits.live`; 4 if only `maxMonitors` is given |
    | `maxMonitors` | `limits.monitors`; 3 if only `maxSubagents` is given |
    | `maxBackgroundAgents` | `capacity.total` |
    | `defaultConcurrency` | `capacity.default` |
    | `providerConcurrency` | `capacity.providers`; 0 is unlimited |
    | `modelConcurrency` | `capacity.models`; 0 is unlimited |
    | `maxDepth` | `limits.depth`, to the value + 1 |
    | `maxDescendants` | `limits.live` |
    | `staleTimeoutMs` | `clocks.stale_after`; 180 s if the section lacks it |
    | `messageStalenessTimeoutMs` | `clocks.first_heartbeat`; 1800 s likewise |
    | `syncPollTimeoutMs` | `clocks.task_timeout`; 1800 s likewise |

    Those times are at least 60000. Where two keys set one limit, the smaller wins, and depth is cut
    to 10. Some tools apply a provider's limit to each of its models, but here the models share it.

    Args:
        path: The file. Nothing is searched for.

    Returns:
        The settings. Nothing is printed, so show `Config.warnings` yourself.

    Raises:
        ConfigError: It lists every fault at once. A syntax error is listed alone.

    Example:
        ```python
        config = load_config("nursery-guard.toml")
        async with config.open_session() as root:
            ...
        ```
    """
    tables, found = load_tables(path)
    rates = {name: Rate(**attrs.asdict(rate)) for name, rate in tables.rates.items()}
    return Config(
        limits=Limits(**attrs.asdict(tables.limits)),
        **attrs.asdict(tables.clocks),
        **attrs.asdict(tables.loop),
        models=MappingProxyType(tables.models),
        agents=MappingProxyType(tables.agents),
        prices=MappingProxyType(tables.prices),
        providers=MappingProxyType(tables.providers),
        rates=MappingProxyType(rates),
        workspace_allow=tables.workspace.allow,
        warnings=tuple(found.warnings),
        _capacity=tables.capacity,
        _budget=tables.budget,
        _quota=tables.quota,
    )


def load_tables(path: str | os.PathLike[str]) -> tuple[Tables, ConfigFindings]:
    found, tables = ConfigFindings(), None
    try:
        document, at = _read(Path(path), found)
    except ValueError as error:
        found.faults.append(str(error))
    else:
        tables = found.structure(document, Tables, at)
    name = os.fspath(path)
    if tables is None or found.faults:
        raise ConfigError(printable(f"{name}: {fault}") for fault in found.faults)
    found.warnings.extend(_without_effect(tables))
    found.warnings = [printable(f"{name}: {warning}") for warning in found.warnings]
    return _with_whole_store_path(tables, Path(path)), found


def _without_effect(tables: Tables) -> Iterator[str]:
    for name, agent in tables.agents.items():
        if agent.command or agent.cli:
            keys, reason = ["params", "fallback_models", "max_turns"], "a program has its own loop"
            if agent.delegates is not None:
                at = dotted(("agents", name, "delegates"))
                yield f"{at}: does not bind the subagents that a program starts by itself"
        else:
            keys, reason = ["env"], "only a command or a cli has an environment"
        for key in keys:
            if getattr(agent, key):
                yield f"{dotted(('agents', name, key))}: ignored, as {reason}"


def _with_whole_store_path(tables: Tables, file: Path) -> Tables:
    """Processes that share a file must share its quota, wherever each was started."""
    store = tables.quota.store
    if store is None or "://" in store:
        return tables
    whole = file.absolute().parent / os.path.expanduser(store)
    return attrs.evolve(tables, quota=attrs.evolve(tables.quota, store=str(whole)))


def read_settings_text(path: Path) -> str:
    """A file's text, with newlines for line ends. Raises ValueError with the cause."""
    try:
        text = read_text(path, MAX_BYTES)
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    if "\0" in text:
        raise ValueError("not text (it holds NUL characters); save the file as UTF-8")
    return re.sub(r"\r\n?", "\n", text)


def _read(path: Path, found: ConfigFindings) -> tuple[Any, Key]:
    """The file's settings in our own form, and the key under which the file has them."""
    text = read_settings_text(path)
    suffix = path.suffix.lower()
    if suffix == ".md" and text.lstrip().startswith("---"):
        raise ValueError("this is an agent in Markdown; give it as --agents, or to load_agents")
    if suffix.startswith(".json") or (suffix != ".toml" and text.lstrip().startswith(("{", "/"))):
        return translate(text, found), ()

    document: Any = parse_toml(text)
    at: Key = ()
    tool = document.get("tool")
    if isinstance(tool, dict) and "nursery-guard" in tool:
        document, at = tool["nursery-guard"], ("tool", "nursery-guard")
    elif path.name.lower() == "pyproject.toml":
        raise ValueError("there is no [tool.nursery-guard] table")
    if isinstance(document, dict):
        if all(settings == {} for settings in document.values()):
            found.warnings.append(EMPTY)
        for table, settings in document.items():
            for key in settings if isinstance(settings, dict) else ():
                found.sources[table, key] = dotted((*at, table, key))
    return document, at
