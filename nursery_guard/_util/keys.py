"""The one rule that finds secrets in the environment, and keeping their values out of text.

Every `import nursery_guard` loads this file, so its patterns and `json` wait for their first use.
"""

import os
import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

OPENAI_KEY = "OPENAI_API_KEY"

_HIDDEN = "[API key]"
_SHORTEST = 12
"""A shorter value may be a placeholder such as "anything", and hiding it would spoil an answer."""
_NO_WORD = r"(?=.*[0-9])(?=.*[A-Za-z]).{6,}"
"""A short value that does not turn up in text by chance, such as "hunter2"."""

# These are matched against a name in capitals, with an underscore around each of its words.
_SECRET_NAME = r"""(?x)
    (TOKENS? | SECRETS? | PASSWORDS? | PASSWD | PASSPHRASE | CREDENTIALS? | SSHPASS)_
    | _(API|ACCESS|SECRET|PRIVATE|AUTH)?KEYS?_
    | _(PASS|PW|PAT|JWT|CREDS|AUTH|AUTHORIZATION|BEARER|COOKIE|DSN|HEADERS|WEBHOOK)_
    | ._PWD_ | _CONNECTION_STRING_
"""
_HARMLESS_NAME = r"""(?x)
    # It says where a secret is, or how one is used.
    _(FILE|PATH|DIR|HOME|SOCK|NAME|USER|USERNAME|TYPE|MODE|METHOD|PROVIDER|BACKEND|STORE|HELPER)_$
    | _(HOST|PORT|DOMAIN|ENDPOINT|REGION|LIMIT|TTL|TIMEOUT|MS|SECONDS|LENGTH|HEADER|PREFIX|ENV)_$
    | (?<!WEBHOOK)_UR[LI]_$
    # It is another kind of key. Git does not start if one of its numbered settings is missing.
    | _(PUBLIC|PRIMARY|PARTITION|SORT|CACHE|GIT_CONFIG)_KEY_
"""
_SWITCHES = {"", "0", "1", "true", "false", "yes", "no", "on", "off"}
_URL_PASSWORD = r"(?i)://[^\s/:]*:([^\s/]+)@|[?&;](?:password|pwd)=([^\s&;]+)"

_key_variables = {OPENAI_KEY}
"""Every variable that was named as holding a key. A log or a trace has no config to ask."""
_latest: tuple[object, dict[str, str]] = None, {}
"""The environment as it was last seen, and the replacements for it."""


def is_secret(name: str, value: str) -> bool:
    """Whether a variable looks like a secret: by its name, or as a URL with a password."""
    if re.search(_URL_PASSWORD, value):
        return True
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    spaced = f"_{'_'.join(words).upper()}_"
    is_count = "_TOKEN" in spaced and value.isdigit() and len(value) < _SHORTEST
    if is_count or value.strip().lower() in _SWITCHES:
        return False
    return bool(re.search(_SECRET_NAME, spaced)) and not re.search(_HARMLESS_NAME, spaced)


class Keys:
    """The secrets that the environment holds now, and the keys in the named variables.

    It is cheap to make, so whatever writes text out makes a new one each time.
    """

    def __init__(self, variables: Iterable[str] = ()) -> None:
        _key_variables.update(variables)
        self._replacements = _current_replacements()

    def hide(self, text: str) -> str:
        """Also the start of a secret, where text was cut short with an ellipsis."""
        for secret, replacement in self._replacements.items():
            text = text.replace(secret, replacement)
        if "…" not in text:
            return text
        *cut, last = text.split("…")
        return "…".join([*map(self._hide_at_end, cut), last])

    def hide_in_unfinished(self, text: str) -> str:
        """A stream can stop in the middle of a key."""
        return self._hide_at_end(self.hide(text))

    def hide_in_excerpt(self, text: str) -> str:
        """Text that was cut at both ends can also begin in the middle of a key."""
        text = self.hide_in_unfinished(text)
        for secret, replacement in self._replacements.items():
            lengths = range(len(secret) - 1, _SHORTEST // 2, -1) if replacement == _HIDDEN else ()
            for length in lengths:
                if text.startswith(secret[-length:]):
                    return _HIDDEN + text[length:]
        return text

    def hide_in_error(self, text: str) -> str:
        """Short keys too, where they stand alone."""
        text = self.hide(text)
        for key in _longest_first(os.environ.get(name, "").strip() for name in [*_key_variables]):
            text = re.sub(rf"(?<!\w){re.escape(key)}(?!\w)", _HIDDEN, text)
        return text

    def _hide_at_end(self, text: str) -> str:
        for secret, replacement in self._replacements.items():
            # A URL's scheme gives nothing away, and many texts end with one.
            least = _SHORTEST // 2 + 1 + (secret.index("://") if "://" in secret else 0)
            if replacement != _HIDDEN or secret[:least] not in text[-len(secret) :]:
                continue
            for length in range(len(secret) - 1, least - 1, -1):
                if text.endswith(secret[:length]):
                    return text[:-length] + _HIDDEN
        return text


def _current_replacements() -> dict[str, str]:
    global _latest
    # To compare the dict behind os.environ takes a small part of the time that decoding it does.
    source = getattr(os.environ, "_data", os.environ), len(_key_variables)
    known, replacements = _latest
    if source != known:
        known = dict(source[0]), source[1]
        replacements = _find_replacements()
        _latest = known, replacements
    return replacements


def _find_replacements() -> dict[str, str]:
    """Each text to hide, and what takes its place."""
    found: dict[str, str] = {}
    for name, value in os.environ.items():
        if name not in _key_variables and not is_secret(name, value):
            continue
        for before, secret, after in _secrets_in(name, value.strip()):
            if len(secret) >= _SHORTEST or re.fullmatch(_NO_WORD, secret):
                found |= dict.fromkeys(_spellings(secret), _HIDDEN)
            elif secret:
                found[before + secret + after] = before + _HIDDEN + after
    return {text: found[text] for text in _longest_first(found)}


def _spellings(secret: str) -> list[str]:
    """An error often quotes a value as Python or JSON does, or is put on one line."""
    import json

    return [secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], " ".join(secret.split())]


def _secrets_in(name: str, value: str) -> Iterator[tuple[str, str, str]]:
    """The value and its passwords, each between the texts that give a short one away."""
    yield f"{name}=", value, ""
    for after_user, in_query in re.findall(_URL_PASSWORD, value):
        for password in (after_user, unquote(after_user)):
            yield ":", password, "@"
        for password in (in_query, unquote(in_query)):
            yield "password=", password, ""


def _longest_first(texts: Iterable[str]) -> list[str]:
    """One secret may be part of another."""
    return sorted(filter(None, texts), key=len, reverse=True)
