"""The objects that stay at home, and cross between processes by reference.

A copy of a budget would be a new pool of money, and a copy of a quota would count no other
requests. So the far end gets a stand-in, which holds only a key.
"""

import inspect
import uuid
from typing import Any, NoReturn

from nursery_guard import Budget

# By name, so that a process does not have to import them all.
_STAY_AT_HOME = {
    ("nursery_guard", "Budget"),
    ("nursery_guard", "Capacity"),
    ("nursery_guard", "SessionLocal"),
    ("nursery_guard.loop", "ModelLoop"),
    ("nursery_guard.quota", "Quota"),
    ("nursery_guard.tools", "Toolset"),
}


def stays_at_home(value: object) -> bool:
    return any((kind.__module__, kind.__name__) in _STAY_AT_HOME for kind in type(value).__mro__)


# At home


class Originals:
    """The objects that one far end has keys to."""

    def __init__(self) -> None:
        self._by_key: dict[str, object] = {}

    def reduce(self, original: object) -> Any:
        key = str(id(original))  # it is kept, so no other object can get this id
        self._by_key[key] = original
        kind = type(original)
        methods = [name for name, _ in inspect.getmembers(kind, inspect.isfunction)]
        return AtHome, (key, kind.__name__, methods)

    def find(self, key: str, *limits: Any) -> object:
        """A budget that the far end made is made again here, the first time that it comes."""
        if key not in self._by_key:
            self._by_key[key] = Budget(*limits)
        return self._by_key[key]


def find_at_home(key: str, *limits: Any) -> NoReturn:
    """Stands in a pickle for `Originals.find`."""
    raise TypeError("a stand-in for an object at home can be sent only through a portal")


# At the far end


def reduce_far_original(original: object) -> Any:
    """Of what the far end has made itself, only a new budget can move home.

    The object that is left here turns into a stand-in, or it would go on saying "unspent".
    """
    if not isinstance(original, Budget):
        raise TypeError("home would get only a copy, so make it there with portal.call")
    if original.spent.usd or original.spent.tokens:
        raise TypeError("a tree in this process has spent from it, so it cannot move home")
    if original.in_use:
        raise TypeError("a tree in this process is using it, so it cannot move home")
    moved = _MovedBudget(original.usd, original.tokens, original.hard)
    left_here: Any = original
    left_here.__class__, left_here.__dict__ = _MovedBudget, moved.__dict__
    return moved.__reduce__()


class AtHome:
    """Stands for an object at home. Sent there, it is that object again, as are its methods."""

    def __init__(self, key: str, kind: str, methods: list[str]) -> None:
        self._key = key
        self._kind = kind
        self._methods = methods

    def __repr__(self) -> str:
        return f"<a {self._kind} at home>"

    def __reduce__(self) -> Any:
        return find_at_home, (self._key,)

    def __getattr__(self, name: str) -> "MethodAtHome":
        if name in self._methods:
            return MethodAtHome(self, name)
        raise AttributeError(_advice(self, name))


class _MovedBudget(AtHome):
    """A budget that this process made. Its limits never change, so they can still be read here."""

    def __init__(self, usd: float | None, tokens: int | None, hard: bool) -> None:
        super().__init__(uuid.uuid4().hex, "Budget", [])
        self.usd = usd
        self.tokens = tokens
        self.hard = hard

    def __reduce__(self) -> Any:
        return find_at_home, (self._key, self.usd, self.tokens, self.hard)


class MethodAtHome:
    def __init__(self, owner: AtHome, name: str) -> None:
        self._owner = owner
        self._name = name

    def __reduce__(self) -> Any:
        return getattr, (self._owner, self._name)

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(_advice(self._owner, self._name))


def _advice(owner: AtHome, name: str) -> str:
    return f"this is {owner!r}, so use its {name!r} there, through portal.call or portal.enter"
