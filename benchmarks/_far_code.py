"""The subagents that `places` runs elsewhere. They are apart so that a process loads no more."""

import trio


def nothing(portal):
    pass


def wait(portal):
    portal.heartbeat("waiting")
    portal.call(_forever)


async def _forever(session):
    await trio.sleep_forever()
