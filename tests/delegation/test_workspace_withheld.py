"""What the workspace tools keep from a model, and the files that they must not even open."""

import contextlib
import os
import shutil
import sqlite3
import sys

import pytest
import trio

from nursery_guard import open_session
from nursery_guard.tools import Toolset
from nursery_guard.workspace import workspace_tools
from tests.delegation.test_workspace import answer, refusal, write

KEY = "-----BEGIN " + "PRIVATE KEY-----\n" + "A" * 64 + "\n"


@pytest.fixture
def ws(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    (tmp_path / "ws").mkdir()
    return tmp_path / "ws"


async def found(ws, allow=()):
    """The files in which a search finds the word "marked"."""
    async with open_session() as root:
        toolset = Toolset(root, tools=workspace_tools(ws, allow=allow))
        text = (await toolset.call(root, "search_files", {"text": "marked"})).text
    return {row.partition(":")[0] for row in text.split("\n") if row[0] != "["}


def mark(folder, *names):
    write(folder, dict.fromkeys(names, "marked\n"))


@pytest.mark.parametrize(
    "name",
    [
        *(".env", ".ENV", ".envrc", "a/.env.production", "a\nb/.env", "keys/id_ed25519", "tls.key"),
        *(".aws/credentials", "a/.npmrc", ".docker/config.json", ".codex/auth.json"),
        *(".git/config", ".git/modules/a/config", "terraform.tfstate"),
    ],
)
async def test_a_file_of_credentials_is_withheld_and_the_model_is_told(ws, name):
    mark(ws, name)
    assert "is withheld" in await refusal(ws, "read_file", path=name)
    for path in (name, os.path.dirname(name) or "."):
        text = await answer(ws, "search_files", text="mark", path=path)
        assert "is withheld" in text
        assert "marked" not in text
    assert "is withheld" in await answer(ws, "list_files", path=name)


async def test_examples_public_keys_and_code_about_secrets_are_read(ws):
    names = {".env.example", ".env.local.sample", "id_rsa.pub", "secrets.py", "credentials/a.py"}
    mark(ws, *names)
    write(ws, {"pem.py": f"marked = {KEY.splitlines()[0]!r}"})
    assert await found(ws) == {*names, "pem.py"}


@pytest.mark.parametrize("content", [KEY, f'{{"private_key": {KEY!r}}}'])
async def test_a_private_key_is_withheld_under_any_name(ws, content):
    write(ws, {"deploy": content + "marked"})
    assert "private key" in await refusal(ws, "read_file", path="deploy")
    assert await found(ws) == set()
    assert await found(ws, allow=["deploy"]) == {"deploy"}


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("read_file", {}),
        ("read_file", {"column": 12_001}),
        ("search_files", {"text": "before"}),
        ("search_files", {"text": "after"}),
    ],
)
async def test_a_key_that_a_cut_would_halve_stays_hidden(ws, monkeypatch, tool, arguments):
    key = "madeup" + "0123456789" * 3 + "secret"
    monkeypatch.setenv("DEPLOY_TOKEN", key)
    gap = " " * 130
    write(ws, {"bundle.js": f"{'before':>11850}{gap}{key}{gap}{'after':<9000}"})
    text = await answer(ws, tool, path="bundle.js", **arguments)
    assert "[API key]" in text
    assert "0123456789" not in text


async def test_a_workspace_inside_a_folder_of_credentials_is_no_way_round(ws):
    mark(ws, ".kube/config")
    assert await found(ws / ".kube") == set()


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("*.yaml", "!b.yaml"),
        ("*.yaml\n!a", "!sub/"),
        ("a/", "!b.yaml"),
        ("*\n!*/\n!*.txt", ""),
        ("/*\n!/a", "/sub/*\n!/sub/c.txt"),
        ("a/**\n!a/b.yaml", ""),
        ("**/sub/*.txt\nBUILD", "b.yaml/"),
        ("# note\r\n[z-a]\r\n!\r\nbuild  \r\n", "\ufeffsub"),
    ],
)
async def test_what_is_ignored_is_what_git_ignores(ws, outer, inner):
    mark(ws, "b.yaml", "c.txt", "build", "a/b.yaml", "a/c.txt", "a/sub/b.yaml", "a/sub/c.txt")
    write(ws, {".gitignore": outer, "a/.gitignore": inner})
    outside_a_repository = await found(ws)
    git = ["git", "-C", ws]
    await trio.run_process([*git, "init", "-q"])
    listed = await trio.run_process(
        [*git, "ls-files", "-o", "--exclude-standard"], capture_stdout=True
    )
    kept = {name for name in listed.stdout.decode().split() if not name.endswith(".gitignore")}
    assert await found(ws) == outside_a_repository == kept


