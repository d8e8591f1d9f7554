"""The settings of the coding agents, read from where those programs look for them.

A file that is missing or faulty counts as empty. The program itself will report the fault.
"""

import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pyjson5

from nursery_guard._util.read_only import options_in

Table = dict[str, Any]
Text = TypeVar("Text", bound=str | bytes)

OPENCODE_CONTENT = "OPENCODE_CONFIG_CONTENT"
"""The variable whose JSON opencode lays over its files."""
_OPENAI = "https://api.openai.com/v1"
_CHATGPT = "https://chatgpt.com/backend-api/codex"


def values_of(args: Sequence[str], *options: str) -> list[str]:
    return [value for option, value in options_in(args) if option in options and value]


def is_on(environment: Mapping[str, str], name: str) -> bool:
    return environment.get(name, "").strip().lower() in ("1", "true", "yes", "on")


def read_json(file: Path) -> Table:
    return parse_table(json.loads, _read(file))


def codex_settings(args: Sequence[str]) -> Table:
    """The user's own, with the profile and the overrides that `args` give."""
    home = _codex_home()
    own = [] if "--ignore-user-config" in args else [home / "config.toml"]
    profiles = [home / f"{name}.config.toml" for name in values_of(args, "-p", "--profile")]
    files = [Path("/etc/codex/config.toml"), *own, *profiles]
    layers = [parse_table(tomllib.loads, _read(file)) for file in files]
    for override in values_of(args, "-c", "--config"):
        key, _, value = override.partition("=")  # Codex takes what is not TOML as a string
        layers.append(
            parse_table(tomllib.loads, override) or parse_table(tomllib.loads, f"{key}='{value}'")
        )
    return merged(layers)


def codex_upstream(args: Sequence[str], environment: Mapping[str, str]) -> tuple[str, str] | None:
    """The key that sets its provider's address, and that address. None if either is unknown."""
    settings = codex_settings(args)
    id = str(settings.get("model_provider", "openai"))
    provider = table_at(settings, "model_providers", id)
    if "--oss" in args or "." in id or id == "amazon-bedrock":
        return None
    if id != "openai":
        url = provider.get("base_url")
        return (f"model_providers.{id}.base_url", str(url)) if url else None
    if url := settings.get("openai_base_url"):
        return "openai_base_url", str(url)

    # The address depends on the kind of sign-in.
    if environment.get("CODEX_API_KEY") and {"exec", "e"} & set(args):
        return "openai_base_url", _OPENAI
    store = settings.get("cli_auth_credentials_store", "file")
    if store != "file" or "chatgpt_base_url" in settings:
        return None
    sign_in = read_json(_codex_home() / "auth.json")
    has_plan = sign_in.get("tokens") and sign_in.get("auth_mode") != "apikey"
    if has_plan or environment.get("CODEX_ACCESS_TOKEN"):
        return "openai_base_url", _CHATGPT
    return ("openai_base_url", _OPENAI) if sign_in.get("OPENAI_API_KEY") else None


def codex_project_settings(args: Sequence[str], folder: Path) -> Table:
    folder = folder.joinpath(*values_of(args, "-C", "--cd")[:1]).resolve()
    files = [each / ".codex/config.toml" for each in _down_to(folder)]
    return merged(parse_table(tomllib.loads, _read(file)) for file in files)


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
    return merged(parse_table(pyjson5.decode, text) for text in texts)


def opencode_content(environment: Mapping[str, str]) -> Table:
    """The settings in `OPENCODE_CONTENT`, to be added to. A fault in them would then be hidden."""
    try:
        return dict(pyjson5.decode(environment.get(OPENCODE_CONTENT) or "{}"))
    except (pyjson5.Json5Exception, TypeError, ValueError):
        raise ValueError(f"{OPENCODE_CONTENT} must hold a JSON object") from None


def opencode_catalog() -> list[str]:
    """The providers' addresses in opencode's copy of its list of models."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return re.findall(r'"api":\s*"([^"]+)"', _read(cache / "opencode/models.json"))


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


def _codex_home() -> Path:
    return Path(os.environ.get("CODEX_HOME") or os.path.expanduser("~/.codex"))


def _down_to(folder: Path) -> list[Path]:
    return [*reversed(folder.parents), folder]


def _read(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig", errors="replace") if file.is_file() else ""
    except OSError:
        return ""


def parse_table(parser: Callable[[Text], object], text: Text) -> Table:
    """Empty if the text is faulty, or holds anything but a table."""
    try:
        table = parser(text)
    except (ValueError, RecursionError, OverflowError, pyjson5.Json5Exception):
        return {}
    return table if isinstance(table, dict) else {}
