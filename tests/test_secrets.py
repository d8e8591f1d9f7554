"""The rule that finds secrets, and the places that their values must not reach."""

import io
import json
import os
import stat
from datetime import UTC, datetime

import attrs
import pytest
import trio
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from nursery_guard import events, open_session, spawn_subagent
from nursery_guard._app import cli
from nursery_guard._app.cli.watching import _summarising
from nursery_guard._util.keys import Keys, is_secret
from nursery_guard._util.logs import log_failure, logger
from nursery_guard._util.text import one_line
from nursery_guard.otel import SpanObserver
from nursery_guard.store import Delegation, Store
from nursery_guard.trace import open_trace, read_trace

SECRET = "made-up-value-0000"
SECRET_NAMES = """
OPENAI_API_KEY ANTHROPIC_AUTH_TOKEN CLAUDE_CODE_OAUTH_TOKEN AWS_SECRET_ACCESS_KEY GH_TOKEN
AWS_ACCESS_KEY_ID AWS_BEARER_TOKEN_BEDROCK PGPASSWORD MYSQL_PWD DB_PASS SECRET_KEY_BASE
NGROK_AUTHTOKEN GITHUB_PAT npm_config__authToken apiKey OPENAI_API_KEY2 SLACK_WEBHOOK_URL
SENTRY_DSN OTEL_EXPORTER_OTLP_HEADERS AZURE_STORAGE_CONNECTION_STRING API_TOKENS
"""
HARMLESS_SETTINGS = """
PATH=/usr/bin PWD=/home/me/project OLDPWD=/home/me SSH_AUTH_SOCK=/run/agent.sock
TOKENIZERS_PARALLELISM=false MAX_TOKENS=4096 CLAUDE_CODE_MAX_OUTPUT_TOKENS=32000 USE_AUTH=true
GIT_AUTHOR_NAME=Someone GIT_ASKPASS=/bin/ask XAUTHORITY=/run/x GIT_CONFIG_KEY_0=user.name
PASSWORD_STORE_DIR=/home/me/store TOKEN_URL=https://example.com/token KEYBOARD=dvorak
PYTHON_KEYRING_BACKEND=null MONKEY=capuchin HF_TOKEN_PATH=/home/me/token EMPTY_TOKEN=
REMOTE=ssh://git@example.com:22/a@b HTTP_PROXY=http://localhost:3128
"""


@pytest.mark.parametrize("name", SECRET_NAMES.split())
def test_a_secret_is_known_by_its_name(name, monkeypatch):
    assert is_secret(name, SECRET)
    monkeypatch.setenv(name, SECRET)
    assert Keys().hide(f"<{SECRET}>") == "<[API key]>"


@pytest.mark.parametrize("setting", HARMLESS_SETTINGS.split())
def test_what_programs_need_is_no_secret(setting):
    assert not is_secret(*setting.split("="))


@pytest.mark.parametrize(
    "url",
    [
        "postgres://me:open%2Fsesame-now@db/app",
        "redis://:open%2Fsesame-now@db",
        "https://a.example/simple https://me:open%2Fsesame-now@b.example/simple",
        "jdbc:postgresql://db/app?user=me&password=open%2Fsesame-now",
    ],
)
def test_a_url_with_a_password_is_hidden_and_so_is_the_password(url, monkeypatch):
    assert is_secret("WHERE", url)
    monkeypatch.setenv("WHERE", url)
    for text in (url, "open%2Fsesame-now", "open/sesame-now"):
        assert Keys().hide(text) == "[API key]"


