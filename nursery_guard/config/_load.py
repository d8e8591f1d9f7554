"""From a path to a `Config`, or to every fault in the file."""

import os
import re
from pathlib import Path
from types import MappingProxyType
from typing import Any

import attrs

from nursery_guard import Limits
from nursery_guard._util.files import read_text
from nursery_guard._util.text import printable
from nursery_guard.config._config import Config
from nursery_guard.config._error import ConfigError
from nursery_guard.config._foreign import translate
from nursery_guard.config._structure import Findings, Key, dotted
from nursery_guard.config._syntax import parse_toml
from nursery_guard.config._tables import Tables

MAX_BYTES = 1_000_000


def load_config(path: str | os.PathLike[str]) -> Config:
    """Read a TOML, JSON or JSONC file. Raises `ConfigError`, listing every fault at once."""
    tables, found = load_tables(path)
    return Config(
        limits=Limits(**attrs.asdict(tables.limits)),
        **attrs.asdict(tables.clocks),
        **attrs.asdict(tables.loop),
        models=MappingProxyType(tables.models),
        agents=MappingProxyType(tables.agents),
        prices=MappingProxyType(tables.prices),
        providers=MappingProxyType(tables.providers),
        warnings=tuple(found.warnings),
        _capacity=tables.capacity,
        _budget=tables.budget,
    )


def load_tables(path: str | os.PathLike[str]) -> tuple[Tables, Findings]:
    found, tables = Findings(), None
    try:
        document, at = _read(Path(path), found)
    except OSError as error:
        found.faults.append(f"cannot be read: {error.strerror}")
    except ValueError as error:
        found.faults.append(str(error))
    else:
        tables = found.structure(document, Tables, at)
    name = os.fspath(path)
    if tables is None or found.faults:
        raise ConfigError(printable(f"{name}: {fault}") for fault in found.faults)
    found.warnings = [printable(f"{name}: {warning}") for warning in found.warnings]
    return tables, found


def _read(path: Path, found: Findings) -> tuple[Any, Key]:
    """The file's settings in our own form, and the key under which the file has them."""
    text = re.sub(r"\r\n?", "\n", read_text(path, MAX_BYTES))
    if "\0" in text:
        raise ValueError("not text (it holds NUL characters); save the file as UTF-8")
    suffix = path.suffix.lower()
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
        for table, settings in document.items():
            for key in settings if isinstance(settings, dict) else ():
                found.sources[table, key] = dotted((*at, table, key))
    return document, at
