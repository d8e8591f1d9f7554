"""The rules of a quota, as one pure function. `rules.lua` is the same function, for a server.

`step` takes the state and one process's message, and gives the next state and a verdict. All three
are plain JSON data, and the state is what a store keeps.

- A message holds all that its process has, not a change. So one that is lost or repeated does no
  harm, and a store that has lost its data is rebuilt by the next messages.
- No process's clock is trusted. Messages hold durations, and the state has a clock of its own,
  which follows the store's and never goes back.
- A lease and its dollars are granted in one step, and only to the process that is asking. What
  older wishes of other processes need is set aside for them.
- Dollars are counted in whole billionths, so twenty charges of 0.05 make exactly 1.
"""

import math
from typing import NotRequired, TypedDict

FORMAT = 1
"""The version of `QuotaState`, and of how the stores keep it."""
PER_USD = 10**9

# In seconds.
WISH_LIFE = 2
"""A process that waits asks again much sooner than this, so one that has not is probably dead."""
REMEMBER = 600
"""How long an expired process's totals are kept, so that a late message is not counted twice."""
REGROUP = 3
"""How long all wait after an outage, for every live process to say what it holds."""
ROUNDING = 1e-6


class RateLimits(TypedDict):
    """A `Rate`, without the limits that it does not have."""

    concurrent: NotRequired[int]
    requests_per_minute: NotRequired[float]
    tokens_per_minute: NotRequired[float]
    burst: float
    refund: bool


class Settings(TypedDict):
    rates: dict[str, RateLimits]
    cap: NotRequired[int]


class LeaseRequest(TypedDict):
    """A request that is ready to go."""

    id: str
    line: str
    """The key of its rate, or its model if it has no rate."""
    provider: str
    tokens: int
    usd: int


class ProcessUsage(TypedDict):
    """What a process says of itself."""

    label: str
    number: int
    """Of the message, counting up."""
    held: dict[str, int]
    """Its leases, by line."""
    queued: dict[str, int]
    held_usd: int
    spent: int
    """In its whole life."""
    extra_tokens: dict[str, int]
    """By line, in its whole life: the tokens that count in the end, less those estimated."""


class Known(TypedDict):
    """What a process learnt from its last answer."""

    origin: str
    spent: int
    """Its own part of `total`."""
    total: int


class ProcessReport(TypedDict):
    process: str
    settings: Settings
    lease: float
    """For how long its standing holds. With 0, it leaves."""
    standing: ProcessUsage
    wishes: list[LeaseRequest]
    pauses: dict[str, float]
    """The seconds that are left of each pause that this process began."""
    known: NotRequired[Known]
    forget: NotRequired[bool]
    """Asks only that its record be dropped: it has left, and no other message is on its way."""


class Waiter(TypedDict):
    turn: int
    wish: LeaseRequest


class Process(TypedDict):
    standing: ProcessUsage
    heard: float
    expires: float
    waiters: dict[str, Waiter]


class QuotaState(TypedDict):
    origin: str
    """Names the message that began this state. It changes only if the store loses its data."""
    wall: float
    clock: float
    settings: Settings
    spent: int
    least_spent: int
    """The highest total that any process remembers. It covers for the dead, if data is lost."""
    closed_until: float
    turns: int
    requests: dict[str, float]
    """By line: when its bucket of requests will be full again."""
    tokens: dict[str, float]
    pauses: dict[str, float]
    processes: dict[str, Process]


class Verdict(TypedDict):
    granted: list[str]
    wait: NotRequired[float]
    """The seconds after which time alone makes room for another of this process's wishes."""
    crowded: bool
    """Whether one of its wishes waits for some other request to end."""


def step(
    before: QuotaState | None, message: ProcessReport, wall: float
) -> tuple[QuotaState, Verdict]:
    """Apply a message that arrives when the store's clock reads `wall`. Changes no argument."""
    state = advance(before or _first_state(message, wall), wall)
    if message.get("forget"):
        state["processes"].pop(message["process"], None)
        return state, {"granted": [], "crowded": False}
    previous = state["processes"].get(message["process"])
    if previous is not None and previous["standing"]["number"] >= message["standing"]["number"]:
        return state, {"granted": [], "crowded": False}  # overtaken by a later message

    is_alone = live_processes(state).keys() <= {message["process"]}
    if is_alone and state["settings"] != message["settings"]:
        state["settings"] = message["settings"]
        state["requests"], state["tokens"] = {}, {}  # they are in seconds of the old rates
    takes_part = message["lease"] > 0 and state["settings"] == message["settings"]
    if "known" in message and _was_lost(state, previous, message["known"]):
        state["closed_until"] = state["clock"] + REGROUP
    _record_spending(state, message, previous)
    _record_tokens(state, message, previous)
    for provider, seconds in message["pauses"].items():
        state["pauses"][provider] = max(state["pauses"].get(provider, 0), state["clock"] + seconds)
    _record_process(state, message, previous, takes_part)
    return state, _serve(state, message["process"])


