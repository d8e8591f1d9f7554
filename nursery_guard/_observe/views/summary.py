"""What the trees of a trace add up to."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from nursery_guard import Limits, State
from nursery_guard._observe.views.chain import Chain, critical_chain
from nursery_guard._observe.views.costs import BudgetUse, Cost
from nursery_guard._observe.views.history import History, ModelTotals
from nursery_guard._observe.views.rows import Activity, RunRow
from nursery_guard.events import Said

Peaks = dict[str, tuple[int, int | None]]


def peaks(trees: Iterable[History]) -> Peaks:
    """For every gate: its highest count in any tree, and its limit at that time."""
    highest: Peaks = {}
    for tree in trees:
        for gate in attrs.fields_dict(Limits):
            peak = tree.peaks.get(gate) or (0, getattr(tree.limits, gate))
            if gate not in highest or peak[0] > highest[gate][0]:
                highest[gate] = peak
    return highest


def by_model(trees: Sequence[History]) -> dict[str | None, ModelTotals]:
    """After a fallback, a run counts for one model, and its later requests for another."""
    totals: defaultdict[str | None, ModelTotals] = defaultdict(ModelTotals)
    for tree in trees:
        for row in tree.subagent_runs:
            totals[row.model].runs += 1
            totals[row.model].queued += row.seconds(tree.now)[Activity.QUEUED]
        for model, more in tree.models.items():
            sums = totals[model]
            sums.requests += more.requests
            sums.rate_limited += more.rate_limited
            sums.retries += more.retries
            sums.gate_seconds += more.gate_seconds
            sums.usage.add(_counted_once(more.usage, tree, trees))
    return dict(totals)


def total_usage(trees: Sequence[History]) -> Cost:
    """Each charge counts once, although a tree's own sum includes the trees inside it."""
    total = Cost()
    for tree in trees:
        for totals in tree.models.values():
            total.add(_counted_once(totals.usage, tree, trees))
    return total


def _counted_once(cost: Cost, tree: History, among: Sequence[History]) -> Cost:
    """An enclosing tree's trace has the charges too, but not which were unpriced or replayed."""
    is_repeated = tree.is_counted_elsewhere and len(among) > 1
    return attrs.evolve(cost, usd=0, tokens=0) if is_repeated else cost


def budgets(tree: History) -> list[BudgetUse]:
    """The root's, and then the subagents', with the fullest first."""
    uses = sorted(tree.budgets.values(), key=lambda use: -use.share_used)
    return uses if tree.roots[0].budget is None else [tree.roots[0].budget, *uses]


def counts(tree: History) -> dict[str, int]:
    """What trees are compared by, besides time and cost."""
    runs = tree.subagent_runs
    return {
        "subagents": len({row.id for row in runs}),
        "failed": sum(row.state in (State.FAILED, State.TIMED_OUT) for row in runs),
        "refused": tree.refusals.total(),
        "requests": sum(totals.requests for totals in tree.models.values()),
    }


def as_data(trees: Sequence[History], lost: int) -> dict[str, Any]:
    """What `view --json` prints. Times are seconds from the first event of their tree."""
    trees = [tree for tree in trees if tree.roots]
    chains = [critical_chain(tree) for tree in trees]
    return {
        "seconds": max((tree.seconds for tree in trees), default=0),
        **_usage(total_usage(trees)),
        "peaks": _peaks(trees or [History()]),
        "refusals": _added(tree.refusals for tree in trees),
        "approvals": _added(tree.answers for tree in trees),
        "models": [_model(model, totals) for model, totals in by_model(trees).items()],
        "critical_chain": [
            {"id": row.id, "run": row.run, "tree": number}
            for number, chain in enumerate(chains)
            for row in chain.rows
        ],
        "lost_events": lost,
        "faults": [fault for tree in trees for fault in tree.faults.values()],
        "trees": [_tree(tree, chain) for tree, chain in zip(trees, chains, strict=True)],
        "sessions": [
            _session(row, tree, number) for number, tree in enumerate(trees) for row in tree.rows()
        ],
    }


def _added(counters: Iterable[Counter[str]]) -> Counter[str]:
    total: Counter[str] = Counter()
    for counter in counters:
        total.update(counter)
    return total


def _peaks(trees: Sequence[History]) -> dict[str, Any]:
    return {gate: {"peak": peak, "limit": limit} for gate, (peak, limit) in peaks(trees).items()}


def _model(model: str | None, totals: ModelTotals) -> dict[str, Any]:
    counts = attrs.asdict(totals, filter=attrs.filters.exclude("usage"))
    return {"model": model, **counts, **_usage(totals.usage)}


def _tree(tree: History, chain: Chain) -> dict[str, Any]:
    zero = tree.start or 0
    return {
        "root_id": tree.root_id,
        "label": tree.label,
        "state": tree.roots[0].state,
        "error": tree.roots[0].error,
        "seconds": tree.seconds,
        **_usage(tree.usage),
        "peaks": _peaks([tree]),
        "enclosing_id": tree.enclosing_id,
        "budgets": [_budget(use) for use in budgets(tree)],
        "pauses": [
            {
                "provider": provider,
                "start": pause.start - zero,
                "end": pause.end - zero,
                "reason": pause.reason,
            }
            for provider, pauses in tree.pauses.items()
            for pause in pauses
        ],
        "records_waits": tree.records_waits,
        "chain": [
            {
                "id": segment.row.id,
                "run": segment.row.run,
                "start": segment.start - zero,
                "end": segment.end - zero,
                "activity": segment.phase.activity,
                "reason": segment.phase.reason,
                "inferred": segment.row in chain.inferred,
            }
            for segment in chain.segments
        ],
    }


def _session(row: RunRow, tree: History, number: int) -> dict[str, Any]:
    zero = tree.start or 0
    return {
        "id": row.id,
        "run": row.run,
        "root_id": tree.root_id,
        "tree": number,
        "parent_id": row.parent and row.parent.id,
        "parent_run": row.parent and row.parent.run,
        "name": row.name,
        "description": row.description,
        "task_id": row.task_id,
        "model": row.model,
        "is_monitor": row.is_monitor,
        "state": row.state,
        "error": row.error,
        "start": row.start - zero,
        "end": None if row.end is None else row.end - zero,
        **{str(activity): seconds for activity, seconds in row.seconds(tree.now).items()},
        "requests": row.requests,
        "own": _usage(row.own),
        "subtree": _usage(row.subtree),
        "all_runs": _usage(row.all_runs or row.subtree),
        "said": [
            {"role": each.role, "text": each.text}
            for each in row.transcript
            if isinstance(each, Said)
        ],
    }


def _budget(use: BudgetUse) -> dict[str, Any]:
    limits = {"usd": use.usd, "tokens": use.tokens}
    return {**limits, "sessions": list(use.holders), "spent": _usage(use.spent)}


def _usage(cost: Cost) -> dict[str, float | None]:
    return {
        "usd": None if cost.unpriced and not cost.usd else round(cost.usd, 12),
        "tokens": cost.tokens,
        "replayed_usd": round(cost.replayed_usd, 12),
        "unpriced_requests": cost.unpriced,
    }
