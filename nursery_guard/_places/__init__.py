"""Running a subagent's code outside trio: on asyncio, in a thread, in a process or on Ray."""
