import codecs
import json
import os
import re
import threading

import pytest
import trio

from nursery_guard import open_session
from nursery_guard._delegation.workspace import folder as _folder
from nursery_guard._delegation.workspace import queries, walk
from nursery_guard._util.blocking import Abandoned
from nursery_guard.agents import Agent
from nursery_guard.tools import Toolset
from nursery_guard.workspace import workspace_tools

EACH_TOOL = pytest.mark.parametrize(
    ("tool", "arguments"),
    [("list_files", {}), ("read_file", {}), ("search_files", {"text": "secret"})],
)


@pytest.fixture
def ws(tmp_path):
    """The workspace. Beside it is a folder whose name begins the same way."""
    write(tmp_path, {"ws/src/a.py": "one\nTwo tides\n", "ws/b.txt": "tides\n"})
    write(tmp_path, {"ws-private/key": "secret\n"})
    return tmp_path / "ws"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


async def call(ws, tool, **arguments):
    with trio.fail_after(60):
        async with open_session() as root:
            return await Toolset(root, tools=workspace_tools(ws)).call(root, tool, arguments)


async def answer(ws, tool, **arguments):
    result = await call(ws, tool, **arguments)
    assert not result.is_error, result.text
    return result.text


async def refusal(ws, tool, **arguments):
    result = await call(ws, tool, **arguments)
    assert result.is_error, result.text
    assert " failed: " not in result.text  # which is how an unforeseen exception shows
    return result.text


async def pages(ws, tool, **arguments):
    """Go on as each answer says to."""
    found = []
    while len(found) < 100:
        text = await answer(ws, tool, **arguments)
        assert "delegation_read" not in text
        page, more, how = text.partition("[Not finished. To go on, repeat the call with ")
        found.append(page.removesuffix("\n"))
        if not more:
            return found
        arguments |= {k: json.loads(v) for k, v in re.findall(r'(\w+)=(\d+|"(?:\\.|[^"])*")', how)}
    pytest.fail("it never finishes")


def rows(found):
    return [row for page in found for row in page.split("\n") if row and row[0] != "["]


@pytest.mark.parametrize(
    ("name", "error"), [("nowhere", FileNotFoundError), ("b.txt", NotADirectoryError)]
)
def test_anything_but_a_folder_is_an_error_at_once(ws, name, error):
    with pytest.raises(error, match=f"cannot use '.*{name}' as a workspace"):
        workspace_tools(ws / name)


async def test_only_an_agent_with_read_access_has_the_tools(ws):
    async def look(session, prompt):
        return (await toolset.call(session, "read_file", {"path": "b.txt"})).text

    agents = [Agent("with", "", look, access={"read"}), Agent("without", "", look)]
    async with open_session() as root:
        toolset = Toolset(root, agents, tools=workspace_tools(ws))
        said = [await (await toolset.agents.start(root, a.name, "go")).result() for a in agents]
    assert said[0] == "1\ttides"
    assert "lack the access" in said[1]
    assert [tool.access for tool in workspace_tools(ws)] == [{"read"}] * 3


async def test_a_listing_shows_one_folder_or_with_a_glob_all_below_it(ws):
    assert await answer(ws, "list_files") == "b.txt (6 bytes)\nsrc/"
    for arguments in ({"path": "src/"}, {"path": "src/a.py"}, {"glob": "**/*.py"}):
        assert await answer(ws, "list_files", **arguments) == "src/a.py (14 bytes)"
    assert await answer(ws, "list_files", glob="*.rs") == "[Nothing found.]"


async def test_reading_numbers_the_lines_and_takes_a_range(ws):
    write(ws, {"empty": ""})
    assert await answer(ws, "read_file", path="src/a.py") == "1\tone\n2\tTwo tides"
    assert await answer(ws, "read_file", path="src/a.py", line=2, column=5) == "2\ttides"
    assert await pages(ws, "read_file", path="src/a.py", limit=1) == ["1\tone", "2\tTwo tides"]
    assert await answer(ws, "read_file", path="empty") == "[The file is empty.]"


