"""pydantic-ai agents as members of a tree. This needs the `pydantic-ai` extra."""

from nursery_guard._util.exports import publish
from nursery_guard._util.extras import require

require("pydantic_ai", extra="pydantic-ai")

from nursery_guard._models.pydantic_ai.adapter import as_agent  # noqa: E402

__all__ = ["as_agent"]

publish(__name__)
