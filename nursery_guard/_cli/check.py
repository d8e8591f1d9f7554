"""Check a config file, and show each setting in force and where it came from."""

import argparse
import math
from collections.abc import Iterator

import attrs

from nursery_guard._cli.common import warn
from nursery_guard.config._load import load_tables
from nursery_guard.config._structure import Key, dotted
from nursery_guard.config._tables import Tables


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a TOML, JSON or JSONC config file")


def main(args: argparse.Namespace) -> int:
    tables, found = load_tables(args.file)
    warn(found.warnings)
    rows = [("Setting", "Value", "From")]
    for key, value in _settings(tables):
        rows.append((dotted(key), value, found.sources.get(key[:2], "default")))
    names, values = (max(len(row[column]) for row in rows) for column in (0, 1))
    for name, value, source in rows:
        print(f"{name:<{names}}  {value:<{values}}  {source}")
    return 0


def _settings(tables: Tables) -> Iterator[tuple[Key, str]]:
    for table in ("limits", "capacity", "clocks", "budget", "loop"):
        for name, value in attrs.asdict(getattr(tables, table)).items():
            if isinstance(value, dict):
                yield from (((table, name, pool), _shown(limit)) for pool, limit in value.items())
            elif name == "first_heartbeat" and value is None:
                yield (table, name), "as stale_after"
            else:
                yield (table, name), _shown(value, " s" if table == "clocks" else "")
    for name, agent in tables.agents.items():
        yield ("agents", name), ", ".join(sorted(agent.access)) or "no access"
    for name, price in tables.prices.items():
        yield ("prices", name), f"${_shown(price.input)} in, ${_shown(price.output)} out"
    for name in tables.providers:  # without values, in case a key was pasted into one
        yield ("providers", name), "set"


def _shown(value: float | None, unit: str = "") -> str:
    if value is None or value == math.inf:
        return "unlimited"
    return str(value).lower().removesuffix(".0") + unit