async def test_a_search_gives_paths_and_lines_in_order(ws):
    second = "src/a.py:2: Two tides"
    assert await answer(ws, "search_files", text="tides") == f"b.txt:1: tides\n{second}"
    for arguments in ({"path": "src"}, {"path": "src/a.py"}, {"glob": "*.py"}):
        assert await answer(ws, "search_files", text="tides", **arguments) == second
    assert await answer(ws, "search_files", text="TWO", ignore_case=True) == second
    assert "No match" in await answer(ws, "search_files", text="TWO")


@pytest.mark.parametrize(
    ("line", "text"),
    [("Straße", "STRASSE"), ("STRASSE", "straße"), ("ΟΔΟΣ", "οδος"), ("İzmir", "izmir")],
)
async def test_case_is_ignored_in_any_script(ws, line, text):
    write(ws, {"f": line})
    assert await answer(ws, "search_files", text=text, ignore_case=True) == f"f:1: {line}"


@pytest.mark.parametrize("before", [1000, 3998])
async def test_a_column_counts_the_files_characters_when_case_is_ignored(ws, before):
    write(ws, {"f": "ß" * before + "Maße" + "-" * 200})
    found = await answer(ws, "search_files", text="MASSE", ignore_case=True)
    assert found == f"f:1:{before + 1}: …{'ß' * 150}Maße{'-' * 150}…"


@EACH_TOOL
async def test_no_tool_queues_behind_the_users_threads(ws, tool, arguments):
    users = trio.to_thread.current_default_thread_limiter()
    users.total_tokens = 1
    async with users:
        assert await answer(ws, tool, path="b.txt", **arguments)


async def test_no_pattern_can_make_a_search_backtrack(ws):
    write(ws, {"a" * 200: "a" * 200 + "\n(a+)+b\n"})
    assert (await answer(ws, "search_files", text="(a+)+b")).endswith("a:2: (a+)+b")
    assert await answer(ws, "list_files", glob="*a" * 50 + "*b") == "[Nothing found.]"


@pytest.mark.parametrize(
    ("tool", "arguments", "says"),
    [
        ("read_file", {"path": "nope"}, "'nope' does not exist"),
        ("read_file", {"path": "b.txt/x"}, "does not exist"),
        ("read_file", {"path": "src"}, "'src' is a folder"),
        ("read_file", {"path": "b.txt", "line": 2}, "ends before that"),
        ("read_file", {"path": "b.txt", "line": 10**30}, "ends before that"),
        ("read_file", {"path": "b.txt", "line": 0}, "line must be 1 or more"),
        ("read_file", {"path": "b.txt", "limit": -1}, "limit must be 1 or more"),
        ("read_file", {"path": "b.txt\0"}, "a character that no file name can"),
        ("read_file", {"path": r"\x00"}, "a character that no file name can"),
        ("read_file", {"path": "\ud800"}, "a character that no file name can"),
        ("read_file", {"path": "x" * 300}, "name too long"),
        ("list_files", {"path": "x/" * 3000}, "4096 characters at most"),
        ("list_files", {"glob": "src/*.py"}, "Put folders in path"),
        ("search_files", {"text": "x", "path": "nope"}, "does not exist"),
        ("search_files", {"text": ""}, "part of one line"),
        ("search_files", {"text": "a\nb"}, "part of one line"),
    ],
)
async def test_a_bad_call_says_what_is_wrong(ws, tool, arguments, says):
    text = await refusal(ws, tool, **arguments)
    assert says in text
    assert str(ws.parent) not in text


@EACH_TOOL
async def test_a_path_outside_is_refused_alike_whether_or_not_it_exists(ws, tool, arguments):
    private = ws.with_name("ws-private")
    paths = ["..", "../ws-private/key", "src/../../nope", f"{private}/key", f"{ws}/../nope"]
    texts = {await refusal(ws, tool, path=path, **arguments) for path in paths}
    assert len(texts) == 1
    assert "outside the workspace" in texts.pop()


