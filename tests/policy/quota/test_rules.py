import json
import math
import random
from collections import Counter, defaultdict

import pytest

from nursery_guard._policy.quota.rules import REGROUP, REMEMBER, WISH_LIFE, step
from tests.policy.quota.histories import DIME, Process, history

LEASE = 30


class Store:
    """Processes that do what a test says, on one state."""

    def __init__(self, cap=None, **limits):
        self.settings = {"rates": {"acme": {"burst": 1, "refund": False} | limits}}
        self.settings |= {} if cap is None else {"cap": cap}
        self.state, self.wall = None, 1000

    def join(self, name):
        process = Process(name, self.settings, random.Random(0))
        self.send(process)
        return process

    def send(self, process, *, wishes=0, tokens=0, usd=0, lease=LEASE):
        """Returns how many leases it was granted."""
        for _ in range(wishes):
            wish = {"line": "acme", "provider": "acme", "tokens": tokens, "usd": usd}
            process.wishes.append(wish | {"id": str(next(process.numbers))})
        self.state, verdict = step(self.state, process.message(lease), self.wall)
        process.take_in(self.state, verdict)
        return len(verdict["granted"])


def test_a_freed_lease_is_set_aside_for_the_oldest_waiter():
    store = Store(concurrent=1)
    busy, patient = store.join("busy"), store.join("patient")
    assert (store.send(busy, wishes=1), store.send(patient, wishes=1)) == (1, 0)
    busy.held.clear()
    assert (store.send(busy, wishes=1), store.send(patient)) == (0, 1)


def test_tokens_are_set_aside_for_an_older_large_request():
    store = Store(tokens_per_minute=6000)
    small, large = store.join("small"), store.join("large")
    assert store.send(small, wishes=1, tokens=100) == 1
    assert store.send(large, wishes=1, tokens=500) == 0
    store.wall += 1
    assert (store.send(small, wishes=1, tokens=10), store.send(large)) == (0, 1)


def test_a_dead_waiter_soon_blocks_nobody():
    store = Store(concurrent=1)
    alive, dead = store.join("alive"), store.join("dead")
    store.send(alive, wishes=2)
    store.send(dead, wishes=1)
    alive.held, alive.wishes = [], []
    assert store.send(alive, wishes=1) == 0
    store.wall += WISH_LIFE
    assert store.send(alive) == 1


def test_a_dead_holders_lease_and_dollars_come_back_and_its_spending_stays():
    store = Store(concurrent=1, cap=10 * DIME)
    dead, alive = store.join("dead"), store.join("alive")
    dead.spent = 3 * DIME
    store.send(dead, wishes=1, usd=7 * DIME)
    store.wall += LEASE - 1
    assert store.send(alive, wishes=1, usd=7 * DIME) == 0
    store.wall += 1
    assert store.send(alive) == 1
    store.wall += REMEMBER
    store.send(alive)
    assert (store.state["spent"], list(store.state["processes"])) == (3 * DIME, ["alive"])


def test_a_process_that_was_forgotten_is_not_charged_again():
    store = Store()
    sleeper = store.join("sleeper")
    sleeper.spent = DIME
    store.send(sleeper)
    store.wall += LEASE + REMEMBER
    sleeper.spent += DIME
    store.send(sleeper)
    assert store.state["spent"] == 2 * DIME


def test_lost_data_is_rebuilt_before_anything_is_granted():
    store = Store(concurrent=1)
    processes = dead, holder, waiter = [store.join(name) for name in ("dead", "holder", "waiter")]
    for process, dimes in zip(processes, (1, 2, 4), strict=True):
        process.spent = dimes * DIME
        store.send(process, wishes=process is not dead)
    store.state = None
    assert store.send(waiter) == 0
    store.wall += 1
    store.send(holder)
    store.wall += REGROUP
    assert store.send(waiter) == 0
    assert store.state["spent"] == 7 * DIME
    holder.held.clear()
    store.send(holder)
    assert store.send(waiter) == 1


def test_a_clock_that_is_set_back_stops_nobody():
    store = Store(requests_per_minute=60)
    process = store.join("process")
    assert store.send(process, wishes=2) == 1
    store.wall -= 3600
    assert store.send(process) == 0
    store.wall += 1
    assert store.send(process) == 1


@pytest.mark.parametrize("seed", range(6))
def test_no_limit_is_passed_whatever_is_lost_or_repeated(seed):
    granted_at, reported = defaultdict(list), {}
    for processes, _, message, wall, state, verdict in history(seed, outages=False):
        name, settings = message["process"], message["settings"]
        reported[name] = max(reported.get(name, 0), message["standing"]["spent"])
        assert state["spent"] == sum(reported.values())

        held = [wish for process in processes for wish in process.held]
        if sum(wish["usd"] > 0 for wish in held) > 1:
            assert state["spent"] + sum(w["usd"] for w in held) <= settings.get("cap", math.inf)
        for line, count in Counter(wish["line"] for wish in held).items():
            assert count <= settings["rates"].get(line, {}).get("concurrent", math.inf)

        for wish in message["wishes"]:
            if wish["id"] in verdict["granted"]:
                granted_at[wish["line"]].append(wall)
                assert wish["provider"] not in state["pauses"]

    for line, limits in settings["rates"].items():
        per_second = limits.get("requests_per_minute", 1e9) / 60
        for count, earlier in enumerate(reversed(granted_at[line]), 1):
            refilled = (granted_at[line][-1] - earlier) * per_second
            assert count <= max(1, limits["burst"] * per_second) + refilled + 1e-3


@pytest.mark.integration
async def test_the_lua_rules_agree_with_the_python_rules(server):
    from nursery_guard._policy.quota.valkey import RULES

    source = f"""{RULES}
    local results = {{}}
    for index, each in ipairs(cjson.decode(ARGV[1])) do
      local state, verdict = step(each[1] ~= cjson.null and each[1], each[2], each[3])
      results[index] = {{encode(state), encode(verdict)}}
    end
    return results
    """
    seen = Counter()
    async with server.client() as client:
        script = client.register_script(source)
        for seed in range(80):
            steps = [each[1:] for each in history(seed, outages=seed % 4 > 0)]
            answers = await script(args=[json.dumps([each[:3] for each in steps])])
            for (_, message, _, state, verdict), answer in zip(steps, answers, strict=True):
                assert list(map(json.loads, answer)) == [state, verdict], f"seed {seed}"
                seen.update(name for name, value in verdict.items() if value)
                seen["regrouping"] += state["closed_until"] > state["clock"]
                seen["disagreeing"] += state["settings"] != message["settings"]
    for kind in ("granted", "wait", "crowded", "regrouping", "disagreeing"):
        assert seen[kind] > 50, kind
