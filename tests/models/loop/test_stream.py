"""Streams as other servers send them, which the scripted model does not."""

import pytest
import trio

from nursery_guard.config import Config
from nursery_guard.loop import ProviderError
from tests.models.loop import answer, chunk, in_turn, piece


def sending(*chunks):
    """A transport that sends these for the prompt, and for tool results an answer."""

    async def transport(body, receive):
        transport.bodies.append(body)
        again = body["messages"][-1]["role"] == "tool"
        for each in [chunk("stop", content="ok")] if again else chunks:
            receive(each)

    transport.bodies = []
    return transport


A, B = '{"word": "a"}', '{"word": "b"}'


@pytest.mark.parametrize(
    "pieces",
    [
        [piece("", "nap", index=0), piece(B, "nap", index=1), piece(A, index=0)],
        [piece(A, "nap", id="1"), piece(B, "nap", id="2")],
        [piece(A, "nap", id="1", index=0), piece(B, "nap", id="2", index=0)],
        [piece(A, "nap", id="1", index=0), piece(B, "nap", id="1", index=1)],
        [
            piece(A[:4], "nap", id="1"),
            piece(A[4:], "nap", id="1"),
            piece({"word": "b"}, "nap", id="2"),
        ],
        [piece(A, "nap", id=""), piece(B, "nap", id="")],
        [piece(A[:4], "nap"), piece(A[4:], "nap"), piece(B[:4], "nap"), piece(B[4:])],
    ],
    ids=[
        "interleaved, no ids",
        "no index",
        "one index",
        "one id",
        "name again, parsed",
        "no index or id",
        "name again, no index or id",
    ],
)
async def test_calls_are_told_apart_however_they_are_labelled(pieces):
    transport = sending(*pieces, chunk("stop"))
    await answer(transport)
    results = transport.bodies[1]["messages"][3:]
    assert [result["content"] for result in results] == ["a", "b"]
    assert len({result["tool_call_id"] for result in results} - {""}) == 2


@pytest.mark.parametrize(
    ("chunks", "attempts", "words"),
    [
        ([chunk("content_filter")], 1, "content filter"),
        ([chunk("content_filter"), chunk("stop")], 1, "content filter"),
        ([chunk("stop"), {"choices": [{"finish_reason": "content_filter"}]}], 1, "content filter"),
        ([chunk("error")], 5, "in the middle"),
        ([{"error": {"message": "overloaded"}}, chunk("stop")], 5, "overloaded"),
        ([{"error": {"code": 429, "type": "insufficient_quota"}}], 1, "insufficient_quota"),
        ([chunk("insufficient_system_resource")], 5, "middle of the answer: insufficient_system"),
        ([{"choices": [{"error": {"code": 502, "message": "gone"}}]}], 5, "HTTP 502: gone"),
        ([{"object": "error", "code": 400, "message": "bad"}], 1, "HTTP 400: bad"),
        ([piece("", index=n, id="x" * 100_000) for n in range(21)], 1, "ran past 2,000,000"),
        ([piece("", mine=["x" * 100_000])] * 21, 1, "ran past 2,000,000"),
        ([chunk("stop", tool_calls=[{"index": n} for n in range(9999)])], 1, "more than 500 calls"),
        ([None, chunk("stop")], 5, "not a chat completion"),
        ([chunk(content=7), chunk("stop")], 5, "not a chat completion"),
        ([chunk(reasoning_content="x" * 100_000)] * 21, 1, "ran past 2,000,000"),
    ],
)
async def test_a_reply_that_is_not_whole_is_no_answer(chunks, attempts, words, autojump_clock):
    transport = sending(chunk(content="Half"), piece(A, "nap"), *chunks)
    with pytest.raises(ProviderError, match=words) as caught:
        await answer(transport)
    assert (len(transport.bodies), caught.value.partial) == (attempts, "Half")


@pytest.mark.parametrize("reason", ["length", "MAX_TOKENS"])
async def test_an_answer_that_the_length_limit_cut_is_not_asked_for_again(reason):
    transport = sending(chunk(reason, content="Half"))
    with pytest.raises(ProviderError, match="limit on length") as caught:
        await answer(transport)
    assert (len(transport.bodies), caught.value.partial) == (1, "Half")


async def test_a_failure_after_the_finish_loses_nothing():
    assert await answer(sending(chunk("stop", content="ok"), {"error": {"message": "cut"}})) == "ok"


async def test_reasoning_is_a_sign_of_life_and_an_empty_chunk_is_not(autojump_clock):
    async def transport(body, receive):
        for second in range(100):
            receive(chunk(reasoning_content="hm") if second <= 20 else chunk(content=""))
            await trio.sleep(1)

    with pytest.raises(ProviderError, match="sent nothing"):
        await answer(transport, config=Config(stale_after=5))
    assert trio.current_time() == 2 * 25 + 0.5


async def test_a_lone_surrogate_is_spelled_out():
    assert await answer(sending(chunk("stop", content="a\ud800"))) == "a\\ud800"


@pytest.mark.parametrize("reason", ["stop", "STOP", "end_turn", "eos", "stop_sequence"])
async def test_each_known_good_finish_is_a_success(reason):
    assert await answer(sending(chunk(reason, content="fine"))) == "fine"


async def test_a_stop_for_calls_that_never_came_is_asked_for_again(autojump_clock):
    assert await answer(in_turn([chunk("tool_calls", content="Let me look.")])) == "ok"


async def test_only_the_first_of_several_choices_is_read():
    second = {"choices": [{"index": 1, "delta": {"content": "other"}}]}
    assert await answer(sending(second, chunk("stop", content="first"))) == "first"


async def test_a_content_filters_annotations_are_no_part_of_the_reply():
    of_the_prompt = {"object": "", "choices": [], "prompt_filter_results": [{}], "usage": None}
    unchecked = {"error": {"code": "content_filter_error"}}
    of_the_text = {"choices": [{"finish_reason": None, "content_filter_results": unchecked}]}
    chunks = of_the_prompt, chunk(content="fine"), of_the_text, chunk("stop"), of_the_text
    assert await answer(sending(*chunks)) == "fine"


NO_OPTIONS = {"error": {"code": 400, "message": "Unknown parameter: 'stream_options'."}}


async def test_a_server_that_refuses_our_stream_options_is_asked_without_them():
    transport = in_turn([NO_OPTIONS], [piece(A, "nap"), chunk("stop")])
    assert await answer(transport) == "ok"
    assert ["stream_options" in body for body in transport.bodies] == [True, False, False]


async def test_the_users_own_stream_options_are_never_dropped():
    with pytest.raises(ProviderError, match="stream_options"):
        await answer(in_turn([NO_OPTIONS]), loop={"params": {"stream_options": {"mine": 1}}})