def test_a_secret_that_is_a_plain_word_is_hidden_only_where_it_shows_as_one(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    monkeypatch.setenv("WHERE", "amqp://me:guest@queue/a")
    monkeypatch.setenv("SMTP_PASS", "hunter2")
    hide = Keys().hide
    assert hide("a guest of postgres") == "a guest of postgres"
    assert hide("DB_PASSWORD=postgres") == "DB_PASSWORD=[API key]"
    assert hide("amqp://me:guest@queue/b") == "amqp://me:[API key]@queue/b"
    assert hide("it is hunter2") == "it is [API key]"


def test_a_secret_is_hidden_where_it_is_quoted(monkeypatch):
    value = 'first line\nsecond "line" é'
    monkeypatch.setenv("DEPLOY_KEY", value)
    assert Keys().hide(f"{value!r} {json.dumps(value)}") == "'[API key]' \"[API key]\""


def test_a_variable_that_was_named_as_a_key_is_hidden_everywhere(monkeypatch):
    monkeypatch.setenv("PLAINLY_NAMED", SECRET)
    Keys(["PLAINLY_NAMED"])
    assert Keys().hide(SECRET) == "[API key]"


@pytest.fixture
def secret(monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", SECRET)


def assert_hidden(text):
    assert SECRET[:7] not in text
    assert "[API key]" in text


def test_a_secret_that_was_cut_short_is_hidden(secret, monkeypatch):
    monkeypatch.setenv("WHERE", "https://me:open-sesame-now@example.com")
    assert Keys().hide(one_line(f"got {SECRET}", 16)) == "got [API key]…"
    assert Keys().hide("see https://…") == "see https://…"


def tangled():
    """The secret is in a member of a group, in that member's cause, and in a note."""
    member = ValueError(SECRET)
    member.__cause__ = KeyError(SECRET)
    member.add_note(SECRET)
    return ExceptionGroup("several", [member])


async def leaky_tree(observer):
    async def work(session):
        session.heartbeat(f"so far {SECRET}")
        session.heartbeat({"so far": [SECRET]})
        session.heartbeat({SECRET.encode()})
        raise ValueError("x" * 278 + SECRET) from tangled()

    async with open_session(observers=[observer]) as root:
        with pytest.raises(ValueError, match=SECRET):  # the caller's own exception is untouched
            await spawn_subagent(root, work, name=SECRET)


@pytest.mark.parametrize("content", [False, True])
async def test_no_secret_reaches_a_trace(tmp_path, monkeypatch, content):
    @attrs.frozen(kw_only=True)
    class Own(events.Event):
        said: object

    async with open_trace(tmp_path / "trace", content=content) as trace:
        monkeypatch.setenv("SOME_TOKEN", SECRET)  # as a .env file may be loaded late
        await leaky_tree(trace)
        trace(Own(session_id="r", time=0, said=[SECRET]))
    assert_hidden((tmp_path / "trace").read_text())
    assert trace.lost == 0
    assert isinstance(list(read_trace(tmp_path / "trace"))[-1], events.Closed)


async def test_no_secret_reaches_the_view_of_a_running_tree(secret):
    screen = io.StringIO()
    with _summarising(screen) as history:
        await leaky_tree(history)
    assert_hidden(screen.getvalue())


@pytest.mark.parametrize("form", [[], ["--json"], ["--html", "page"]])
def test_no_view_shows_a_secret_that_a_trace_holds(tmp_path, monkeypatch, capsys, form):
    async def record():
        async with open_trace("trace", content=True) as trace:
            await leaky_tree(trace)

    monkeypatch.chdir(tmp_path)
    trio.run(record)
    monkeypatch.setenv("SOME_TOKEN", SECRET)
    assert cli.main(["view", "trace", *form]) == 0
    assert_hidden(capsys.readouterr().out or (tmp_path / "page").read_text())


async def test_no_secret_reaches_a_span(secret):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    await leaky_tree(SpanObserver(tracer_provider=provider))
    assert_hidden("".join(span.to_json() for span in exporter.get_finished_spans()))


def test_no_secret_reaches_a_log(secret, caplog):
    logger.warning("it said %r", SECRET)
    log_failure(tangled(), "it failed")
    log_failure(ValueError("harmless"), "so did this")
    assert_hidden(caplog.text)
    assert "KeyError: '[API key]'" in caplog.text
    assert [bool(record.exc_info) for record in caplog.records] == [False, False, True]


@pytest.mark.parametrize("error", [OSError(SECRET), tangled()])
def test_no_secret_reaches_an_error_of_the_command_line(secret, monkeypatch, capsys, error):
    def fail(args):
        raise error

    monkeypatch.setattr(cli.view, "main", fail)
    assert cli.main(["view", "trace"]) == 1
    assert_hidden(capsys.readouterr().err)


def test_what_a_store_writes_is_private_and_holds_no_secret(secret, tmp_path):
    store = Store(tmp_path / "new" / "store", project="p", session="s")
    texts = dict.fromkeys(("title", "description", "agent", "session", "error"), "x" * 20 + SECRET)
    delegation = Delegation(
        id="calm-teal-heron", status="error", started=datetime.now(UTC), partial=True, **texts
    )
    before = os.umask(0)
    try:
        store.save(delegation, f"{SECRET} and {SECRET[:10]}")
        store.mark_read(delegation.id)
        store.write_plan(SECRET)
    finally:
        os.umask(before)
    assert store.read(delegation.id)[1] == "[API key] and [API key]"
    assert store.read_plan() == "[API key]"
    assert_hidden((store.path / "calm-teal-heron.md").read_text())
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o600, 0o700}
