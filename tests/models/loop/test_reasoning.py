"""What a server puts on a turn: it is never the answer, and it goes back to that server alone."""

import re

import pytest

from nursery_guard.loop import ProviderError
from tests.models.loop import answer, chunk, in_turn, piece, tree

SIGNATURE = {"google": {"thought_signature": "c2ln"}}
THOUGHT = {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}
CALL = [piece("{}", "nap", id="toolu_a-long-id"), chunk("tool_calls")]


def detail(kind, **fields):
    return {"type": f"reasoning.{kind}", "index": 0, "format": "v1", **fields}


@pytest.mark.parametrize(
    ("deltas", "sent_back"),
    [
        ([{"reasoning_content": "hm"}] * 2, {"reasoning_content": "hmhm"}),
        ([{"reasoning_content": ""}, {"reasoning_content": None}], {"reasoning_content": ""}),
        ([{"role": "assistant", "reasoning": "hm", "channel": "analysis"}], {"reasoning": "hm"}),
        ([{"extra_content": SIGNATURE}], {"extra_content": SIGNATURE}),
        (
            [
                {"reasoning_details": [detail("text", text="a", signature=None)]},
                {"reasoning_details": [detail("text", text="b")]},
                {"reasoning_details": [detail("text", signature="s")]},
                {"reasoning_details": [detail("encrypted", data="x")]},
                {"reasoning_details": [detail("encrypted", data="y")]},
            ],
            {
                "reasoning_details": [
                    detail("text", text="ab", signature="s"),
                    detail("encrypted", data="x"),
                    detail("encrypted", data="y"),
                ]
            },
        ),
        ([{"content": "<think>h"}, {"content": "m</think>"}], {"content": "<think>hm</think>"}),
        (
            [{"content": [THOUGHT]}, {"content": "Look"}, {"content": "ing."}],
            {"content": [THOUGHT, {"type": "text", "text": "Looking."}]},
        ),
    ],
)
async def test_what_came_on_a_turn_goes_back_with_it(deltas, sent_back):
    transport = in_turn([*(chunk(**delta) for delta in deltas), *CALL])
    await answer(transport)
    turn = transport.bodies[1]["messages"][2]
    del turn["tool_calls"]
    assert turn == {"role": "assistant", "content": None} | sent_back


@pytest.mark.parametrize(
    ("first", "second", "goes_back"),
    [
        ("acme/big", "acme/small", True),
        ("acme/big", "other/big", False),
        ("gateway/acme/big", "gateway/other/big", False),
    ],
)
async def test_a_fallback_of_another_provider_gets_a_plain_turn(first, second, goes_back):
    signed = piece("{}", "nap", id="toolu_a-long-id", extra_content=SIGNATURE)
    thought = chunk("stop", reasoning_content="secret", content="<think>secret</think>Looking.")
    transport = in_turn([signed, thought], [{"error": {"code": 401}}])
    await answer(transport, model=first, loop={"fallback_models": [second]})
    turn, result = transport.bodies[-1]["messages"][2:]
    (call,) = turn["tool_calls"]
    assert (call.get("extra_content") == SIGNATURE) == ("secret" in str(turn)) == goes_back
    assert call["id"] == result["tool_call_id"]
    assert re.fullmatch("toolu_a-long-id" if goes_back else "[a-z0-9]{9}", call["id"])


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("\n<think>\nHm.\n</think>\n\nYes.", "Yes."),
        ("<thought>Hm.</thought><thought>So.</thought>Yes.", "Yes."),
        ("Hm.\n</think>\n\nYes.", "Yes."),
        ("Hm.\n</think>Yes.", "Yes."),
        ("Hm.</think>Yes.", "Yes."),
        ("<think>It never ends", "ok"),
        ("Write <think>\nand\n</think>\nround it.", "Write <think>\nand\n</think>\nround it."),
        ("It ends at </think>.", "It ends at </think>."),
        ([THOUGHT, {"type": "text", "text": "Yes."}], "Yes."),
    ],
)
async def test_reasoning_is_never_the_answer(content, text):
    assert await answer(in_turn([chunk("stop", content=content)])) == text


@pytest.mark.parametrize(
    "text",
    [
        "Do not merge. See below.\n\n```\n</think>\n```\n\nThe rest is fine.",
        "Do not merge. It ends each turn with:\n\n</think>\n\nThe rest is fine.",
        "Do not merge. It writes `Done.</think> Yes` there.",
        'Do not merge. It writes "Done.</think> Yes" there.',
        "Do not merge.\n</think> is left in the output.",
    ],
)
async def test_an_answer_that_quotes_the_closing_tag_keeps_its_start(text):
    assert await answer(in_turn([chunk("stop", content=text)])) == text


@pytest.mark.parametrize(("prompt", "reasoning"), [("Is </think> used?", None), ("Go", "Hm.")])
async def test_a_tag_is_quoted_if_the_model_read_one_or_its_reasoning_came_apart(prompt, reasoning):
    text = "Do not merge.\n</think>\nThe rest is fine."
    transport = in_turn([chunk("stop", content=text, reasoning_content=reasoning)])
    async with tree(transport) as (root, loop):
        assert await loop.run(root, prompt) == text


async def test_the_turn_that_joins_a_broken_run_to_the_next_has_the_servers_fields():
    transport = in_turn([chunk(reasoning_content="hm"), *CALL], [{"error": {"code": 401}}])
    async with tree(transport) as (root, loop):
        with pytest.raises(ProviderError):
            await loop.run(root, "One")
        await loop.run(root, "Two")
    turns = [m for m in transport.bodies[-1]["messages"] if m["role"] == "assistant"]
    assert [turn["reasoning_content"] for turn in turns] == ["hm", ""]
