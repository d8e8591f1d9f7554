import pytest
import trio

from nursery_guard import Budget, events, open_session, resume_subagent, spawn_subagent
from nursery_guard.agents import AccessError, Agent, Agents, UnknownAgentError, access_of, presets
from tests.helpers import forever, scheduled


async def relay(session, prompt):
    """Start the agent that the prompt names, from a plain subagent in between."""
    if not prompt:
        return ",".join(sorted(access_of(session)))

    async def between(session):
        return await (await AGENTS.start(session, prompt, "")).result()

    return await spawn_subagent(session, between)


AGENTS = Agents(presets(relay, model="p/a"))


def test_the_presets():
    assert {name: (set(agent.access), agent.read_only) for name, agent in AGENTS.items()} == {
        "researcher": ({"network"}, True),
        "explore": ({"read"}, True),
        "coder": ({"read", "write", "shell"}, False),
        "scribe": ({"read", "write"}, False),
    }


async def test_below_the_root_an_agent_starts_only_those_within_its_own_access():
    async with open_session() as root:
        child = await AGENTS.start(root, "coder", "scribe")
        assert (await child.result(), child.name, child.session.model) == (
            "read,write",
            "coder",
            "p/a",
        )
        with pytest.raises(
            AccessError, match=r"lack \(network\). Choose from: explore, coder, scribe\."
        ):
            await (await AGENTS.start(root, "coder", "researcher")).result()


async def test_a_refused_name_is_told_what_would_work_and_starts_nothing():
    async with open_session() as root:
        with pytest.raises(UnknownAgentError, match=r"'codr'.* researcher, explore, coder, scribe"):
            await AGENTS.start(root, "codr", "")
        with pytest.raises(AccessError, match=r"with the task tool.* researcher, explore\.$"):
            await AGENTS.start(root, "scribe", "", read_only=True)
    assert root.statistics().started == 0


async def test_a_result_must_be_text():
    async def mute(session, prompt):
        pass

    async with open_session() as root:
        child = await Agents([Agent("mute", "", mute)]).start(root, "mute", "")
        with pytest.raises(TypeError, match="agent 'mute'"):
            await child.result()


@pytest.mark.parametrize(("access", "error"), [("read", TypeError), ({"root"}, ValueError)])
def test_bad_access_is_refused(access, error):
    with pytest.raises(error, match="access"):
        Agent("a", "", relay, access=access)


async def access_later(session, prompt=""):
    await trio.sleep(1)
    return ",".join(sorted(access_of(session)))


PATIENT = Agents(presets(access_later))


@scheduled
async def test_access_holds_before_the_function_starts_and_after_any_resume():
    async with open_session() as root:
        child = await PATIENT.start(root, "explore", "")
        assert (child.state, access_of(child.session)) == ("queued", {"read"})
        await child.wait()
        assert await resume_subagent(root, child, access_later).result() == "read"


@scheduled
async def test_a_queued_resume_as_another_agent_leaves_the_running_runs_access_alone():
    async with open_session() as root:
        first = await PATIENT.start(root, "explore", "")
        second = await PATIENT.start(root, "scribe", "", resume=first)
        assert [await first.result(), await second.result()] == ["read", "read,write"]


@scheduled
async def test_a_resumed_child_has_no_more_access_than_its_parent_has_now():
    children = []

    async def middle(session, prompt):
        if children:
            return await resume_subagent(session, children[0], access_later).result()
        children.append(await PATIENT.start(session, "coder", ""))
        return await children[0].result()

    async with open_session() as root:
        agents = Agents(presets(middle))
        wide = await agents.start(root, "coder", "")
        narrow = await agents.start(root, "explore", "", resume=wide)
        assert [await wide.result(), await narrow.result()] == ["read,shell,write", "read"]


@pytest.mark.parametrize(("given", "ends_at"), [(None, 10), (4, 4), (900, 10)])
@scheduled(count=1)
async def test_the_shorter_of_an_agents_timeout_and_its_starters_holds(given, ends_at):
    agents = Agents([Agent("slow", "", lambda session, _: forever(session), timeout=10)])
    async with open_session() as root:
        child = await agents.start(root, "slow", "", timeout=given)
        await child.wait()
    assert (child.state, trio.current_time()) == ("timed_out", ends_at)


@scheduled(count=1)
async def test_each_new_subagent_has_a_budget_of_its_own_which_a_resume_keeps():
    async def spend(session, prompt):
        session.charge(tokens=6)
        return str(session.budget.used_up)

    agents = Agents([Agent("a", "", spend, budget=lambda: Budget(tokens=10))])
    async with open_session() as root:
        first, other = [await agents.start(root, "a", "") for _ in range(2)]
        assert [await first.result(), await other.result()] == ["False", "False"]
        assert await (await agents.start(root, "a", "", resume=first)).result() == "True"


def test_a_budget_must_be_a_function_and_a_timeout_a_time():
    with pytest.raises(TypeError, match="budget must be a function"):
        Agent("a", "", relay, budget=Budget(tokens=1))
    with pytest.raises(ValueError, match="timeout"):
        Agent("a", "", relay, timeout=-1)


async def test_an_observer_of_the_admission_sees_the_agents_own_access():
    seen = []

    def observer(event):
        if isinstance(event, events.Admitted):
            seen.append([set(access_of(child.session)) for child in root.children])

    async with open_session(observers=[observer]) as root:
        scribe = await AGENTS.start(root, "scribe", "")
        await scribe.wait()
        await (await AGENTS.start(root, "explore", "", resume=scribe)).wait()
        await spawn_subagent(root, relay, "", name="explore")
    assert seen == [[{"read", "write"}], [{"read"}], [{"read", "write", "shell", "network"}]]
