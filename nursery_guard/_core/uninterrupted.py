"""Context managers that Ctrl-C cannot leave half entered or half left."""

from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

import attrs
from trio.lowlevel import enable_ki_protection

T = TypeVar("T")


@attrs.frozen
class Uninterrupted(Generic[T]):
    """Wraps one made by contextlib, whose own frames are not protected."""

    manager: AbstractAsyncContextManager[T]

    @enable_ki_protection
    async def __aenter__(self) -> T:
        return await self.manager.__aenter__()

    @enable_ki_protection
    async def __aexit__(self, *exc_info: Any) -> bool | None:
        return await self.manager.__aexit__(*exc_info)
