"""Generated histories of messages from several processes, with faults of every kind."""

import itertools
import json
import random
from collections import Counter

from nursery_guard._policy.quota.rules import PER_USD, step

LINES = ["acme", "acme/big", 'o"ther/ü', "unrated/model"]
DIME = PER_USD // 10


def _settings(rng):
    def limits():
        choices = {
            "concurrent": [1, 2, 5],
            "requests_per_minute": [7, 60, 1000.5],
            "tokens_per_minute": [999, 60_000],
        }
        chosen = {name: rng.choice(each) for name, each in choices.items() if rng.random() < 0.6}
        return chosen | {"burst": rng.choice([0.5, 1, 10]), "refund": rng.random() < 0.5}

    settings = {"rates": {line: limits() for line in LINES[: rng.randrange(4)]}}
    if rng.random() < 0.6:
        settings["cap"] = rng.choice([0, 5, 10, 100]) * DIME
    return settings


class Process:
    """Keeps the books that a real one does, and acts at random."""

    def __init__(self, name, settings, rng):
        self.name, self.settings, self.rng = name, settings, rng
        self.numbers = itertools.count(1)
        self.wishes, self.held, self.extra_tokens = [], [], Counter()
        self.spent, self.known = 0, None

    def act(self):
        rng = self.rng
        for _ in range(rng.choice([0, 0, 1, 3])):
            line = rng.choice(LINES)
            self.wishes.append(
                {
                    "id": str(next(self.numbers)),
                    "line": line,
                    "provider": line.partition("/")[0],
                    "tokens": rng.choice([0, 10, 333, 5000]),
                    "usd": rng.choice([0, 1, 1, 4]) * DIME,
                }
            )
        if self.wishes and rng.random() < 0.1:
            self.wishes.remove(rng.choice(self.wishes))
        while self.held and rng.random() < 0.5:
            wish = self.held.pop(rng.randrange(len(self.held)))
            self.spent += wish["usd"] // rng.choice([1, 1, 3])
            self.extra_tokens[wish["line"]] += rng.choice([0, 70, -wish["tokens"]])

    def message(self, lease, pauses=()):
        standing = {
            "label": self.name,
            "number": next(self.numbers),
            "held": dict(Counter(wish["line"] for wish in self.held)),
            "queued": dict(Counter(wish["line"] for wish in self.wishes)),
            "held_usd": sum(wish["usd"] for wish in self.held),
            "spent": self.spent,
            "extra_tokens": dict(self.extra_tokens),
        }
        message = {"process": self.name, "settings": self.settings, "lease": lease}
        message |= {"standing": standing, "wishes": list(self.wishes), "pauses": dict(pauses)}
        return message | ({"known": self.known} if self.known else {})

    def take_in(self, state, verdict):
        total = max(state["spent"], state["least_spent"])
        self.known = {"origin": state["origin"], "spent": self.spent, "total": total}
        self.held += [wish for wish in self.wishes if wish["id"] in verdict["granted"]]
        self.wishes = [wish for wish in self.wishes if wish["id"] not in verdict["granted"]]


def history(seed, *, outages, length=80):
    """Yield (processes, state before, message, wall, state after, verdict) for each step.

    Answers are lost and old messages come again in any history. With `outages`, processes also
    fall silent, leave and disagree, the store's clock jumps, and its data is lost or rolled back.
    """
    rng = random.Random(seed)
    settings = _settings(rng)
    processes = [Process(f"p{index}", settings, rng) for index in range(3)]
    if outages:
        processes[0].settings = rng.choice([settings, settings, _settings(rng)])
    state, wall, sent, backups = None, 1.8e9 + rng.random(), [], [None]
    for _ in range(length):
        wall += rng.choice([0, 0.01, 0.3, 1]) * rng.random()
        lease = 1000
        if outages:
            lease = rng.choice([30] * 8 + [1, 0])
            wall += rng.choice([0] * 40 + [-100, 4, 40, 700])
            state = rng.choice(backups) if rng.random() < 0.03 else state
        process = rng.choice(processes)
        process.act()
        message = process.message(lease, {"acme": rng.random() * 3} if rng.random() < 0.05 else ())
        is_answered = rng.random() < 0.9
        if lease == 0 and rng.random() < 0.3:
            message["forget"] = True
        if sent and rng.random() < 0.05:
            message, is_answered = rng.choice(sent), False

        arguments = json.dumps([state, message])
        after, verdict = step(state, message, wall)
        assert json.dumps([state, message]) == arguments, "the rules changed their arguments"
        if is_answered:
            process.take_in(after, verdict)
        yield processes, state, message, wall, after, verdict
        state = after
        sent.append(message)
        backups.append(rng.choice([None, state]))
