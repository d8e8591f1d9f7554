"""How code outside trio reaches trio, and how trio waits for it: for `bridge`, `portals` and `aio`.

*Home* is the trio thread that holds the tree. A *far end* is code that runs anywhere else.

    far end                                    home
    CallClient, with a Caller for each wait -> CallServer, with a PendingCall for each request
    the far code itself                     <- RemoteRun, whose Runner starts and stops that code

The two sides share nothing but `Message`s, in one ordered stream each way.
"""

from nursery_guard._places.crossing.asyncio_runner import far_loop_for

__all__ = ["far_loop_for"]