@EACH_TOOL
async def test_a_link_outside_is_refused_alike_wherever_it_leads(ws, tool, arguments):
    (ws.parent / "loop").symlink_to("loop")
    private, texts = ws.with_name("ws-private"), set()
    for target in (private, private / "key", "../ws-private/key", "../nope", "../loop"):
        (ws / "link").symlink_to(target)
        for path in ("link", "link/key"):
            texts.add((await refusal(ws, tool, path=path, **arguments)).removeprefix(f"'{path}'"))
        (ws / "link").unlink()
    assert len(texts) == 1
    assert "outside the workspace" in texts.pop()


async def test_going_through_the_tree_follows_no_link_out(ws):
    (ws / "src/folder").symlink_to("../../ws-private")
    (ws / "src/file").symlink_to("../../ws-private/key")
    listed = await answer(ws, "list_files", glob="*")
    searched = await answer(ws, "search_files", text="secret")
    assert searched.startswith("[No match")
    for text in (listed, searched):
        assert "src/file (leads outside the workspace)" in text
        assert not re.search("key|private|secret", text)


@EACH_TOOL
async def test_a_loop_of_links_is_refused(ws, tool, arguments):
    (ws / "loop").symlink_to("loop")
    (ws / "out").symlink_to("../ws-private")
    (ws / "masked").symlink_to("loop/../out/key")  # realpath stops resolving at a loop
    for path in ("loop", "masked"):
        await refusal(ws, tool, path=path, **arguments)


async def test_a_very_long_chain_of_links_is_refused(ws):
    for n in range(1100):
        (ws / str(n)).symlink_to(str(n + 1))
    assert re.search("cannot be followed|does not exist", await refusal(ws, "read_file", path="0"))


@pytest.mark.parametrize(("swapped", "target"), [("src", "."), ("src/a.py", "a.py")])
async def test_a_link_made_just_after_the_check_is_not_followed(ws, swapped, target, monkeypatch):
    write(ws.parent, {"ws-private/a.py": "secret"})
    real_open = _folder._open

    def swap_then_open(name, *args):
        if name == (ws / swapped).name:
            (ws / swapped).rename(ws / "old")
            (ws / swapped).symlink_to(ws.with_name("ws-private") / target)
        return real_open(name, *args)

    monkeypatch.setattr(_folder, "_open", swap_then_open)
    assert "secret" not in await refusal(ws, "read_file", path="src/a.py")


async def test_links_and_paths_that_stay_inside_work(ws):
    alias = ws.with_name("alias")
    alias.symlink_to(ws)
    (ws / "src/up").symlink_to("..")
    (ws / "round").symlink_to("../ws/b.txt")
    (ws / "whole").symlink_to(alias / "b.txt")
    for path in ("src/up/b.txt", "round", "whole", "./src/../b.txt", ws / "b.txt", alias / "b.txt"):
        assert await answer(alias, "read_file", path=str(path)) == "1\ttides"
    assert await answer(ws, "search_files", text="tides", glob="[br]*") == (
        "b.txt:1: tides\nround:1: tides\n"
        "[Not searched: src/up/ (is entered only if given as path).]"
    )
    assert "src/up/b.txt:1" in await answer(ws, "search_files", text="tides", path="src/up")


async def test_a_relative_workspace_stays_put_when_the_process_moves(ws, monkeypatch):
    monkeypatch.chdir(ws)
    tools = workspace_tools(".")
    monkeypatch.chdir(ws.with_name("ws-private"))
    async with open_session() as root:
        assert "b.txt" in (await Toolset(root, tools=tools).call(root, "list_files")).text


async def test_a_fifo_is_named_and_never_opened(ws, monkeypatch):
    os.mkfifo(ws / "fifo")
    opened, real_open = [], _folder._open
    monkeypatch.setattr(_folder, "_open", lambda *args: opened.append(args[0]) or real_open(*args))
    assert "not a regular file" in await refusal(ws, "read_file", path="fifo")
    assert "fifo (is not a regular file)" in await answer(ws, "list_files")
    assert "fifo (is not a regular file)" in await answer(ws, "search_files", text="x")
    assert "fifo" not in opened


