import contextlib
import json
import os
import pickle

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nursery_guard import Limits, NurseryGuardError, State, events
from nursery_guard._observe.trace import decoding
from nursery_guard._observe.trace.schema import KINDS, MAX_LINE
from nursery_guard._observe.trace.trace_reading import Parser
from nursery_guard.approval import Answer
from nursery_guard.trace import TraceError, read_trace
from tests.observe.trace import EVENTS, SAMPLE, feed, rows_of

ROWS = rows_of(SAMPLE)
TEXT = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FIRST = TEXT.encode().splitlines(keepends=True)[0]
ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def parse(*pieces):
    parser = Parser("t")
    read = [event for piece in pieces for event in feed(parser, piece)]
    return read + [entry.event for entry in parser.finish()]


def line(of, **changes):
    row = next(row for row in ROWS if row["kind"] == of) | changes
    return json.dumps({key: value for key, value in row.items() if value is not ...}).encode()


def test_a_version_1_file_still_opens():
    read = list(read_trace(SAMPLE))
    assert read == EVENTS
    assert read[3].state is State.RUNNING
    assert read[6].answer is Answer.DENY


@attrs.frozen(kw_only=True)
class LaterCharged(events.Charged):
    currency: str = "usd"
    tags: tuple[str, ...] = attrs.Factory(tuple)


@attrs.frozen(kw_only=True)
class LaterLimits(Limits):
    resumes: int | None = 7


def test_a_field_that_is_added_with_a_default_leaves_old_traces_readable(monkeypatch):
    monkeypatch.setitem(KINDS, "charged", LaterCharged)
    monkeypatch.setattr(decoding, "Limits", LaterLimits)
    monkeypatch.setattr(decoding, "_reader", decoding._reader.__wrapped__)
    read = list(read_trace(SAMPLE))
    assert (len(read), read[0].limits.resumes) == (len(EVENTS), 7)
    assert (read[11].tokens, read[11].currency, read[11].tags) == (900, "usd", ())
    [newer] = parse(line("charged", currency=None, tags=["a"]))
    assert (newer.currency, newer.tags) == ("usd", ("a",))
    with pytest.raises(TraceError, match="tags must be"):
        parse(line("charged", tags=5))


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", " \t\n\n  ", "\n\ufeff"])
def test_a_file_is_taken_as_people_save_it_in_pieces_of_any_size(encoding, newline):
    data = ("\ufeff" + TEXT.strip().replace("\n", newline)).encode(encoding)
    assert parse(data) == EVENTS
    assert parse(*(data[at : at + 3] for at in range(0, len(data), 3))) == EVENTS


@pytest.mark.parametrize("data", [b"", b"\n", b"\xef\xbb\xbf", b"\xff\xfe", b"{", b"\0" * 99])
def test_a_file_with_no_row_has_no_events(data):
    assert parse(data) == []


@pytest.mark.parametrize(
    ("encoding", "padding"),
    [("utf-8", 0), ("utf-8", 9), ("escaped", 0), ("escaped", 9), ("utf-16-le", 0)],
)
def test_a_last_line_may_be_cut_off_anywhere(encoding, padding):
    last = json.dumps(ROWS[2] | {"x": [-1e-7, '}"', None]}, ensure_ascii=encoding == "escaped")
    encoding = encoding.replace("escaped", "utf-8")
    start, end = ("\ufeff" + FIRST.decode()).encode(encoding), last.encode(encoding)
    for length in range(len(end) - len("}".encode(encoding)) + 1):
        assert parse(start + end[:length] + b"\0" * padding) == EVENTS[:1]
    assert parse(start + end + b"\0" * padding) == [EVENTS[0], EVENTS[2]]


def test_a_line_is_held_back_until_it_is_finished():
    parser = Parser("t")
    assert [feed(parser, piece) for piece in (FIRST[:-1], b"", b"\n{")] == [[], [], EVENTS[:1]]


def test_it_streams(path):
    os.mkfifo(path)
    with open(path, "r+b", buffering=0) as pipe, contextlib.closing(read_trace(path)) as events:
        pipe.write(FIRST)
        assert next(events) == EVENTS[0]


def test_unknown_kinds_and_columns_are_skipped():
    later = b'{"version": 1, "kind": "invented_later", "time": "any"}\n'
    assert parse(later, line("opened", colour={"of": [1]}, limits=3)) == EVENTS[:1]


