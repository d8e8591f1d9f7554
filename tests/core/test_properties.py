"""Generated trees, faults and task orders, checked against a model of admission."""

import contextlib
import functools
from collections import Counter

import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from nursery_guard import Capacity, Limits, SubagentTimeoutError, events, open_session
from nursery_guard.testing import InjectedError, assert_no_leaks, faults, play, run_seeded, trees

small = st.none() | st.integers(1, 4)
limits = st.builds(
    Limits,
    depth=st.just(10) | st.integers(1, 5),
    tree=st.none() | st.integers(1, 12),
    breadth=small,
    live=small,
    monitors=small,
)
seeds = st.integers(0, 10_000)
thorough = settings(max_examples=2 * settings.default.max_examples)


class Model:
    """Admission worked out from scratch, from sets of ids, each time it is asked."""

    def __init__(self, limits):
        self.limits = limits
        self.alive, self.monitors, self.began = set(), set(), set()

    def holders(self):
        return {id for id, _ in self.alive} - self.monitors

    def full_gate(self, parent, id, is_monitor):
        holders = self.holders()
        if id in holders:
            return None
        counts = {
            "depth": parent.count(".") + 1,
            "tree": len((self.began - self.monitors) | holders),
            "breadth": sum(each.rpartition(".")[0] == parent for each in holders),
            "live": len(holders),
        }
        if is_monitor:
            counts = {"monitors": sum(each in self.monitors for each, _ in self.alive)}
        if id in self.began:
            del counts["tree"]
        if parent in self.monitors:
            return "depth"
        for gate, count in counts.items():
            if count >= (getattr(self.limits, gate) or float("inf")):
                return gate
        return None

    def check(self, event):
        id, key = event.session_id, (event.session_id, event.run)
        match event:
            case events.Admitted():
                assert self.full_gate(event.parent_id, id, event.is_monitor) is None
                self.alive.add(key)
                self.monitors |= {id} if event.is_monitor else set()
                assert event.live == len(self.holders())
            case events.Refused():
                # The event does not say what was asked for: a subagent, a monitor or a resume.
                ended = {each for each in self.began if each.rpartition(".")[0] == id}
                asked = [(None, event.gate == "monitors")] + [(each, False) for each in ended]
                assert event.gate in {self.full_gate(id, *request) for request in asked}
            case events.StateChanged(previous="queued", state="running"):
                self.began.add(id)
            case events.Ended():
                self.alive.remove(key)
                assert not any(each.startswith(id + ".") for each, _ in self.alive) or (
                    id in self.holders()
                )


async def play_tree(tree, limits, abort_at=None, **options):
    seen = []
    with contextlib.suppress(InjectedError, SubagentTimeoutError):
        async with open_session(limits, id="r", observers=[seen.append], **options) as root:
            if abort_at is not None:
                root.start_soon(abort, root, abort_at)
            await play(root, tree)
    assert_no_leaks(root)
    return seen, root.statistics()


async def abort(root, when):
    await trio.sleep(when)
    root.cancel()


@thorough
@given(trees(faults=faults()), limits, seeds)
def test_admissions_agree_with_the_model_and_each_run_ends_once(tree, limits, seed):
    seen, stats = run_seeded(play_tree, tree, limits, seed=seed)
    model = Model(limits)
    for event in seen:
        model.check(event)
    assert model.alive == set()
    assert stats.started == len(model.began - model.monitors)
    runs = Counter((e.session_id, e.run) for e in seen if isinstance(e, events.Ended))
    assert set(runs.values()) <= {1}


@thorough
@given(trees(faults=faults()), limits, st.integers(0, 6), seeds)
def test_an_abort_starts_nothing_and_waits_only_for_shielded_cleanup(tree, limits, when, seed):
    seen, _ = run_seeded(play_tree, tree, limits, when, seed=seed)
    check_abort(seen, tree)


MODELS = (None, "a/x", "a/y", "b/x")
sizes = st.fixed_dictionaries(
    {
        "total": st.just(1) | small,
        "default": small,
        "providers": st.dictionaries(st.just("a"), small),
        "models": st.dictionaries(st.just("a/y"), small),
    }
)
ROOMY = Limits(depth=10, tree=None, breadth=None)


@thorough
@given(trees(faults=faults(), models=MODELS), sizes, st.none() | st.integers(0, 6), seeds)
def test_no_tree_hangs_or_leaks_a_permit_at_any_capacity(tree, sizes, when, seed):
    scenario = functools.partial(play_tree, capacity=Capacity(**sizes), stale_after=2)
    seen, _ = run_seeded(scenario, tree, ROOMY, when, seed=seed)
    if when is not None:
        check_abort(seen, tree)


@thorough
@given(trees(models=MODELS), sizes, seeds)
def test_without_cancellation_no_pool_is_ever_over_its_limit(tree, sizes, seed):
    scenario = functools.partial(play_tree, capacity=Capacity(**sizes))
    seen, _ = run_seeded(scenario, tree, ROOMY, seed=seed)
    limits = {"total": sizes["total"], None: None, **sizes["providers"], **sizes["models"]}
    pools, states = {}, {}
    for event in seen:
        key = event.session_id, event.run
        if isinstance(event, events.Admitted) and not event.is_monitor:
            shared = event.model and event.model not in limits and event.model[0] in limits
            pools[key] = event.model[0] if shared else event.model
        elif key in pools and hasattr(event, "state"):
            states[key] = event.state
            working = [pools[key] for key, state in states.items() if state == "running"]
            for pool, count in Counter(working, total=len(working)).items():
                assert count <= (limits.get(pool, sizes["default"]) or count)


def check_abort(seen, tree):
    stop = next(
        index
        for index, event in enumerate(seen)
        if event.session_id == "r" and getattr(event, "state", None) == "stopping"
    )
    for event in seen[stop:]:
        assert not isinstance(event, events.Admitted)
        assert getattr(event, "state", None) not in ("running", "waiting")
    assert seen[-1].time - seen[stop].time <= longest_cleanup(tree)


def longest_cleanup(node):
    own = node.fault.seconds if node.fault and node.fault.kind == "shielded_cleanup" else 0
    return own + max(map(longest_cleanup, node.children), default=0)