async def test_a_file_that_becomes_a_fifo_just_before_it_is_opened_does_not_block(ws, monkeypatch):
    os.mkfifo(ws / "fifo")
    real_open = _folder._open
    monkeypatch.setattr(_folder, "_open", lambda _, parent: real_open("fifo", parent))
    assert "not a regular file" in await refusal(ws, "read_file", path="b.txt")


async def test_a_search_names_what_it_passed_over(ws):
    write(ws, {"image": b"tides\0\xff", ".git/log": "tides"})
    assert (await answer(ws, "search_files", text="tides")).endswith(
        "tides\n[Not searched: .git/ (is entered only if given as path); "
        "image (is binary, or UTF-16 without a byte order mark).]"
    )
    assert await answer(ws, "search_files", text="tides", path=".git") == ".git/log:1: tides"
    assert "is binary" in await refusal(ws, "read_file", path="image")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
async def test_a_file_as_people_save_it_reads_like_a_clean_one(ws, encoding, newline):
    write(ws, {"f": "\ufeffzwölf\n\n\t🌊\f x".replace("\n", newline).encode(encoding)})
    assert await answer(ws, "read_file", path="f") == "1\tzwölf\n2\t\n3\t\t🌊\f x"
    assert await answer(ws, "search_files", text="ZWÖLF", ignore_case=True) == "f:1: zwölf"


@pytest.mark.parametrize("data", [b"caf\xe9", codecs.BOM_UTF16_LE + b"c\0a\0f\0e"])
async def test_bytes_that_are_not_valid_are_marked_and_explained(ws, data):
    write(ws, {"f": data})
    assert (await answer(ws, "read_file", path="f")).startswith("1\tcaf\ufffd\n[\ufffd stands for")


@pytest.mark.parametrize("name", ["a\nb", "a\\nb", "\x1b[2J", "9\u202fAM", "caf\udce9", "é 🌊"])
async def test_any_name_is_listed_on_one_line_and_can_be_read_by_that_spelling(tmp_path, name):
    write(tmp_path, {name: "x"})
    shown = (await answer(tmp_path, "list_files")).removesuffix(" (1 bytes)")
    assert shown.isprintable()
    assert await answer(tmp_path, "read_file", path=shown) == "1\tx"


async def test_a_long_file_is_read_in_pages_that_lose_nothing(ws):
    write(ws, {"f": "".join(f"line {n}\r\n" for n in range(1, 6001))})
    found = await pages(ws, "read_file", path="f")
    assert len(found) > 3
    assert rows(found) == [f"{n}\tline {n}" for n in range(1, 6001)]


async def test_a_far_line_is_found_among_empty_ones(ws):
    write(ws, {"f": "\n" * 200_000 + "far"})
    assert await answer(ws, "read_file", path="f", line=200_001) == "200001\tfar"


async def test_a_very_long_line_is_read_in_pages_that_lose_nothing(ws):
    line = "é".join(map(str, range(12_000)))
    write(ws, {"f": line})
    found = await pages(ws, "read_file", path="f")
    assert len(found) > 3
    assert "".join(page.removeprefix("1\t") for page in found) == line


@pytest.mark.parametrize("before", [0, 3998, 4000, 50_000])
async def test_a_match_in_a_very_long_line_has_its_column_and_surroundings(ws, before):
    write(ws, {"f": "\n" + "." * before + "moons" + "." * 9000 + "moons"})
    found = await answer(ws, "search_files", text="moons")
    assert re.fullmatch(rf"f:2:{before + 1}: …\.{{,150}}moons\.{{150}}…", found)
    shown = await answer(ws, "read_file", path="f", line=2, column=before + 1)
    assert shown.startswith("2\tmoons...")


