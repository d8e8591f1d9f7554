"""Texts aimed at each reader's patterns, loops and libraries. A shape takes a size in bytes."""

import itertools
import json


def repeated(unit, before="", after=""):
    """A `unit` that is a function gives each copy from its number."""

    def shape(size):
        room = size - len(before.encode()) - len(after.encode())
        if isinstance(unit, str):
            return before + unit * (room // len(unit.encode())) + after
        units = []
        for text in map(unit, itertools.count(1)):
            if (room := room - len(text.encode())) < 0:
                break
            units.append(text)
        return before + "".join(units) + after

    return shape


def halves(first, second):
    """For whatever would do the work of the first half again for each part of the second."""
    return lambda size: first(size // 2) + second(size // 2)


def event(kind, id, time=0, **columns):
    row = {"version": 1, "kind": kind, "session_id": id, "run": 1, "time": time}
    row |= {"root_id": "0"} | columns
    return json.dumps(row, separators=(",", ":")) + "\n"


def admitted(id, parent, time=0, name="", model=None):
    counts = dict.fromkeys(("parent_run", "depth", "running", "live", "started", "monitors"), 1)
    columns = {"parent_id": parent, "name": name, "model": model, "is_monitor": False}
    return event("admitted", id, time, **columns, **counts)


def charged(id, model=None):
    return event("charged", id, model=model, usd=1, tokens=1)


def changed(id, time, **columns):
    return event("state_changed", id, time, previous="queued", state="running", **columns)


_PARTS = ".a" * 48
_SECTION = '{"background_task":{'
_PHASE = "---\n---\n## Phase 1: A [PENDING]\n"
_TASK = _PHASE + "- [ ] 1.1 "
_TABLE = "## Context & Decisions\n|Decision|Rationale|Source|"
_FIELDS = "# T\n**ID:** a-b-c\n**Agent:** a\n**Status:** error\n**Started:** 2026-03-04T10:15Z\n"
_OPEN, _CLOSE = "<task-notification>", "</task-notification>"
_REASON = "Over-limit reason:"
_LADDER = "".join(admitted(str(n), str(n - 1)) for n in range(32))

SHAPES = {
    "TOML config": {
        "one dotted key": repeated("a.", after="a=1"),
        "longest keys in the deepest table": repeated(
            lambda n: f"k{n}{_PARTS}=1\n", f"[a{_PARTS}]\n"
        ),
        "many tables": repeated(lambda n: f"[agents.a{n}]\n"),
        "keys in a table with a long name": halves(
            lambda size: "".join(f"[{'a' * (size // 2 - 5)}.{n}]\n" for n in range(2)),
            repeated(lambda n: f"{n:x}=1\n"),
        ),
        "keys in a table with the longest name": repeated(
            lambda n: f"{n:x}=1\n", "".join(f"[{'a' * 9998}.{n}]\n" for n in range(2))
        ),
        "arrays of tables": repeated("[[a]]\n[[a.b]]\n"),
        "one inline table": repeated(lambda n: f"k{n}.a=[],", "a={", "z=1}"),
        "deep nesting": repeated("[", "a="),
        "one number": repeated("f", "[limits]\ntree=0x"),
        "quotes after dots": repeated(r".\"", 'a="', '"'),
        "unknown keys": repeated(lambda n: f"{n:x}=1\n", "[clocks]\n"),
        "long unknown keys": repeated(lambda n: f"{'timeout_' * 12}{n}=1\n", "[clocks]\n"),
        "wrong values": repeated(lambda n: f"{n:x}={{}}\n", "[prices]\n"),
    },
    "JSON config": {
        "deep nesting": repeated("["),
        "one number": repeated("f", '{"maxSubagents":0x', "}"),
        "long numbers": repeated("9" * 4000 + ",", '{"a":[', "]}"),
        "comments": repeated("/* ", "{", "*/}"),
        "one key again and again": repeated("a:1,", _SECTION, "}}"),
        "keys under a long key": halves(repeated("a", '{"', '":{'), repeated("a:1,", after="}}")),
        "unknown keys": repeated(lambda n: f"m{n:x}:1,", _SECTION, "}}"),
        "long unknown keys": repeated(lambda n: f"{'TimeoutMs' * 10}{n}:1,", _SECTION, "}}"),
        "wrong values": repeated(lambda n: f"m{n:x}:-1,", _SECTION + "modelConcurrency:{", "}}}"),
    },
    "agent's front matter": {
        label: repeated(unit, f"---\n{before}", f"{after}\n---\n")
        for label, (unit, before, after) in {
            "deep nesting": ("[", "a: ", ""),
            "deepest lists": ("[" * 45 + "]" * 45 + ",", "a: [", "]"),
            "deepest lists, not YAML at the end": ("[" * 45 + "]" * 45 + ",", "a: [", ""),
            "keys that are not YAML": ("a: b: c\n", "", ""),
            "aliases": (lambda n: f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n", "a0: &a0 x\n", ""),
            "one long text": ("a ", "description: ", ""),
            "patterns of tools": (lambda n: f"*{n}*,", "tools: ", ""),
            "open brackets in tools": ("a(", "tools: ", ""),
            "rules": (lambda n: f"{n}: ask,", "permission: {edit: {", "}}"),
            "model aliases": ("a,", "fallback_models: ", ""),
            "one number": ("9", "seed: ", ""),
        }.items()
    },
    "plan": {
        **{
            f"a task of {unit!r}": repeated(unit, _TASK, "x")
            for unit in (" ", "<-", "->*", "<- currant ", "ref:", "ref:a-", "`", "[ ] ", "**", "1")
        },
        **{f"a line of {unit!r}": repeated(unit, _PHASE, "x") for unit in "-#[`1"},
        **{f"a heading of {unit!r}": repeated(unit, "## Phase 1: ") for unit in ("[", "[ ", "_")},
        **{
            f"lines of {unit!r}": repeated(f"{unit}\n", _PHASE)
            for unit in (
                "x",
                "[]",
                "##",
                "```",
                "<!--",
                "-[ ]1.1",
                "-[ ]1.1 <-currant",
                "##phase1:",
            )
        },
        "front matter": repeated("phase:\n", "---\n"),
        "citations": repeated(lambda n: f"ref:a-b-{'c' * (n % 99 + 1)} ", _TASK),
        "rows under a wide header": halves(repeated("a|", _TABLE), repeated("\n|a")),
    },
    "delegation": {
        "blank lines": repeated("\r\n"),
        "one line": repeated("*"),
        "fields": repeated(lambda n: f"**k{n}:**\n", _FIELDS),
        "a body of line ends": repeated(
            "\r", f"{_FIELDS}**Nonblank-Bytes:** 1\n---\n".replace("\n", "\r")
        ),
    },
    "notices": {
        "openings": repeated(_OPEN),
        "small notices": repeated(f"{_OPEN}<type></type>{_CLOSE}"),
        "unclosed tags": repeated("<type>", _OPEN, _CLOSE),
        "entities": repeated("&#1;", f"{_OPEN}<type>", f"</type>{_CLOSE}"),
    },
    "limits, reasons": {
        **{repr(unit): repeated(unit, _REASON) for unit in ("0", "1 ", "|", "\n ", "u\u0308", "ß")},
        "requests": repeated("2 agents "),
        "spaces": repeated(" ", f"{_REASON}2 parallel\n", "x"),
    },
    "view, 3 forms": {
        "blank lines": repeated("\n"),
        "one wide parent": repeated(lambda n: admitted(str(n), "0", n, model=str(n)), _LADDER),
        "one chain": repeated(lambda n: admitted(str(n), str(n - 1), n)),
        "a chain backwards": repeated(lambda n: admitted(str(n), str(n + 1), n)),
        "one id again and again": repeated(lambda n: admitted("a", "a", n)),
        "no starts": repeated(lambda n: changed(str(n), n)),
        "a tree for each row": repeated(lambda n: changed(str(n), n, root_id=None)),
        "as many trees as may be": repeated(lambda n: changed(str(n), n, root_id=str(n % 10_000))),
        "charges at the bottom": repeated(charged("31"), _LADDER),
        "many models": repeated(lambda n: charged("0", str(n)), _LADDER),
        "changes under a long name": halves(
            lambda size: admitted("a", "0", name="\x7f " * (size // 7)),
            repeated(lambda n: changed("a", n)),
        ),
        "one line of lists": repeated("[],", '{"version":1,"kind":"?","a":[', "0]}\n"),
        "long numbers": repeated("9" * 4000 + ",", '{"version":1,"kind":"?","a":[', "0]}\n"),
    },
}
