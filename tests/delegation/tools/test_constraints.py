"""What a tool declares of its parameters is in its schema, and is enforced."""

from typing import Annotated

import jsonschema
import pytest
from pydantic import Field

from nursery_guard.tools import Tool


async def refund(
    session,
    usd: Annotated[int, Field(ge=1, le=5), "Dollars."] = 1,
    code: Annotated[str | None, Field(pattern="^[A-Z]+$")] = None,
    items: Annotated[list[Annotated[float, Field(gt=0)]], Field(max_length=2)] | None = None,
    days: int = Field(7, le=30, description="How long ago."),
) -> str:
    """Refund an order."""
    return f"{usd} {code} {items} {days}"


@pytest.mark.parametrize(
    "given",
    [{"usd": 9999}, {"usd": 0}, {"code": "a"}, {"items": [0]}, {"items": [1] * 3}, {"days": 31}],
)
async def test_the_schema_and_the_call_both_refuse_what_a_constraint_rules_out(tree, given):
    async with tree(tools=[Tool(refund, access=())], only=["refund"]) as (root, toolset):
        [entry] = toolset.schemas(root, "mcp")
        result = await toolset.call(root, "refund", given)
    assert not jsonschema.Draft202012Validator(entry["inputSchema"]).is_valid(given)
    assert result.text.startswith(f"Bad arguments: {next(iter(given))}")


async def test_a_field_keeps_its_description_and_its_default(tree):
    async with tree(tools=[Tool(refund, access=())], only=["refund"]) as (root, toolset):
        [entry] = toolset.schemas(root, "mcp")
        result = await toolset.call(root, "refund", {"usd": 5.0, "code": "A", "items": [2]})
    assert result.text == "5 A [2.0] 7"
    properties = entry["inputSchema"]["properties"]
    assert properties["days"] == {"type": "integer", "maximum": 30, "description": "How long ago."}
    assert properties["usd"]["description"] == "Dollars."
