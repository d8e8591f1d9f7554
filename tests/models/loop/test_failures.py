import json
import pickle
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
import trio

from nursery_guard import Capacity, SubagentTimeoutError, spawn_subagent, start_subagent
from nursery_guard._metering.provider_failures import Failure, FailureKind
from nursery_guard.config import Config
from nursery_guard.loop import ProviderError
from nursery_guard.testing import Call, Cut, Hang, HttpError, Reply, ScriptedModel
from tests.helpers import scheduled
from tests.models.loop import answer, in_turn, task, tree


@pytest.mark.parametrize(
    ("step", "attempts", "seconds", "status"),
    [
        (HttpError(429), 8, 63.5, 429),
        (HttpError(500), 5, 7.5, 500),
        (HttpError(408), 5, 7.5, 408),
        (HttpError(503, retry_after=10), 5, 40, 503),
        (HttpError(409), 5, 7.5, 409),
        (HttpError(402, retry_after=1), 5, 4, 402),
        (HttpError(402), 1, 0, 402),
        (HttpError(429, "Request too large for big: Limit 30000, Requested 45000"), 1, 0, 429),
        (HttpError(429, retry_after=86400), 1, 0, 429),
        (HttpError(503, retry_after="Fri, 31 Dec 9999 23:59:59 GMT"), 1, 0, 503),
        (HttpError(503, retry_after="Fri Dec 31 23:59:59 9999"), 1, 0, 503),
        (HttpError(429, "Insufficient balance. Please recharge."), 1, 0, 429),
        (HttpError(400), 1, 0, 400),
        (HttpError(401), 1, 0, 401),
        (Cut("Half"), 5, 7.5, None),
        (Hang(), 2, 1200.5, None),
    ],
)
async def test_retries_are_bounded(step, attempts, seconds, status, autojump_clock):
    model = ScriptedModel(lambda request: step)
    with pytest.raises(ProviderError, match=r"^acme/big failed") as caught:
        await answer(model)
    assert (len(model.requests), trio.current_time()) == (attempts, seconds)
    assert caught.value.status == status


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("7", 7),
        ("1.5", 1.5),
        ("120", 120),
        ("inf", 0.5),
        ("nan", 0.5),
        ("-3", 0.5),
        ("soon", 0.5),
        ("Sun, 06 Nov 1994 08:49:37 GMT", 0.5),
    ],
)
async def test_retry_after_is_honoured_within_bounds(header, seconds, autojump_clock):
    await answer(ScriptedModel([HttpError(429, retry_after=header), "ok"]))
    assert trio.current_time() == seconds


async def test_retry_after_may_be_a_date(autojump_clock):
    date = format_datetime(datetime.now(UTC) + timedelta(seconds=100), usegmt=True)
    await answer(ScriptedModel([HttpError(429, retry_after=date), "ok"]))
    assert 50 < trio.current_time() <= 100


@pytest.mark.parametrize("capacity", [lambda: None, Capacity])
@scheduled
async def test_a_429_pauses_its_provider_for_everyone_and_is_not_silence(capacity):
    times = {}

    def script(request):
        first = request.prompt not in times
        times.setdefault(request.prompt, []).append(trio.current_time())
        if request.prompt == "limited":
            return HttpError(429, retry_after=30) if first else "ok"
        return Call("nap", {"seconds": 1}) if first else "ok"

    async with tree(ScriptedModel(script), capacity=capacity(), stale_after=5) as (root, loop):
        start_subagent(root, loop.run, "sibling", model="acme/small")
        start_subagent(root, loop.run, "outsider", model="other/small")
        await trio.sleep(0.5)
        start_subagent(root, loop.run, "limited", model="acme/big")
        await trio.sleep(0.5)
        await loop.run(root, "root")
    assert (times["limited"][0], times["sibling"][0], times["outsider"]) == (0.5, 0, [0, 1])
    resumed = sorted([times["limited"][1], times["sibling"][1], times["root"][0]])
    assert 30.5 == resumed[0] < resumed[1] < resumed[2] < 32


@pytest.mark.parametrize("status", [429, 503])
@scheduled
async def test_a_delay_holds_no_permit(status):
    model = ScriptedModel({"A": [HttpError(status, retry_after=30), "a"], "B": ["b"]})
    async with tree(model, capacity=Capacity(total=1)) as (root, loop):
        start_subagent(root, loop.run, "A", model="acme/small")
        await spawn_subagent(root, loop.run, "B", model="other/small")
        assert trio.current_time() == 0


async def test_a_model_that_is_named_by_a_path_survives_a_429(autojump_clock):
    assert await answer(ScriptedModel([HttpError(429), "ok"]), model="/models/small.gguf") == "ok"


async def test_a_cut_stream_is_asked_for_again_and_its_calls_never_run(autojump_clock):
    model = ScriptedModel([Cut("Half", [task("Never")]), "Whole"])
    assert await answer(model) == "Whole"
    assert model.requests[0].body == model.requests[1].body


async def test_the_last_cut_text_is_the_partial_work(autojump_clock):
    model = ScriptedModel([Reply("One.", [Call("nap")]), Cut("Tw"), Cut("Two"), HttpError(400)])
    with pytest.raises(ProviderError) as caught:
        await answer(model)
    assert caught.value.partial == "One.\n\nTwo"


