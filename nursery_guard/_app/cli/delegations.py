"""List the stored delegations, or print the result of one."""

import argparse
import json
import sys

import attrs

from nursery_guard._app.cli.common import UsageError, print_result, stores_in, warn
from nursery_guard._delegation.store import cited_id, timestamp
from nursery_guard._util.keys import Keys
from nursery_guard._util.text import printable, safe_line
from nursery_guard.store import Delegation, Store, UnknownDelegationError


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    listing = actions.add_parser("list", help="list them by session, oldest first")
    reading = actions.add_parser("read", help="print one's result, without marking it as read")
    reading.add_argument("id", metavar="ID", help="such as calm-teal-heron or ref:calm-teal-heron")
    for action in (listing, reading):
        action.add_argument("--store", metavar="DIR", help="a folder at any level of a store")
        action.add_argument("--json", action="store_true", help="print JSON")


def main(args: argparse.Namespace) -> int:
    if args.action == "read":
        _read(cited_id(args.id), args.store, args.json)
    else:
        _list(args.store, args.json)
    return 0


def _list(folder: str | None, as_json: bool) -> None:
    listings = {store: store.list() for store in stores_in(folder)}
    found = {store: each.delegations for store, each in listings.items() if each.delegations}
    damaged = [message for listing in listings.values() for message in listing.damaged]
    if as_json:
        records = [_record(store, each) for store in found for each in found[store]]
        print(json.dumps(records, indent=2))
    elif found:
        print("\n\n".join(_table(*each) for each in found.items()))
    elif not damaged:
        print("No delegations.")
    if damaged:
        sys.stdout.flush()
        raise UsageError("\n".join(damaged))


def _table(store: Store, delegations: tuple[Delegation, ...]) -> str:
    """Another program may have written the files, with no secret hidden."""
    rows = [("ID", "Status", "Unread", "Agent", "Started (UTC)", "Title", "Summary")]
    rows += [
        (
            each.id,
            f"{each.status} (partial)" if each.partial else each.status,
            "yes" if each.unread else "no",
            safe_line(each.agent, 30),
            f"{each.started:%Y-%m-%d %H:%M}",
            safe_line(each.title, 30),
            safe_line(each.description, 150),
        )
        for each in delegations
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join([printable(Keys().hide(str(store.path))), *lines])


def _read(id: str, folder: str | None, as_json: bool) -> None:
    stores = [store for store in stores_in(folder) if id in store]
    if not stores:
        raise UnknownDelegationError(id)
    if len(stores) > 1:
        paths = "".join(f"\n  {printable(str(store.path))}" for store in stores)
        raise UsageError(f"{id} is in {len(stores)} sessions; give one as --store:{paths}")
    delegation, body = stores[0].read(id)
    body = Keys().hide_in_unfinished(body) if delegation.partial else Keys().hide(body)
    if delegation.partial or delegation.status != "complete":
        what = "partial work" if delegation.partial else "not a finished result"
        why = f": {safe_line(delegation.error, 1000)}" if delegation.error else ""
        warn([f"this is {what} ({delegation.status}{why})"])
    if as_json:
        print(json.dumps(_record(stores[0], delegation) | {"result": body}, indent=2))
    else:
        print_result(body)


def _record(store: Store, delegation: Delegation) -> dict[str, object]:
    record = attrs.asdict(delegation) | {
        "started": timestamp(delegation.started),
        "completed": delegation.completed and timestamp(delegation.completed),
        "path": str(store.path / f"{delegation.id}.md"),
    }
    hide = Keys().hide
    return {key: hide(value) if isinstance(value, str) else value for key, value in record.items()}
