import asyncio
import inspect

from tests.places.bridge.helpers import LONG


async def until(condition):
    async with asyncio.timeout(LONG):
        while True:
            holds = condition()
            if await holds if inspect.isawaitable(holds) else holds:
                return
            await asyncio.sleep(0.01)
