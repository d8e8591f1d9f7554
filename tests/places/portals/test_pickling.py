"""Exceptions as they cross between processes."""

import threading
import traceback

import httpx2
import openai
import pytest

from nursery_guard import (
    BudgetExhaustedError,
    Capacity,
    SubagentCancelledError,
    SubagentTimeoutError,
)
from nursery_guard._places.crossing.outcomes import Outcome
from nursery_guard._places.crossing.wire_messages import Kind, Message
from nursery_guard._places.portals.pickling import decode, encode
from nursery_guard._places.portals.references import Originals
from nursery_guard.portals import RemoteError, UnpicklableError


def cross(error):
    try:
        raise error
    except Exception:
        return decode(encode(Message(Kind.REPLY, 1, Outcome(error=error)))).open().payload.error


def test_an_openai_error_keeps_its_type_and_fields():
    response = httpx2.Response(429, request=httpx2.Request("POST", "http://127.0.0.1/"))
    error = cross(openai.RateLimitError("slow down", response=response, body={"code": "x"}))
    assert (type(error), error.status_code, error.code) == (openai.RateLimitError, 429, "x")


@pytest.mark.parametrize(
    "error",
    [
        BudgetExhaustedError(spawner_id="r", unit="usd", used=2, limit=1),
        SubagentTimeoutError("late", partial=[1]),
        FileNotFoundError(2, "gone", "a.txt"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad byte"),
        ExceptionGroup("both", [KeyError(1), OSError()]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_crosses_as_itself(error):
    crossed = cross(error)
    assert (type(crossed), str(crossed), vars(crossed)) == (type(error), str(error), vars(error))


def test_a_cause_that_cannot_be_pickled_does_not_cost_the_error_its_type():
    error = KeyError("outer")
    error.__cause__ = ValueError("inner", threading.Lock())
    crossed = cross(error)
    assert (type(crossed), type(crossed.__cause__)) == (KeyError, RemoteError)
    assert "ValueError: ('inner'" in str(crossed.__cause__)


def test_an_error_that_cannot_be_loaded_comes_as_its_traceback():
    class Stubborn(Exception):
        def __reduce__(self):
            return int, ("not a number",)

    crossed = cross(Stubborn("the real cause"))
    assert isinstance(crossed, RemoteError)
    assert "Stubborn: the real cause" in str(crossed)


def test_a_class_that_comes_back_keeps_its_own_variables():
    notes = []

    class Local(Exception):
        def note(self):
            notes.append("noted")

    cross(Local()).note()
    assert notes == ["noted"]


@pytest.mark.parametrize("kind", [SubagentCancelledError, SubagentTimeoutError])
def test_partial_work_that_cannot_be_pickled_does_not_cost_the_error_its_type(kind):
    crossed = cross(kind("stopped", partial={"guard": threading.Lock()}))
    assert (type(crossed), str(crossed)) == (kind, "stopped")
    with pytest.raises(UnpicklableError, match="partial work, a dict"):
        crossed.partial.items()


def test_an_error_may_hold_what_stays_at_home():
    error, originals = KeyError("full"), Originals()
    error.capacity = Capacity(total=1)
    message = Message(Kind.REPLY, 1, Outcome(error=error))
    crossed = decode(encode(message, originals)).open().payload.error
    assert (type(crossed), repr(crossed.capacity)) == (KeyError, "<a Capacity at home>")


def test_an_error_with_a_long_traceback_keeps_its_type_and_its_last_frames():
    def descend(levels):
        return descend(levels - 1) if levels else {}["deep"]

    with pytest.raises(KeyError) as caught:
        descend(600)
    crossed = cross(caught.value)
    assert type(crossed) is KeyError
    assert traceback.extract_tb(crossed.__traceback__)[-1].name == "descend"
