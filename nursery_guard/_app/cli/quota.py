"""Show the use, holders and waiters of the quotas in a store."""

import argparse
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import trio

from nursery_guard._app.cli.common import UsageError
from nursery_guard._policy.quota import (
    FORMAT,
    PER_USD,
    ProcessUsage,
    QuotaState,
    live_processes,
    store_at,
)
from nursery_guard._util.amounts import exact_dollars
from nursery_guard._util.keys import Keys
from nursery_guard._util.text import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "store", metavar="STORE", help="an SQLite file, or a valkey:// or redis:// URL"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(args: argparse.Namespace) -> int:
    try:
        store = store_at(args.store)
    except ValueError as error:
        raise UsageError(str(error)) from None
    states = trio.run(store.read)
    quotas = {name: _report(states[name]) for name in sorted(states)}
    hide = Keys().hide
    if args.json:
        print(hide(json.dumps({"format": FORMAT, "quotas": quotas}, indent=2)))
        return 0
    if not quotas:
        print(f"There is no quota in {printable(hide(store.label))}.")
    for name, report in quotas.items():
        for line in _lines(name, report):
            print(printable(hide(line)))
    return 0


def _report(state: QuotaState) -> dict[str, Any]:
    standings = [process["standing"] for process in live_processes(state).values()]
    cap, rates = state["settings"].get("cap"), state["settings"]["rates"]
    busy = {line for each in standings for line in (*each["held"], *each["queued"])}
    return {
        "usd": None if cap is None else cap / PER_USD,
        "spent": max(state["spent"], state["least_spent"]) / PER_USD,
        "held": sum(standing["held_usd"] for standing in standings) / PER_USD,
        "paused": {provider: ends - state["clock"] for provider, ends in state["pauses"].items()},
        "processes": sorted(standing["label"] for standing in standings),
        "rates": {line: _rate_report(state, line, standings) for line in sorted({*rates, *busy})},
    }


def _rate_report(state: QuotaState, line: str, standings: list[ProcessUsage]) -> dict[str, Any]:
    holders, waiters = Counter[str](), Counter[str]()
    for standing in standings:
        holders[standing["label"]] += standing["held"].get(line, 0)
        waiters[standing["label"]] += standing["queued"].get(line, 0)
    return {
        **state["settings"]["rates"].get(line, {}),
        "in_use": holders.total(),
        "queued": waiters.total(),
        "holders": dict(sorted((+holders).items())),
        "waiters": dict(sorted((+waiters).items())),
    }


def _lines(name: str, report: dict[str, Any]) -> Iterator[str]:
    cap = "" if report["usd"] is None else f" of {exact_dollars(report['usd'])}"
    spent, held = exact_dollars(report["spent"]), exact_dollars(report["held"])
    yield f"{name}: {spent}{cap} spent, {held} held"
    yield f"  processes: {', '.join(report['processes']) or 'none'}"
    for provider, seconds in report["paused"].items():
        yield f"  {provider} is paused for {seconds:,.1f} s"
    for key, rate in report["rates"].items():
        most = f" of {rate['concurrent']}" if "concurrent" in rate else ""
        facts = [f"{rate['in_use']}{most} in flight", f"{rate['queued']} waiting"]
        for unit in ("requests", "tokens"):
            if f"{unit}_per_minute" in rate:
                facts.append(f"at most {rate[f'{unit}_per_minute']:,.12g} {unit} a minute")
        yield f"  {key}: {', '.join(facts)}"
        for role in ("holders", "waiters"):
            if rate[role]:
                counts = (f"{label} ({count})" for label, count in rate[role].items())
                yield f"    {role}: {', '.join(counts)}"
