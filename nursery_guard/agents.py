"""Named agents, and what each may touch.

Access decides which agents and tools a model is offered, and whose work it may read. It does not
confine the Python code of an agent.
"""

from nursery_guard._delegation.agents import (
    AccessError,
    Agent,
    Agents,
    UnknownAgentError,
    access_of,
    presets,
)
from nursery_guard._util.exports import publish

__all__ = ["AccessError", "Agent", "Agents", "UnknownAgentError", "access_of", "presets"]

publish(__name__)