@pytest.mark.parametrize(("step", "seconds"), [(Hang(), 30), (Hang("so"), 5)])
async def test_the_configs_clocks_end_a_hang_on_the_root(step, seconds, autojump_clock):
    with pytest.raises(ProviderError, match=f"sent nothing for {seconds} s"):
        await answer(ScriptedModel([step] * 2), config=Config(stale_after=5, first_heartbeat=30))
    assert trio.current_time() == 2 * seconds + 0.5


@scheduled
async def test_a_subagent_that_hangs_is_ended_by_its_own_clock():
    model, config = ScriptedModel([Hang("so far"), "ok"]), Config(stale_after=5)
    async with tree(model, config=config, stale_after=5) as (root, loop):
        with pytest.raises(SubagentTimeoutError) as caught:
            await spawn_subagent(root, loop.run, "Go")
    assert (caught.value.partial, len(model.requests)) == ("so far", 1)


async def test_each_kind_of_failure_has_its_own_count(autojump_clock):
    steps = [*[HttpError(429)] * 7, *[HttpError(500)] * 4, *[Cut()] * 4, Hang(), "ok"]
    assert await answer(ScriptedModel(steps)) == "ok"


UPSTREAM = json.dumps({"error": {"message": "no such deployment", "code": "DeploymentNotFound"}})
FORBIDDEN = {"type": "extra_forbidden", "loc": ["body", "store"], "msg": "Not permitted"}


@pytest.mark.parametrize(
    ("error", "words", "code"),
    [
        ({"code": "bad_value", "type": "invalid", "message": "no"}, "bad_value: no", "bad_value"),
        ({"code": 1210, "message": "no"}, "1210: no", "1210"),
        (
            {"message": "Upstream failed" * 50, "metadata": {"raw": UPSTREAM}},
            "no such deployment (reported as: Upstream failed",
            "DeploymentNotFound",
        ),
        ({"message": {"detail": [FORBIDDEN]}}, "Not permitted: body.store", "extra_forbidden"),
        ({"error": '[{"error": {"code": 400, "message": "in a list"}}]'}, "400: in a list", None),
        ({"error": '{"odd": "shape"}'}, '{"odd": "shape"}', None),
        ({"message": "[" * 100_000}, "[[[", None),
    ],
)
async def test_an_error_keeps_the_servers_code_and_innermost_cause(error, words, code):
    with pytest.raises(ProviderError) as caught:
        await answer(in_turn([{"error": {"http_status": 400, **error}}]))
    copy = pickle.loads(pickle.dumps(caught.value))
    assert words in str(copy)
    assert (copy.status, copy.code) == (400, code)


def said(message, **fields):
    return json.dumps({"error": {"message": message, **fields}})


RETRY_INFO = [{"@type": "QuotaFailure"}, {"@type": "RetryInfo", "retryDelay": "3.5s"}]
PER_MINUTE = said("You exceeded your current quota, check your billing", details=RETRY_INFO)


@pytest.mark.parametrize(
    ("status", "body", "kind", "seconds"),
    [
        (503, said("Throttled: too many tokens, wait"), "RATE_LIMIT", None),
        (400, said("Too many tokens", code="ThrottlingException"), "RATE_LIMIT", None),
        (429, said("Rate limit reached. Reduce the length of prompts"), "RATE_LIMIT", None),
        (400, said("Too many tokens"), "OVERFLOW", None),
        (413, said("Request too large: 6000 tokens per minute"), "OVERFLOW", None),
        (429, said("Insufficient balance", code="1113"), "UNAVAILABLE", None),
        (429, said("Suspended", type="exceeded_current_quota_error"), "UNAVAILABLE", None),
        (429, said("Your team has used all available credits"), "UNAVAILABLE", None),
        (400, said("Your credit balance is too low"), "UNAVAILABLE", None),
        (403, said("Your input was flagged"), "REFUSED", None),
        (403, "<html>Blocked by a firewall</html>", "REFUSED", None),
        (503, said("The content filter is down"), "SERVER", None),
        (429, PER_MINUTE, "RATE_LIMIT", 3.5),
        (429, f"[{PER_MINUTE}]", "RATE_LIMIT", 3.5),
        (429, said("Upstream failed", metadata={"raw": PER_MINUTE}), "RATE_LIMIT", 3.5),
        (429, said("Slow down", retry_after=4), "RATE_LIMIT", 4),
        (429, said("Please try again in 250ms."), "RATE_LIMIT", 0.25),
        (429, said("Please try again in 1m2.5s. See"), "RATE_LIMIT", 62.5),
        (429, said("Please retry after 6 seconds."), "RATE_LIMIT", 6),
        (429, said("Please try again in 2 hours."), "UNAVAILABLE", 7200),
        (400, said("Mend it, and try again in 5 seconds."), "REFUSED", None),
    ],
)
def test_a_response_gives_its_kind_and_its_delay(status, body, kind, seconds):
    failure = Failure.of_response(status, {}, body)
    assert (failure.kind.name, failure.retry_after) == (kind, seconds)


def test_a_delay_in_a_header_beats_one_in_the_body():
    assert Failure.of_response(429, {"retry-after": "9"}, PER_MINUTE).retry_after == 9


def test_a_flag_in_a_stream_is_no_outage():
    assert Failure.reported({"code": "content_filter"}).kind is FailureKind.REFUSED


async def test_the_loop_waits_for_as_long_as_the_body_says(autojump_clock):
    await answer(ScriptedModel([HttpError(429, "Slow down, and try again in 3s."), "ok"]))
    assert trio.current_time() == 3
