"""Quotas on a Valkey or Redis server: one hash for each, changed only by `rules.lua`."""

import contextlib
import json
from collections.abc import AsyncIterator
from importlib import resources
from typing import cast
from urllib.parse import SplitResult, parse_qs, unquote, urlsplit

import coredis
import trio
from anyio import TASK_STATUS_IGNORED
from anyio.abc import TaskStatus
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from coredis.connection import TCPConnection
from coredis.exceptions import RedisError
from coredis.retry import NoRetryPolicy

from nursery_guard._policy.quota import rules
from nursery_guard._policy.quota.backend import (
    PATIENCE,
    Apply,
    QuotaError,
    StoreLost,
    check_format,
    parse_state,
)
from nursery_guard._policy.quota.rules import FORMAT, ProcessReport, QuotaState, Verdict
from nursery_guard._util.exceptions import leaves
from nursery_guard._util.logs import logger
from nursery_guard._util.text import encodable

PREFIX = "nursery_guard:quota:"
RULES = resources.files(__package__).joinpath("rules.lua").read_text(encoding="utf-8")

_APPLY = f"""{RULES}
local format, stored = unpack(redis.call("HMGET", KEYS[1], "format", "state"))
if format and format ~= "{FORMAT}" then
  return {{format, "", ""}}
end
local time = redis.call("TIME")
local wall = time[1] + time[2] / 1e6
local state, verdict = step(stored and cjson.decode(stored), cjson.decode(ARGV[1]), wall)
stored = encode(state)
redis.call("HSET", KEYS[1], "format", "{FORMAT}", "state", stored)
return {{"{FORMAT}", stored, encode(verdict)}}
"""

_SCHEMES = {"valkey": "redis", "valkeys": "rediss", "redis": "redis", "rediss": "rediss"}


class _Connection(TCPConnection):
    """One of coredis's own leaves its streams open if it cannot connect, and each then warns."""

    async def run(self, *, task_status: TaskStatus[None] = TASK_STATUS_IGNORED) -> None:
        try:
            await super().run(task_status=task_status)
        finally:
            for value in vars(self).values():
                if isinstance(value, MemoryObjectReceiveStream | MemoryObjectSendStream):
                    value.close()


class ValkeyBackend:
    def __init__(self, url: str) -> None:
        parts = _parse(url.strip())
        self.label = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        # coredis takes any host's certificate unless told. The URL's own setting comes first.
        query = f"{parts.query}&ssl_check_hostname=true"
        self._url = parts._replace(scheme=_SCHEMES[parts.scheme], query=query).geturl()
        self._passwords = [unquote(parts.password or ""), *parse_qs(query).get("password", ())]
        self._has_warned = False

    @contextlib.asynccontextmanager
    async def connect(self, name: str) -> AsyncIterator[Apply]:
        async with self._client() as client:
            await self._warn_of_eviction(client)
            script = client.register_script(_APPLY)

            async def apply(message: ProcessReport) -> tuple[QuotaState, Verdict]:
                text = json.dumps(message, ensure_ascii=False).encode(errors="replace")
                with trio.fail_after(PATIENCE):
                    answer: object = await script(keys=[PREFIX + encodable(name)], args=[text])
                version, state, verdict = cast(list[str], answer)
                check_format(self.label, version)
                return parse_state(self.label, state), json.loads(verdict)

            yield apply

    async def read(self) -> dict[str, QuotaState]:
        states: dict[str, QuotaState] = {}
        async with self._client() as client:
            with trio.fail_after(PATIENCE):
                wall = (await client.time()).timestamp()
                async for key in client.scan_iter(match=f"{PREFIX}*", count=10_000):
                    version, text = await client.hmget(key, ["format", "state"])
                    check_format(self.label, version)
                    state = parse_state(self.label, text or "")
                    states[key.removeprefix(PREFIX)] = rules.advance(state, wall)
        return states

    async def _warn_of_eviction(self, client: coredis.Redis[str]) -> None:
        # The server may deny INFO to this user. Any other fault meets the first message too.
        with contextlib.suppress(RedisError), trio.fail_after(PATIENCE):
            policy = str((await client.info("memory")).get("maxmemory_policy"))
            # The other policies evict only keys that expire, and a quota's key does not.
            if policy.startswith("allkeys") and not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "the quota store %s can evict the quota, and so forget its spending: change "
                    "the server's maxmemory-policy from %s to noeviction",
                    self.label,
                    policy,
                )

    @contextlib.asynccontextmanager
    async def _client(self) -> AsyncIterator[coredis.Redis[str]]:
        """The caller does the retrying, on a new connection, with a newer message."""
        try:
            pool = coredis.ConnectionPool.from_url(
                self._url, decode_components=True, decode_responses=True
            )
            pool.connection_class = _Connection
            async with coredis.Redis(
                connection_pool=pool, decode_responses=True, retry_policy=NoRetryPolicy()
            ) as client:
                yield client
        except Exception as raised:
            error = next(leaves(raised))  # the client's own task group wraps it
            if isinstance(error, QuotaError):
                raise error from None
            if not isinstance(error, RedisError | OSError | trio.TooSlowError):
                raise
            is_slow = isinstance(error, trio.TooSlowError)
            why = f"no answer in {PATIENCE} s" if is_slow else str(error)
            for password in filter(None, self._passwords):
                why = why.replace(password, "***")  # a server quotes a command that it rejects
            if isinstance(error.__cause__, OSError):  # such as a certificate that is not trusted
                why = f"{why}: {error.__cause__}"
            raise StoreLost(f"cannot use the quota store {self.label}: {why}") from None


def _parse(url: str) -> SplitResult:
    with contextlib.suppress(ValueError):  # urlsplit's own messages quote the text
        parts = urlsplit(url)
        database = parts.path.strip("/") or "0"
        # A raw "/", "?" or "#" in a password would make the start of it look like the host.
        is_whole = "@" not in parts.query + parts.fragment and database.isdecimal()
        if parts.scheme in _SCHEMES and parts.hostname and parts.port != 0 and is_whole:
            return parts
    raise ValueError(
        "store must be a path, or a URL such as valkey://:password@host:6379/0. "
        "Write any '/', '?', '#' or '@' in the password as %2F, %3F, %23 or %40."
    )
