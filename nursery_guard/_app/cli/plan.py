"""Check a plan, and list every fault with its line."""

import argparse
from collections.abc import Sequence

import attrs

from nursery_guard._app.cli.common import UsageError, stores_in, warn
from nursery_guard._delegation.plan import MAX_LENGTH, capped
from nursery_guard._util.files import read_text
from nursery_guard._util.text import printable, safe_line
from nursery_guard.plan import Plan, PlanError, parse_plan
from nursery_guard.store import Store

_MAX_BYTES = 4 * (MAX_LENGTH + 1)  # the longest plan in the widest encoding, with its mark


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    check = actions.add_parser("check", help=__doc__, description=__doc__)
    check.add_argument("file", metavar="FILE", help="a plan in Markdown")
    check.add_argument(
        "--store", metavar="DIR", help="look up citations here: a store's folder, at any level"
    )


def main(args: argparse.Namespace) -> int:
    name = printable(args.file)
    try:
        text = read_text(args.file, _MAX_BYTES)
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from None
    store = None if args.store is None else _AnyOf(stores_in(args.store))
    try:
        plan = parse_plan(text, store)
    except PlanError as error:
        raise UsageError("\n".join(f"{name}: {fault}" for fault in capped(error.faults))) from None
    warn(f"{name}: {warning}" for warning in capped(plan.warnings))
    print(_summary(plan))
    return 0


@attrs.frozen
class _AnyOf:
    stores: Sequence[Store]

    def __contains__(self, name: object) -> bool:
        return any(name in store for store in self.stores)


def _summary(plan: Plan) -> str:
    done = sum(task.checked for task in plan.tasks)
    text = f"Valid: {plan.status}, phase {plan.phase}, {done}/{len(plan.tasks)} tasks done"
    if task := plan.current:
        text += f"\nCurrent: {task.id} {safe_line(task.content, 200)}"
    return text
