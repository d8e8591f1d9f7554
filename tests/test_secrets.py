"""The rule that finds secrets, and the places that their values must not reach."""

import json

import pytest

from nursery_guard._util.keys import Keys, is_secret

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
