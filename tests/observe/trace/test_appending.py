"""Adding runs to a file that already holds some."""

import sys

import pytest
import trio

from nursery_guard import events
from nursery_guard._observe.trace import file, writing
from nursery_guard.trace import TraceError, open_trace, read_trace
from tests.observe.trace import EVENTS, SAMPLE

STORED = SAMPLE.read_bytes()
NEW = events.Progress(session_id="new", time=1)


async def append(path, *some):
    async with open_trace(path, append=True) as trace:
        for event in some:
            trace(event)


@pytest.mark.parametrize(
    ("before", "kept"),
    [
        (None, []),
        (b"", []),
        (STORED, EVENTS),
        (b"\xef\xbb\xbf" + STORED.replace(b"\n", b"\r\n"), EVENTS),
        (STORED[:-1], EVENTS),
        (STORED[:-1] + b"\0" * 50, EVENTS),
        (STORED + b"\0" * 50, EVENTS),
        (STORED[:-20], EVENTS[:-1]),
        (STORED[:-20] + b"\0" * 50, EVENTS[:-1]),
        (STORED[:20], []),
    ],
    ids=range(10),
)
async def test_earlier_runs_are_kept_however_the_file_ends(path, before, kept):
    if before is not None:
        path.write_bytes(before)
    await append(path, NEW)
    await append(path, NEW)
    assert list(read_trace(path)) == [*kept, NEW, NEW]
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    "before",
    [b"my notes", STORED.decode().encode("utf-16"), STORED.decode().encode("utf-16-le")],
    ids=["notes", "utf-16", "unmarked"],
)
async def test_a_file_that_could_not_be_read_afterwards_is_left_as_it_is(path, before):
    path.write_bytes(before)
    path.chmod(0o644)
    with pytest.raises(TraceError, match="not a trace in UTF-8"):
        await append(path, NEW)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (before, 0o644)


@pytest.mark.skipif(sys.platform == "win32", reason="it has no shared locks")
async def test_a_row_that_another_appender_is_still_writing_is_not_taken_for_a_torn_one(path):
    other = file.File(str(path), append=True)
    other.write(STORED[:-20])
    async with open_trace(path, append=True) as trace:
        other.write(STORED[-20:])
        other.close()
        trace(NEW)
    assert list(read_trace(path)) == [*EVENTS, NEW]


async def test_appenders_side_by_side_never_split_each_others_rows(path, monkeypatch):
    monkeypatch.setattr(writing, "_CHUNK", 250)
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(append, path, *[NEW] * 300)
    assert list(read_trace(path)) == [NEW] * 900


def test_append_must_be_a_bool(path):
    with pytest.raises(TypeError, match="append"):
        open_trace(path, append="no")
