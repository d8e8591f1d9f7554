"""Either kind of portal as the other, for a client that does not choose where it is called."""

from nursery_guard._places.crossing.callers import ThreadCaller
from nursery_guard._places.portals.blocking_portal import BlockingPortal
from nursery_guard._places.portals.portal import Portal


def as_async(portal: Portal | BlockingPortal) -> Portal:
    if isinstance(portal, Portal):
        return portal
    return Portal(portal._portal._client, portal._portal._identity)


def as_blocking(portal: Portal | BlockingPortal) -> BlockingPortal:
    if isinstance(portal, BlockingPortal):
        return portal
    return BlockingPortal(portal._client, portal._identity, ThreadCaller())
