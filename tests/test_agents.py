import pytest

from nursery_guard import open_session, spawn_subagent
from nursery_guard.agents import AccessError, Agent, Agents, UnknownAgentError, access_of, presets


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
