"""Check a config file and agents, and show each setting in force and where it came from."""

import argparse
import math
import os
from collections.abc import Iterator, Mapping

import attrs

from nursery_guard._app.cli.common import UsageError, add_agents_option, agents_from, warn
from nursery_guard._metering import look_up
from nursery_guard._policy.config import (
    ConfigFindings,
    Key,
    Tables,
    dotted,
    load_tables,
    without_secrets,
)
from nursery_guard._util.keys import Keys, is_secret
from nursery_guard._util.models import provider_of
from nursery_guard._util.text import one_line, printable
from nursery_guard.config import AgentConfig, Price

_Rows = Iterator[tuple[Key, str]]
_MOST_LOOKED_UP = 1000


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE", help="a TOML, JSON or JSONC config file")
    add_agents_option(parser)


def main(args: argparse.Namespace) -> int:
    if args.file is None and not args.agents:
        raise UsageError("there is nothing to check: give a config file, or --agents")
    tables, found = (Tables(), ConfigFindings()) if args.file is None else load_tables(args.file)
    # Naming a variable as a key's hides its value in all later output.
    Keys(filter(None, (each.api_key_env for each in tables.providers.values())))
    warn(found.warnings)
    agents, agent_files = agents_from(args, tables)
    sources = found.sources | agent_files
    rows = [("Setting", "Value", "From")]
    tables = attrs.evolve(tables, agents=dict(agents))
    for key, value in _settings(tables):
        rows.append((dotted(key), value, sources.get(key[:2], "default")))
    rows += _other_prices(tables)
    names, values = (max(len(row[column]) for row in rows) for column in (0, 1))
    lines = (f"{name:<{names}}  {value:<{values}}  {source}" for name, value, source in rows)
    print(without_secrets("\n".join(lines)))
    return 0


def _settings(tables: Tables) -> _Rows:
    """Text that a key may have been pasted into is never shown."""
    for table in ("limits", "capacity", "clocks", "budget", "loop"):
        for name, value in attrs.asdict(getattr(tables, table)).items():
            if isinstance(value, dict):
                yield from (((table, name, pool), _shown(limit)) for pool, limit in value.items())
            elif name == "first_heartbeat" and value is None:
                yield (table, name), "as stale_after"
            else:
                yield (table, name), _shown(value, " s" if table == "clocks" else "")
    yield from _quota(tables)
    if tables.workspace.allow:
        yield ("workspace", "allow"), _short(", ".join(tables.workspace.allow))
    for name, agent in tables.agents.items():
        yield from _agent(("agents", name), agent)
    for name, model in tables.models.items():
        yield ("models", name, "context"), str(model.context or "not known")
        yield from _params(("models", name), model.params)
    for name, price in tables.prices.items():
        yield ("prices", name), _price(price)
    for name in tables.providers:
        yield ("providers", name), "set"


def _other_prices(tables: Tables) -> Iterator[tuple[str, str, str]]:
    """A row for each model that the config names, and that has no `[prices]` table by that name."""
    models = [*tables.models]
    for agent in tables.agents.values():
        models += filter(None, [agent.model, *agent.fallback_models])
    unpriced = [model for model in dict.fromkeys(models) if model not in tables.prices]
    for model in unpriced[:_MOST_LOOKED_UP]:
        provider = tables.providers.get(provider_of(model))
        url = None if provider is None else provider.base_url
        tariff = look_up(model, url, tables.prices, tables.providers).tariff
        name = dotted(("prices", model))
        if tariff is None:
            yield name, "not known", "its server, if that reports costs"
        else:
            yield name, _price(tariff.at(0, {})), tariff.source
    if len(unpriced) > _MOST_LOOKED_UP:
        yield "prices", f"{len(unpriced) - _MOST_LOOKED_UP:,} more models", "not looked up"


def _quota(tables: Tables) -> _Rows:
    quota = tables.quota
    scheme, is_url, _ = (quota.store or "").partition("://")
    store = f"a {scheme}:// URL" if is_url else printable(quota.store or "this process")
    yield ("quota", "store"), store
    yield ("quota", "name"), _short(quota.name)
    yield ("quota", "usd"), _shown(quota.usd)
    yield ("quota", "lease"), _shown(quota.lease, " s")
    for name, rate in tables.rates.items():
        for key, value in attrs.asdict(rate).items():
            yield ("rates", name, key), _shown(value, " s" if key == "burst" else "")


def _agent(at: Key, agent: AgentConfig) -> _Rows:
    yield at, ", ".join(sorted(agent.access)) or "no access"
    settings = {
        "model": agent.model,
        "fallback_models": ", ".join(agent.fallback_models),
        "cli": agent.cli,
        "command": agent.command and "set",
        "args": agent.args and "set",
        "env": ", ".join(name if name in os.environ else "(not set)" for name in agent.env),
        "delegates": agent.delegates is not None and (", ".join(agent.delegates) or "none"),
        "max_turns": agent.max_turns,
        "timeout": agent.timeout and _shown(agent.timeout, " s"),
    }
    yield from (((*at, name), _short(str(text))) for name, text in settings.items() if text)
    budget = agent.budget()
    if budget is not None:
        for name in ("usd", "tokens", "hard"):
            yield (*at, "budget", name), _shown(getattr(budget, name))
    yield from _params(at, agent.params)


def _params(at: Key, params: Mapping[str, object]) -> _Rows:
    for name, value in params.items():
        if isinstance(value, int | float) and not is_secret(name, str(value)):
            yield (*at, "params", name), _shown(value)
        else:
            yield (*at, "params", name), "set"


def _short(text: str) -> str:
    return one_line(without_secrets(text), 60)  # a secret that was cut would not be found


def _price(price: Price) -> str:
    for_cache = {"cached": price.cached_input, "written to the cache": price.cache_write}
    given = [f"${_shown(usd)} {what}" for what, usd in for_cache.items() if usd is not None]
    cached = f" ({', '.join(given)})" if given else ""
    return f"${_shown(price.input)} in{cached}, ${_shown(price.output)} out"


def _shown(value: float | None, unit: str = "") -> str:
    if value is None or value == math.inf:
        return "unlimited"
    return str(value).lower().removesuffix(".0") + unit
