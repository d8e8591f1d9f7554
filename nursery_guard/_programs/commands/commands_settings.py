"""The settings of Codex and opencode, read from where those programs look for them.

A file that is missing or faulty counts as empty. The program itself will report the fault.
"""

import os
import tomllib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import pyjson5

from nursery_guard._util.read_only import options_in

Table = dict[str, Any]

OPENCODE_CONTENT = "OPENCODE_CONFIG_CONTENT"
"""The variable whose JSON opencode lays over its files."""


def values_of(args: Sequence[str], *options: str) -> list[str]:
    return [value for option, value in options_in(args) if option in options and value]


def codex_settings(args: Sequence[str]) -> Table:
    """The user's own, with the profile and the overrides that `args` give."""
    home = Path(os.environ.get("CODEX_HOME") or os.path.expanduser("~/.codex"))
    profiles = [home / f"{name}.config.toml" for name in values_of(args, "-p", "--profile")]
    files = [Path("/etc/codex/config.toml"), home / "config.toml", *profiles]
    layers = [_parse(tomllib.loads, _read(file)) for file in files]
    for override in values_of(args, "-c", "--config"):
        key, _, value = override.partition("=")  # Codex takes what is not TOML as a string
        layers.append(_parse(tomllib.loads, override) or _parse(tomllib.loads, f"{key}='{value}'"))
    return merged(layers)


def codex_project_settings(args: Sequence[str], folder: Path) -> Table:
    folder = folder.joinpath(*values_of(args, "-C", "--cd")[:1]).resolve()
    files = [each / ".codex/config.toml" for each in _down_to(folder)]
    return merged(_parse(tomllib.loads, _read(file)) for file in files)


def opencode_settings(args: Sequence[str], folder: Path) -> Table:
    def files_in(*folders: Path) -> list[Path]:
        return [each / name for each in folders for name in ("opencode.json", "opencode.jsonc")]

    def named_by(variable: str) -> list[Path]:
        return [folder / os.environ[variable]] if os.environ.get(variable) else []

    home = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "opencode")
    project = _down_to(folder.joinpath(*values_of(args, "--dir")[:1]).resolve())
    files = [home / "config.json", *files_in(home), *named_by("OPENCODE_CONFIG")]
    files += files_in(*project, *(each / ".opencode" for each in project))
    files += files_in(*named_by("OPENCODE_CONFIG_DIR"))
    texts = [*map(_read, files), os.environ.get(OPENCODE_CONTENT, "")]
    return merged(_parse(pyjson5.decode, text) for text in texts)


def table_at(table: Table, *keys: object) -> Table:
    for key in keys:
        inner = table.get(str(key))
        table = inner if isinstance(inner, dict) else {}
    return table


def merged(layers: Iterable[Table]) -> Table:
    """A later layer wins, key by key and at every depth."""
    whole: Table = {}
    for layer in layers:
        for key, value in layer.items():
            whole[key] = merged([table_at(whole, key), value]) if isinstance(value, dict) else value
    return whole


def _down_to(folder: Path) -> list[Path]:
    return [*reversed(folder.parents), folder]


def _read(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig", errors="replace") if file.is_file() else ""
    except OSError:
        return ""


def _parse(parser: Callable[[str], object], text: str) -> Table:
    try:
        table = parser(text)
    except (ValueError, RecursionError, OverflowError, pyjson5.Json5Exception):
        return {}
    return table if isinstance(table, dict) else {}