@pytest.mark.parametrize(
    "files",
    [
        {"ws/.git/HEAD": "", "ws/.gitignore": "/app/local"},
        {"ws/.git/info/exclude": "local"},
        {"ws/.git/HEAD": "", "home/.config/git/ignore": "local"},
        {"ws/.git/HEAD": "", "home/.gitconfig": "[core]\n excludesFile = ~/x\n", "home/x": "local"},
        {"ws/.git": "gitdir: ../g/w\n", "g/w/commondir": "..\n", "g/info/exclude": "local"},
        {"ws/app/.gitignore": "local\r\n".encode("utf-16")},
    ],
)
async def test_every_ignore_file_of_the_repository_counts_in_a_subfolder(ws, files):
    write(ws.parent, files)
    mark(ws, "app/local", "app/code")
    assert await found(ws / "app") == {"code"}


async def test_case_is_ignored_where_the_file_system_ignores_it(ws):
    write(ws, {".gitignore": "local", ".GITIGNORE": "local", "LOCAL": "marked"})
    assert "git ignores it" in await refusal(ws, "read_file", path="LOCAL")


async def test_a_changed_ignore_file_counts_from_the_next_call(ws):
    mark(ws, "local")
    async with open_session() as root:
        toolset = Toolset(root, tools=workspace_tools(ws))
        assert not (await toolset.call(root, "read_file", {"path": "local"})).is_error
        write(ws, {".gitignore": "local"})
        assert (await toolset.call(root, "read_file", {"path": "local"})).is_error


async def test_an_ignore_file_that_cannot_be_read_withholds_what_is_below_it(ws):
    mark(ws, "a/local", "code")
    write(ws, {"a/.gitignore": "local".encode("utf-16")[:-1]})
    assert await found(ws) == {"code"}


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("target", [".env", "build/local"])
async def test_a_link_to_a_withheld_file_is_withheld(ws, link, target):
    mark(ws, target, "code")
    write(ws, {".gitignore": "build/"})
    link(ws / target, ws / "notes")
    link(ws / "code", ws / "same")
    assert "is withheld" in await refusal(ws, "read_file", path="notes")
    assert await found(ws) == {"code", "same"}


async def test_a_link_to_an_ignored_folder_is_no_way_in(ws):
    write(ws, {".gitignore": "/build/", "build/local": "marked"})
    os.symlink("build", ws / "door")
    assert "git ignores it" in await refusal(ws, "read_file", path="door/local")


async def test_what_a_person_allows_is_read_and_nothing_more(ws):
    mark(ws, ".env", "a/.env", "build/report", "build/local", "dist/a/b")
    write(ws, {".gitignore": "build/\ndist/"})
    allow = ["/.env", "build/report", "dist/"]
    assert await found(ws, allow) == {".env", "build/report", "dist/a/b"}


@pytest.mark.parametrize(
    ("allow", "error"), [(".env", TypeError), ([1], TypeError), (["a\\"], ValueError)]
)
def test_a_bad_allow_is_an_error_at_once(ws, allow, error):
    with pytest.raises(error, match="allow"):
        workspace_tools(ws, allow=allow)


@pytest.mark.parametrize("journal", ["WAL", "MEMORY"])
async def test_a_database_in_use_keeps_its_locks(ws, journal):
    with contextlib.closing(sqlite3.connect(ws / "books", isolation_level=None)) as database:
        database.executescript(
            f"PRAGMA journal_mode={journal}; CREATE TABLE t (a); BEGIN IMMEDIATE"
        )
        for number, name in enumerate(os.listdir(ws)):
            os.link(ws / name, ws / f"link{number}")
        await found(ws, allow=["*"])
        assert "in use" in await refusal(ws, "read_file", path="books")
        write_too = "import sqlite3; sqlite3.connect('books', timeout=0).execute('BEGIN IMMEDIATE')"
        other = await trio.run_process(
            [sys.executable, "-c", write_too], cwd=ws, capture_stderr=True, check=False
        )
        assert b"database is locked" in other.stderr


async def test_another_file_that_this_process_has_open_is_read(ws):
    mark(ws, "log")
    fd = os.open(ws / "log", os.O_RDWR)
    try:
        assert await found(ws) == {"log"}
    finally:
        os.close(fd)