FAULTS = {
    "not JSON: Expecting value at column 1": b"hello",
    "not JSON: Expecting value at column 7": b'{"a": oops, "b": 1}',
    "more follows the JSON value, at column 3": b"{} {}",
    "not UTF-8 text": b'{"name": "Zo\xeb"}',
    "holds NUL bytes": b"\0\0\0" + line("opened"),
    "a row must be a JSON object, not [1]": b"[1]",
    "the row has no 'version'": b"{}",
    "the row has no 'kind'": line("opened", kind=...),
    "the row has no 'time'": line("opened", time=...),
    "the row has no 'limit_tree'": line("opened", limit_tree=...),
    "version 2, and this release reads only version 1": b'{"version": 2}',
    "version must be 1, not True": line("opened", version=True),
    "version must be 1, not '1'": line("opened", version="1"),
    "kind must be text, not []": line("opened", kind=[]),
    "session_id must be text, not 1234": line("opened", session_id=1234),
    "root_id must be text, not 7.1": line("opened", root_id=7.1),
    "name must be text, not None": line("admitted", name=None),
    "model must be text, not 5": line("admitted", model=5),
    "task must be text, not 0": line("asked", task=0),
    "is_monitor must be true or false, not 0": line("admitted", is_monitor=0),
    "depth must be from 1 to 10, not 11": line("opened", limit_depth=11),
    "limit_tree must be a whole number": line("opened", limit_tree="5"),
    "gate must be one of depth, tree, budget, breadth, live, monitors": line("refused", gate="x"),
    "answer must be one of Allow once, ": line("answered", answer=["Deny"]),
    "state must be one of completed, failed, cancelled, timed_out": line("ended", state="running"),
    "state must be one of queued, running, waiting, stopping": line(
        "state_changed", state="failed"
    ),
    "partial_json is not valid": line("progress", partial_json="{"),
    "a number has too many digits": b'{"a": ' + b"9" * 5000 + b"}",
    "nested deeper than the limit of 100 levels": b'{"a":' + b"[" * 100 + b"]" * 100 + b"}",
    "nested deeper": b"[" * 200_000,
}


@pytest.mark.parametrize("end", [b"", b"\n" + FIRST], ids=["last", "middle"])
@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_named_with_its_file_and_line_after_the_events_before_it(path, cause, end):
    path.write_bytes(FIRST + b"\r\n" + FAULTS[cause] + end)
    events = read_trace(path)
    assert next(events) == EVENTS[0]
    with pytest.raises(TraceError) as caught:
        next(events)
    assert str(caught.value).startswith(f"{path}: line 3: ")
    assert cause in str(caught.value)


@pytest.mark.parametrize("column", ["tokens", "usd"])
@pytest.mark.parametrize("value", ['"5"', "true", "null", "-1", "NaN", "1e999", "1e19", "9" * 400])
def test_a_number_must_be_one_and_within_bounds(column, value):
    with pytest.raises(TraceError, match=f"line 1: {column} must be a (whole )?number"):
        parse(line("charged", **{column: "?"}).replace(b'"?"', value.encode()))


def test_a_whole_number_may_have_a_point_but_no_fraction():
    assert repr(parse(line("charged", tokens=5.0))[0].tokens) == "5"
    with pytest.raises(TraceError, match=r"not 5\.5"):
        parse(line("charged", tokens=5.5))


def test_a_torn_line_that_is_not_the_last_is_an_error():
    with pytest.raises(TraceError, match="line 1: not JSON: Unterminated string"):
        parse(FIRST[:5], b"\n", FIRST)


def test_a_bad_byte_in_utf_16_is_an_error_of_its_line():
    data = ("\ufeff" + TEXT.replace("🌊", "\ud800")).encode("utf-16-le", "surrogatepass")
    with pytest.raises(TraceError, match="line 3: "):
        parse(data)


def test_a_line_may_reach_the_limits():
    deep = line("opened", extra=json.loads("[" * 99 + "]" * 99), text="[{" * 200)
    assert parse(deep.ljust(MAX_LINE), b"\n") == EVENTS[:1]


@pytest.mark.parametrize("end", [b" ", b" \n"])
def test_a_longer_line_is_refused_without_waiting_for_its_end(end):
    parser = Parser("t")
    feed(parser, FIRST + b" " * MAX_LINE)
    with pytest.raises(TraceError, match="line 2: longer than the limit of 16,777,216 bytes"):
        feed(parser, end)


def test_the_error_is_printable_has_fields_and_pickles():
    with pytest.raises(NurseryGuardError) as caught:
        feed(Parser("a\x1b"), line("opened", time="\x1b" * 9999) + b"\n")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.path, error.line, str(error).isprintable()) == ("a\x1b", 1, True)
    assert len(str(error)) < 150


def test_a_missing_file_is_an_os_error(path):
    with pytest.raises(FileNotFoundError):
        list(read_trace(path))


def test_any_value_in_any_column_gives_an_event_or_a_trace_error():
    for row in ROWS:
        for column in row:
            for value in (None, True, -1, 0, 0.5, 10**400, float("nan"), "", [], {}):
                with contextlib.suppress(TraceError):
                    assert len(parse(json.dumps(row | {column: value}).encode())) <= 1


@given(st.sampled_from(ENCODINGS), st.integers(0, 900), st.binary(max_size=9), st.integers(0, 999))
def test_any_damage_gives_events_or_a_trace_error(encoding, at, damage, length):
    data = ("\ufeff" + TEXT).encode(encoding)
    with contextlib.suppress(TraceError):
        assert len(parse(data[:at], damage, data[at : at + length])) <= len(EVENTS)
