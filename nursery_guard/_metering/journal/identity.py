"""What makes two requests equal, and the form in which one is stored. No I/O."""

import hashlib
import json
import re
from collections.abc import Iterable
from urllib.parse import urlsplit

import attrs

from nursery_guard._metering.apis import CONVERSATION_FIELDS, Json

BEFORE_MESSAGES, BEFORE_FIELDS = 0, -1
"""The `parent` of the first part of each chain."""

_LABELS = {"metadata", "client_metadata", "user", "safety_identifier", "prompt_cache_key"}
"""Fields that no model reads. Programs put an id of the run in them."""
_CREDENTIALS = {"api_key", "authorization", "authorization_token", "headers", "extra_headers"}
"""Where a request, or a server-side tool in it, may hold a key."""
_RELAY = re.compile(r"^127\.0\.0\.1/[0-9a-f]{32}/")
"""A program under `guard` has this in each address. It is a secret, and is new in each run."""

# Below the top, the order of keys is kept. In a schema, it is the order of the model's answer.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=repr).encode


@attrs.frozen
class Chain:
    start: int
    texts: list[str]
    digests: list[bytes]
    """Each covers its text and all before it."""

    @classmethod
    def of(cls, start: int, texts: Iterable[str]) -> "Chain":
        chain, running = cls(start, list(texts), []), hashlib.sha256(b"%d" % start)
        for text in chain.texts:
            running.update(f"\n{text}".encode())
            chain.digests.append(running.digest()[:16])
        return chain


@attrs.frozen
class Identity:
    messages: Chain
    fields: Chain

    @classmethod
    def of(cls, body: Json, url: str | None) -> "Identity":
        key = next((key for key in CONVERSATION_FIELDS if key in body), None)
        messages = [] if key is None else body[key]
        fields = {name: value for name, value in body.items() if name not in {key, *_LABELS}}
        # The port is left out, since a local server often gets a new one at each start.
        address = urlsplit(url or "")
        fields["(server)"] = _RELAY.sub("(relay)/", f"{address.hostname or ''}{address.path}")
        texts = (to_json(field) for field in _without_credentials(fields).items())
        return cls(
            Chain.of(BEFORE_MESSAGES, map(to_json, _as_list(messages))),
            Chain.of(BEFORE_FIELDS, sorted(texts, key=lambda text: (-len(text), text))),
        )

    @property
    def digest(self) -> bytes:
        ends = self.messages.digests[-1:] + self.fields.digests[-1:]
        return hashlib.sha256(b"".join(ends)).digest()[:16]


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _without_credentials(fields: Json) -> Json:
    kept = {name: value for name, value in fields.items() if name not in _CREDENTIALS}
    for name in {"tools", "mcp_servers"} & kept.keys():
        tools = _as_list(kept[name])
        kept[name] = [_without_credentials(it) if isinstance(it, dict) else it for it in tools]
    return kept