def advance(state: QuotaState, wall: float) -> QuotaState:
    """A copy at a later time, without what has run out by then."""
    now = state["clock"] + max(0, wall - state["wall"])
    later = state.copy()
    later["wall"], later["clock"] = wall, now
    later["requests"] = _after(state["requests"], now)
    later["tokens"] = _after(state["tokens"], now)
    later["pauses"] = _after(state["pauses"], now)
    later["processes"] = {
        name: process
        for name, process in state["processes"].items()
        if process["expires"] + REMEMBER > now
    }
    return later


def live_processes(state: QuotaState) -> dict[str, Process]:
    processes = state["processes"].items()
    return {name: process for name, process in processes if process["expires"] > state["clock"]}


def _after(times: dict[str, float], now: float) -> dict[str, float]:
    return {name: time for name, time in times.items() if time > now}


def _first_state(message: ProcessReport, wall: float) -> QuotaState:
    return {
        "origin": f"{message['process']}:{message['standing']['number']}",
        "wall": wall,
        "clock": 0,
        "settings": message["settings"],
        "spent": 0,
        "least_spent": 0,
        "closed_until": 0,
        "turns": 0,
        "requests": {},
        "tokens": {},
        "pauses": {},
        "processes": {},
    }


def _was_lost(state: QuotaState, previous: Process | None, known: Known) -> bool:
    """If the store has lost track of a live process, it may have lost track of the others too."""
    if previous is None or known["origin"] != state["origin"]:
        return True
    return previous["expires"] <= state["clock"] or previous["standing"]["spent"] < known["spent"]


def _record_spending(state: QuotaState, message: ProcessReport, previous: Process | None) -> None:
    known, spent = message.get("known"), message["standing"]["spent"]
    if previous is not None:
        recorded = previous["standing"]["spent"]
    elif known is not None and known["origin"] == state["origin"]:
        recorded = known["spent"]
    else:
        recorded = 0
    state["spent"] += spent - recorded
    if known is not None:
        state["least_spent"] = max(state["least_spent"], known["total"] + spent - known["spent"])
    # Not sooner, or the part of a live process that has yet to report would count twice.
    if state["closed_until"] <= state["clock"]:
        state["spent"] = max(state["spent"], state["least_spent"])


def _record_tokens(state: QuotaState, message: ProcessReport, previous: Process | None) -> None:
    if previous is None:
        return
    for line, extra in message["standing"]["extra_tokens"].items():
        limits = state["settings"]["rates"].get(line)
        if limits is not None and "tokens_per_minute" in limits:
            tokens = extra - previous["standing"]["extra_tokens"].get(line, 0)
            _draw(state["tokens"], line, tokens * 60 / limits["tokens_per_minute"], state["clock"])


def _record_process(
    state: QuotaState, message: ProcessReport, previous: Process | None, takes_part: bool
) -> None:
    waiters: dict[str, Waiter] = {}
    earlier = {} if previous is None else previous["waiters"]
    for wish in message["wishes"] if takes_part else ():
        if wish["id"] in earlier:
            turn = earlier[wish["id"]]["turn"]
        else:
            state["turns"] += 1
            turn = state["turns"]
        waiters[wish["id"]] = {"turn": turn, "wish": wish}
    standing = message["standing"].copy()
    standing["held"], standing["queued"] = dict(standing["held"]), dict(standing["queued"])
    state["processes"][message["process"]] = {
        "standing": standing,
        "heard": state["clock"],
        "expires": state["clock"] + (message["lease"] if takes_part else 0),
        "waiters": waiters,
    }


class _Room(TypedDict):
    """What is taken, counting what has been set aside for older wishes."""

    held: dict[str, int]
    held_usd: int
    requests: dict[str, float]
    tokens: dict[str, float]


