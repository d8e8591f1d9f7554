"""Messages as bytes.

A payload is pickled apart from its envelope. So one that cannot be pickled, or cannot be loaded,
fails the call that it belongs to, and the link carries on.

Home passes its `Originals` to `encode` and `Envelope.open`. A far end has none.
"""

import functools
import inspect
import io
import pickle
import weakref
from collections.abc import Iterator
from types import FunctionType, MethodType, TracebackType
from typing import Any

import attrs
import cloudpickle

from nursery_guard._places.crossing.outcomes import Outcome
from nursery_guard._places.crossing.wire_messages import Kind, Message
from nursery_guard._places.portals.home_calls import Heartbeat
from nursery_guard._places.portals.pickled_exceptions import (
    reduce_exception,
    reduce_traceback,
    traceback_text,
)
from nursery_guard._places.portals.portal_errors import Missing, RemoteError, UnpicklableError
from nursery_guard._places.portals.references import (
    Originals,
    find_at_home,
    reduce_far_original,
    stays_at_home,
)
from nursery_guard._util.text import describe

_WHAT = {
    Kind.START: "A subagent's function or argument",
    Kind.CALL: "A function or argument given to a portal",
    Kind.POST: "A value given to a portal",
    Kind.LEAVE: "A subagent's result",
    Kind.REPLY: "The result of a call at home",
    Kind.ENTERED: "The value of a context manager at home",
}
_HAS_OUTCOME = (Kind.LEAVE, Kind.REPLY)

_SEARCH_DEPTH = 10
"""How far into a payload to look for the part that cannot be pickled."""

_classes_sent: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


@attrs.frozen
class Envelope:
    kind: Kind
    number: int
    blocks: tuple[int, ...]
    payload: bytes
    traceback: str | None
    """If the payload is an error: its text, for a receiver that cannot load it."""

    def open(self, originals: Originals | None = None) -> Message:
        return Message(self.kind, self.number, self._load(originals), blocks=self.blocks)

    def _load(self, originals: Originals | None) -> Any:
        try:
            return _Unpickler(io.BytesIO(self.payload), originals).load()
        except Exception as cause:
            if self.traceback is not None:
                return Outcome(error=RemoteError(self.traceback))
            what = _WHAT[self.kind]
            error = UnpicklableError(f"{what} could not be unpickled: {describe(cause)}")
            error.__cause__ = cause
            return _substitute(self.kind, error)


def encode(message: Message, originals: Originals | None = None) -> bytes:
    """Raises `UnpicklableError` if the sender is there to take it, or else sends that error."""
    kind = message.kind
    text = None
    if kind in _HAS_OUTCOME and message.payload.error is not None:
        text = traceback_text(message.payload.error)
    try:
        payload = _dumps(message.payload, originals)
    except Exception as cause:
        if text is not None:
            payload = _dumps(Outcome(error=RemoteError(text)))
        else:
            refusal = _refusal(message, cause, at_home=originals is not None)
            if kind not in (*_HAS_OUTCOME, Kind.ENTERED):
                raise refusal from None
            payload = _dumps(_substitute(kind, refusal))
    return pickle.dumps(Envelope(kind, message.number, message.blocks, payload, text))


def decode(frame: bytes) -> Envelope:
    envelope: Envelope = pickle.loads(frame)
    return envelope


def _substitute(kind: Kind, error: UnpicklableError) -> object:
    """A payload that raises the error where the real one would have been used."""
    return Outcome(error=error) if kind in _HAS_OUTCOME else Missing(error)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps an exception's traceback and causes, without tblib's process-wide registration."""

    def __init__(self, file: io.BytesIO, originals: Originals | None) -> None:
        super().__init__(file)
        self._reduce_original = reduce_far_original if originals is None else originals.reduce

    def reducer_override(self, obj: object) -> Any:
        if stays_at_home(obj):
            return self._reduce_original(obj)
        if isinstance(obj, TracebackType):
            return reduce_traceback(obj)
        if isinstance(obj, BaseException):
            return reduce_exception(obj)
        if isinstance(obj, type):
            _classes_sent[id(obj)] = obj
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    """Leaves a class alone when it comes back to the process that sent it.

    cloudpickle finds the original of a class from `__main__`, but would then give it the methods
    of the copy, which have copies of its global variables.
    """

    def __init__(self, file: io.BytesIO, originals: Originals | None) -> None:
        super().__init__(file)
        self._originals = originals

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is find_at_home and self._originals is not None:
            return self._originals.find
        if (module, name) != ("cloudpickle.cloudpickle", "_class_setstate"):
            return found
        return lambda cls, state: cls if id(cls) in _classes_sent else found(cls, state)


def _dumps(value: object, originals: Originals | None = None) -> bytes:
    file = io.BytesIO()
    _Pickler(file, originals).dump(value)
    return file.getvalue()


def _refusal(message: Message, cause: Exception, at_home: bool) -> UnpicklableError:
    """Name the way from the payload to the part of it that cannot be pickled."""
    steps = []
    value = message.payload
    for _ in range(_SEARCH_DEPTH):
        culprit = next((part for part in _parts(value) if _cannot_cross(part[1], at_home)), None)
        if culprit is None:
            break
        label, value = culprit
        if label:
            steps.append(label)
    steps.append(f"a {type(value).__qualname__}")
    return UnpicklableError(
        f"{_WHAT[message.kind]} cannot be pickled, so it cannot reach another process: "
        f"{' -> '.join(steps)} ({describe(cause)})"
    )


def _cannot_cross(value: object, at_home: bool) -> bool:
    try:
        _dumps(value, Originals() if at_home else None)
    except Exception:
        return True
    return False


def _parts(value: object) -> Iterator[tuple[str, object]]:
    """What is pickled along with a value. The library's own wrappers have no labels."""
    if isinstance(value, Outcome):
        yield "", value.value
    elif isinstance(value, Heartbeat):
        yield "", value.partial
    elif isinstance(value, functools.partial):
        yield from (("", part) for part in (value.func, *value.args, value.keywords))
    elif isinstance(value, tuple | list | set | frozenset):
        yield from (("", item) for item in value)
    elif isinstance(value, dict):
        yield from ((repr(key), item) for key, item in value.items())
    elif isinstance(value, MethodType):
        yield f"the method {value.__qualname__}", value.__self__
    elif isinstance(value, FunctionType):
        for name, item in _variables(value).items():
            yield f"the variable {name!r} of {value.__name__}()", item
    elif not type(value).__module__.startswith(("nursery_guard", "trio", "asyncio")):
        for name, item in getattr(value, "__dict__", {}).items():
            yield f"{type(value).__name__}.{name}", item


def _variables(fn: FunctionType) -> dict[str, object]:
    try:
        found = inspect.getclosurevars(fn)
    except ValueError:  # one of them has no value yet
        return {}
    return {**found.globals, **found.nonlocals}
