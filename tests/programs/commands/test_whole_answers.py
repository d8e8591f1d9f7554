"""Short streams in the shapes that tests/real_clients draws from the real programs."""

import pickle

import pytest

from nursery_guard import open_session
from nursery_guard.commands import CommandError
from tests.programs.commands.programs import codex_says


def claude_says(text, stop_reason="end_turn"):
    message = {"id": text, "content": [{"type": "text", "text": text}]}
    events = [
        {"type": "content_block_start", "content_block": {"type": "text"}},
        {"delta": {"type": "text_delta", "text": text}},
    ]
    end = {"type": "message_delta", "delta": {"stop_reason": stop_reason}}
    return [
        *({"type": "stream_event", "event": event} for event in events),
        {"type": "assistant", "message": message},
        {"type": "stream_event", "event": end},
    ]


def claude_ends(text):
    return [{"type": "result", "result": text}]


def opencode_says(text, reason="stop"):
    end = {"type": "step_finish", "part": {"id": text, "reason": reason}}
    return [{"type": "text", "part": {"text": text}}, end]


CODEX_SAYS_A, CODEX_ENDS = codex_says("A")
CODEX_CALLS = {"type": "item.started", "item": {"type": "command_execution"}}
OPENCODE_COMPACTS = [
    *opencode_says("A summary."),
    {"type": "text", "part": {"text": "Go on.", "metadata": {"compaction_continue": True}}},
]


@pytest.mark.parametrize(
    ("cli", "stream", "answer"),
    [
        ("claude", claude_says("A", "max_tokens") + claude_says("B") + claude_ends("B"), "AB"),
        (
            "claude",
            claude_says("A") + claude_says("B") + claude_ends("A") + claude_ends("B"),
            "A\n\nB",
        ),
        ("claude", claude_ends('{"a":1}'), '{"a":1}'),
        ("codex", [CODEX_SAYS_A, *codex_says("B")], "A\n\nB"),
        ("codex", [CODEX_SAYS_A, CODEX_CALLS, *codex_says("B")], "B"),
        ("opencode", opencode_says("A", "unknown") + opencode_says("B"), "A\n\nB"),
        ("opencode", [{"type": "tool_use"}, *opencode_says("A"), *opencode_says("B")], "B"),
        ("opencode", [*opencode_says("A"), *OPENCODE_COMPACTS, *opencode_says("B")], "A\n\nB"),
    ],
)
async def test_an_answer_has_all_its_pieces_and_no_remark(cli, stream, answer, playing):
    async with open_session() as root:
        assert await playing(cli, stream)(root, "go") == answer


@pytest.mark.parametrize(
    ("cli", "stream", "words"),
    [
        ("claude", claude_says("A", "max_tokens") + claude_ends(""), "a length limit"),
        ("claude", claude_says("A", "refusal") + claude_says("B") + claude_ends("B"), "filter"),
        ("codex", [CODEX_SAYS_A], "no final answer"),
        ("codex", [CODEX_SAYS_A, CODEX_CALLS, CODEX_ENDS], "no final answer"),
        ("opencode", opencode_says("A", "length"), "a length limit"),
        ("opencode", opencode_says("A", "unknown") + opencode_says(""), "a broken stream"),
    ],
)
async def test_an_answer_that_is_not_whole_is_an_error(cli, stream, words, playing):
    async with open_session() as root:
        with pytest.raises(CommandError, match=words) as caught:
            await playing(cli, stream)(root, "go")
    assert pickle.loads(pickle.dumps(caught.value)).partial.startswith("A")


async def test_opencode_is_stopped_when_its_streams_keep_breaking(playing):
    agent = playing("opencode", opencode_says("A", "unknown") * 5, "exec sleep 300")
    async with open_session() as root:
        with pytest.raises(CommandError, match="cut short by a broken stream"):
            await agent(root, "go")
