"""Host names, looked up in threads that end. Trio's own way would leave an idle worker behind."""

import socket
from typing import Any

import trio

from nursery_guard._util.blocking import run_blocking


class Resolver(trio.abc.HostnameResolver):
    async def getaddrinfo(
        self,
        host: bytes | None,
        port: bytes | str | int | None,
        family: int = 0,
        type: int = 0,
        proto: int = 0,
        flags: int = 0,
    ) -> Any:
        query = host, port, family, type, proto, flags
        return await run_blocking(socket.getaddrinfo, *query, abandon=True)

    async def getnameinfo(
        self, sockaddr: tuple[str, int] | tuple[str, int, int, int], flags: int
    ) -> tuple[str, str]:
        return await run_blocking(socket.getnameinfo, sockaddr, flags, abandon=True)
