"""Nothing that a user's object does can split the finaliser, or replace an exception."""

import dataclasses
import logging

import pytest
import trio

from nursery_guard import Budget, Capacity, events, open_session, spawn_subagent, start_subagent
from nursery_guard.testing import assert_no_leaks
from tests.helpers import fail, of_kind, sleep


class JsonBody(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int = 7


class Empty(Exception):
    def __len__(self):
        return 0


class Touchy(Exception):
    def refuse(self, *args):
        raise RuntimeError("do not touch")

    __getattribute__ = __setattr__ = __str__ = __repr__ = __bool__ = __eq__ = refuse
    __hash__ = with_traceback = refuse


class Unsplittable(ExceptionGroup):
    def __new__(cls):
        return super().__new__(cls, "", [ValueError("inside")])

    def split(self, kind):
        raise KeyError


class HasItsOwnSplit(Exception):
    def split(self, separator):
        return separator, None


class OddGroup(BaseExceptionGroup):
    def __new__(cls, *members):
        return super().__new__(cls, "", members)

    def split(self, kind):
        raise KeyError


KINDS = [HasItsOwnSplit, JsonBody, Frozen, Empty, Touchy, Unsplittable]


@pytest.fixture
def logged():
    """The log as a file would have it. Pytest's own handler re-raises what formatting raises."""
    lines = []
    handler, logger = logging.Handler(), logging.getLogger("nursery_guard")
    handler.emit = lambda record: lines.append(handler.format(record))
    logger.addHandler(handler)
    logger.propagate = False
    yield lines
    logger.propagate = True
    logger.removeHandler(handler)


async def as_result(root, error):
    await spawn_subagent(root, fail, error)


async def as_linked(root, error):
    start_subagent(root, fail, error, linked=True)


async def through_every_block(root, error):
    with root.observe(id), root.reserve(usd=1), root.throttled():
        async with root.waiting(), Capacity().permit(None), root.expense():
            raise error


async def while_stopping(root, error):
    root.cancel()
    raise error


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", [as_result, as_linked, through_every_block, while_stopping])
def test_an_exception_comes_out_as_itself(kind, way, logged):
    error, seen = kind(), []

    async def main():
        try:
            async with open_session(budget=Budget(usd=1), observers=[seen.append]) as root:
                await way(root, error)
        except Exception as caught:
            assert_no_leaks(root)
            return id(caught)

    assert trio.run(main) == id(error)
    name = "ValueError" if kind is Unsplittable else kind.__name__
    assert of_kind(seen, events.Closed)[0].error.startswith(name)
    assert logged == []


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("raiser", ["child", "observer", "callback"])
def test_an_exception_with_nowhere_to_go_is_logged_with_its_traceback(kind, raiser, logged):
    def broken(*args):
        raise kind()

    async def main():
        async with open_session(observers=[broken] * (raiser == "observer")) as root:
            child = start_subagent(root, broken if raiser == "child" else sleep, 0)
            if raiser == "callback":
                child.on_end(broken)
        assert_no_leaks(root)

    trio.run(main)
    [line] = logged
    assert kind.__name__ in line
    assert "in broken" in line


@pytest.mark.parametrize("stop", [StopIteration(), StopAsyncIteration()], ids=repr)
async def test_what_a_generator_would_wrap_passes_through_too(stop):
    try:
        async with open_session() as root:
            with root.throttled():
                raise stop
    except Exception as error:
        caught = error
    assert caught is stop


async def test_a_strange_name_is_only_text():
    class Name(str):
        def __repr__(self):
            raise KeyError

    class Callable:
        __name__ = 7
        __call__ = staticmethod(sleep)

    async with open_session(id="r") as root:
        named = start_subagent(root, fail, KeyError(), name=Name("odd"))
        assert start_subagent(root, Callable(), 0).name == "subagent"
        with pytest.raises(KeyError):
            await named.result()
    assert repr(named) == "<Subagent 'odd' (r.1) failed>"


@pytest.mark.parametrize(
    ("count", "described"),
    [(1, "KeyError: 0"), (2, "KeyError: 0; KeyError: 1"), (5, "KeyError: 2; and 2 more")],
)
async def test_a_group_is_described_by_its_causes(count, described):
    group = ExceptionGroup("outer", [ExceptionGroup("inner", [KeyError(n)]) for n in range(count)])
    seen = []
    async with open_session(observers=[seen.append]) as root:
        with pytest.raises(ExceptionGroup):
            await spawn_subagent(root, fail, group)
    error = of_kind(seen, events.Ended)[0].error
    assert error.startswith("KeyError: 0")
    assert error.endswith(described)


async def test_an_interrupt_is_found_in_a_group_that_cannot_be_split(logged):
    with pytest.raises(SystemExit):
        async with open_session() as root:
            start_subagent(root, fail, OddGroup(ValueError("first"), SystemExit()))
    assert [line.splitlines()[-1] for line in logged] == ["ValueError: first"]


async def test_a_base_group_of_ordinary_errors_is_an_ordinary_failure():
    group = OddGroup(ValueError())
    async with open_session() as root:
        with pytest.raises(OddGroup):
            await spawn_subagent(root, fail, group)