def _serve(state: QuotaState, asker: str) -> Verdict:
    """Go through the wishes of all processes in order, and grant those of the asker that fit."""
    now, verdict = state["clock"], Verdict(granted=[], crowded=False)
    if not state["processes"][asker]["waiters"]:
        return verdict
    room, waiters = _survey(state)
    blocked: dict[str, float] = {}  # by line: until when, or infinity if time will not help
    short_of_dollars = False
    for _, owner, wish in waiters:
        line = wish["line"]
        if line not in blocked:
            ready_at = _ready_at(state, room, wish)
            if ready_at > now + ROUNDING:
                blocked[line] = ready_at
            elif short_of_dollars or not _can_pay(state, room, wish):
                short_of_dollars = True
                blocked[line] = math.inf

        if line not in blocked:
            _take(state, room, wish)
            if owner == asker:
                _grant(state, state["processes"][asker], wish)
                verdict["granted"].append(wish["id"])
        elif owner == asker and blocked[line] == math.inf:
            verdict["crowded"] = True
        elif owner == asker:
            verdict["wait"] = min(verdict.get("wait", math.inf), blocked[line] - now)
    return verdict


def _survey(state: QuotaState) -> tuple[_Room, list[tuple[int, str, LeaseRequest]]]:
    """What the live processes hold, and their wishes in order, each with its turn and owner."""
    room = _Room(
        held={}, held_usd=0, requests=dict(state["requests"]), tokens=dict(state["tokens"])
    )
    waiters: list[tuple[int, str, LeaseRequest]] = []
    for name, process in live_processes(state).items():
        room["held_usd"] += process["standing"]["held_usd"]
        for line, count in process["standing"]["held"].items():
            room["held"][line] = room["held"].get(line, 0) + count
        if process["heard"] + WISH_LIFE > state["clock"]:
            waiters += [(each["turn"], name, each["wish"]) for each in process["waiters"].values()]
    return room, sorted(waiters, key=lambda waiter: waiter[0])


def _ready_at(state: QuotaState, room: _Room, wish: LeaseRequest) -> float:
    line = wish["line"]
    ready_at = max(state["closed_until"], state["pauses"].get(wish["provider"], 0))
    limits = state["settings"]["rates"].get(line)
    if limits is None:
        return ready_at
    if room["held"].get(line, 0) >= limits.get("concurrent", math.inf):
        return math.inf
    requests, tokens = _seconds_worth(limits, wish)
    for bucket, worth in ((room["requests"], requests), (room["tokens"], tokens)):
        # More than the burst would never fit. It goes when the bucket is full, and leaves a debt.
        ready_at = max(ready_at, bucket.get(line, 0) - max(0, limits["burst"] - worth))
    return ready_at


def _can_pay(state: QuotaState, room: _Room, wish: LeaseRequest) -> bool:
    left = state["settings"].get("cap", math.inf) - state["spent"] - room["held_usd"]
    return left > 0 and (wish["usd"] <= left or room["held_usd"] == 0)


def _take(state: QuotaState, room: _Room, wish: LeaseRequest) -> None:
    room["held"][wish["line"]] = room["held"].get(wish["line"], 0) + 1
    room["held_usd"] += wish["usd"]
    _meter(state, room, wish)


def _grant(state: QuotaState, process: Process, wish: LeaseRequest) -> None:
    standing, line = process["standing"], wish["line"]
    del process["waiters"][wish["id"]]
    standing["queued"][line] -= 1
    standing["held"][line] = standing["held"].get(line, 0) + 1
    standing["held_usd"] += wish["usd"]
    _meter(state, state, wish)


def _meter(state: QuotaState, buckets: QuotaState | _Room, wish: LeaseRequest) -> None:
    limits = state["settings"]["rates"].get(wish["line"])
    if limits is not None:
        requests, tokens = _seconds_worth(limits, wish)
        _draw(buckets["requests"], wish["line"], requests, state["clock"])
        _draw(buckets["tokens"], wish["line"], tokens, state["clock"])


def _seconds_worth(limits: RateLimits, wish: LeaseRequest) -> tuple[float, float]:
    """How long the bucket of requests, and that of tokens, take to make up for this request."""
    requests = 60 / limits.get("requests_per_minute", math.inf)
    return requests, wish["tokens"] * 60 / limits.get("tokens_per_minute", math.inf)


def _draw(bucket: dict[str, float], line: str, seconds: float, now: float) -> None:
    bucket[line] = max(bucket.get(line, 0), now) + seconds
