"""All that is known of one model before it is asked."""

from collections.abc import Awaitable, Callable
from typing import Any

import attrs

from nursery_guard._metering import Attempt, Failure

Receive = Callable[[dict[str, Any]], None]
Transport = Callable[[dict[str, Any], Receive], Awaitable[None]]
Send = Callable[[Attempt, Receive], Awaitable[Failure | None]]
"""Sends an attempt's body. It returns a failure that is not the server's own report, if any."""


@attrs.frozen(kw_only=True)
class Route:
    model: str
    name: str
    """The model's name at the server."""
    url: str | None
    """None if the user's transport stands in for the network."""
    send: Send
    params: dict[str, Any]
    context: int | None
    provider: str | None = None
    """Who serves it, if that is known better than the meter could tell from the address."""
    key_advice: str = ""
    """What to tell the user if the server answers 401."""
    asked: Callable[[], dict[str, Any]] | None = None
    """The real request, if ours is only a stand-in. Then `send` replays stored replies itself."""

    @property
    def origin(self) -> object:
        """Equal for the models of one maker at one server, since a gateway serves many makers."""
        maker = self.model.rpartition("/")[0]
        return self.url, maker if maker or self.url else self.model
