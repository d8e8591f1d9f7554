import attrs
import pytest

from nursery_guard import Usage, events
from nursery_guard.config import Config, Price, Provider
from nursery_guard.testing import Cut, HttpError, Reply, ScriptedModel
from tests.helpers import of_kind
from tests.models.loop import answer, chunk, in_turn, tree

PRICED = Config(prices={"acme/big": Price(10_000, 100_000, cached_input=1_000)})
PLAIN = {"prompt_tokens": 100, "completion_tokens": 20}


async def charged_for(usage):
    transport = in_turn([chunk("stop", content="fine"), {"usage": usage}])
    async with tree(transport, config=PRICED) as (root, loop):
        done = await loop.complete(root, "Lead")
    assert (done.text, done.usage) == ("fine", root.statistics().own)
    return done.usage


@pytest.mark.parametrize(
    ("more", "usd", "tokens"),
    [
        ({}, 3, 120),
        ({"total_tokens": 200}, 11, 200),
        ({"total_tokens": 200, "completion_tokens": None}, 11, 200),
        ({"completion_tokens_details": {"reasoning_tokens": 80}}, 11, 200),
        ({"completion_tokens_details": {"reasoning_tokens": 15}, "total_tokens": 120}, 3, 120),
        ({"prompt_tokens_details": {"cached_tokens": 50}}, 2.55, 120),
        ({"prompt_cache_hit_tokens": 50, "prompt_tokens_details": None}, 2.55, 120),
        ({"prompt_cache_hit_tokens": 5000}, 2.1, 120),
        ({"cost": 0.75}, 0.75, 120),
        ({"cost": 0}, 0, 120),
        ({"cost_in_usd_ticks": 5 * 10**9}, 0.5, 120),
        (
            {"cost": 0.25, "is_byok": True, "cost_details": {"upstream_inference_cost": 1}},
            1.25,
            120,
        ),
        *(({"cost": absurd}, 3, 120) for absurd in (float("nan"), -1, 10**400, "free", True)),
        ({"total_tokens": 10**400}, 3, 120),
    ],
)
async def test_all_that_is_reported_is_charged(more, usd, tokens):
    assert await charged_for(PLAIN | more) == Usage(usd, tokens)


@pytest.mark.parametrize("absurd", [10**400, -5, float("inf"), "many", [], None])
async def test_an_absurd_report_gives_way_to_the_estimate(absurd):
    assert await charged_for(PLAIN | {"prompt_tokens": absurd}) == await charged_for("nonsense")


async def test_every_attempt_is_an_event(autojump_clock):
    steps = [HttpError(429, retry_after=7), Cut("Half"), Reply("ok", delay=2, usage=(100, 20))]
    seen = []
    await answer(ScriptedModel(steps), config=PRICED, observers=[seen.append])
    limited, cut, whole = requested = of_kind(seen, events.Requested)
    assert [(each.attempt, each.status) for each in requested] == [(1, 429), (2, 200), (3, 200)]
    assert (limited.usd, limited.error) == (0, "HTTP 429: a scripted error")
    assert (cut.waited, cut.error) == (7, "the stream ended before the answer did")
    assert (whole.model, whole.latency, whole.error) == ("acme/big", 2, None)
    assert (whole.input_tokens, whole.cached_tokens, whole.output_tokens) == (100, 0, 20)
    assert [each.usd for each in requested[1:]] == [e.usd for e in of_kind(seen, events.Charged)]


async def test_an_attempt_whose_transport_raises_is_an_event_too():
    seen = []
    with pytest.raises(ZeroDivisionError):
        await answer(ScriptedModel(lambda request: 1 / 0), observers=[seen.append])
    (requested,) = of_kind(seen, events.Requested)
    assert (requested.status, requested.error) == (None, "ZeroDivisionError: division by zero")


@pytest.mark.parametrize(("model", "provider"), [("acme/big", "acme"), ("Qwen/Qwen3-8B", None)])
async def test_a_provider_is_named_only_if_it_is_known(model, provider):
    seen, config = [], attrs.evolve(PRICED, providers={"acme": Provider()})
    await answer(in_turn(), model=model, config=config, observers=[seen.append])
    assert of_kind(seen, events.Requested)[0].provider == provider