async def test_a_huge_file_costs_only_what_is_read(ws):
    write(ws, {"huge": "text\n" * 10_000})
    os.truncate(ws / "huge", 2**36)
    assert "Not finished" in await answer(ws, "read_file", path="huge")
    assert "Not finished" in await answer(ws, "search_files", text="text")
    (ws / "huge").unlink()


@pytest.mark.parametrize(("limit", "value"), [("PAGE", 40), ("MAX_ENTRIES", 2), ("MAX_LINES", 3)])
async def test_at_any_limit_a_search_or_listing_goes_on_and_loses_nothing(
    tmp_path, limit, value, monkeypatch
):
    names = ["a/b/c/1", "a/b/c/2", "a/b/c/3", "a/b/c/4", "a/b/c/5", "a/z", "a-b", 'q"\n', "z/1"]
    write(tmp_path, dict.fromkeys(names, "hit\nmiss\nhit\nhit\n"))
    calls = [
        ("search_files", {"text": "hit"}),
        ("search_files", {"text": "hit", "path": "a-b"}),
        ("list_files", {"glob": "*"}),
        ("list_files", {"path": "a/b/c"}),
    ]
    whole = [await pages(tmp_path, tool, **arguments) for tool, arguments in calls]
    monkeypatch.setattr(queries, limit, value)
    monkeypatch.setattr(walk, limit, value, raising=False)
    paged = [await pages(tmp_path, tool, **arguments) for tool, arguments in calls]
    assert [len(rows(found)) for found in whole] == [27, 3, 13, 5]
    assert list(map(rows, paged)) == list(map(rows, whole))
    assert len(paged[0]) > 5


async def test_going_on_from_a_file_that_has_since_gone_loses_nothing(tmp_path, monkeypatch):
    write(tmp_path, dict.fromkeys(["a/1", "b", "c", "d"], ""))
    for module in (queries, walk):
        monkeypatch.setattr(module, "MAX_ENTRIES", 2)
    found = await pages(tmp_path, "list_files", glob="*", start="a/2")
    assert [row[0] for row in rows(found)] == ["b", "c", "d"]


async def test_folders_that_are_passed_over_do_not_crowd_a_listing(ws):
    write(ws, {f"{n}/__pycache__/x.py": "" for n in range(8)})
    found, note = (await answer(ws, "list_files", glob="*.py")).split("\n")
    assert found == "src/a.py (14 bytes)"
    assert note.endswith("; 4/__pycache__/ (is entered only if given as path); and 3 more.]")


async def test_a_very_deep_tree_says_where_to_go_on(ws):
    write(ws, {"d/" * 60 + "f": "moons"})
    assert "d/" * 50 + " (is entered only" in await answer(ws, "search_files", text="moons")
    assert (await answer(ws, "search_files", text="moons", path="d/" * 50)).endswith("f:1: moons")


async def test_a_cancel_returns_at_once_and_the_thread_stops(ws, monkeypatch):
    started, resume, ends = threading.Event(), threading.Event(), []
    real_pieces = queries.pieces

    def stalled(*args):
        started.set()
        resume.wait(60)
        try:
            yield from real_pieces(*args)
        except BaseException as error:
            ends.append(type(error))
            raise
        finally:
            started.clear()

    monkeypatch.setattr(queries, "pieces", stalled)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: call(ws, "read_file", path="b.txt"))
        await trio.to_thread.run_sync(started.wait, 60)
        nursery.cancel_scope.cancel()
    resume.set()
    while started.is_set():  # noqa: ASYNC110
        await trio.sleep(0.005)
    assert ends == [Abandoned]


async def test_no_call_leaves_a_descriptor_open(ws):
    write(ws, {"image": b"\0", "src/many": "x\n" * 9000})
    before = len(os.listdir("/dev/fd"))
    for path in (".", "image", "src/many", "src/nope/x"):
        await call(ws, "list_files", path=path, glob="*")
        await call(ws, "read_file", path=path)
        await call(ws, "search_files", path=path, text="x")
    assert len(os.listdir("/dev/fd")) == before
