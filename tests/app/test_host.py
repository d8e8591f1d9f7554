import asyncio
import functools
import json
import re
import signal

import pytest
import trio

from nursery_guard import Budget, Limits, Usage, events
from nursery_guard.config import AgentConfig, Config, ConfigError, ModelConfig, Price
from nursery_guard.host import open_host
from nursery_guard.notices import inbox_of, send
from nursery_guard.quota import Rate
from nursery_guard.store import find_stores
from nursery_guard.testing import Call, Hang, HttpError, ScriptedModel, assert_no_leaks
from nursery_guard.tools import Tool
from tests.ctrl_c import interrupt_everywhere
from tests.helpers import PROJECT, of_kind, scheduled


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


def task(prompt, agent, **more):
    return {"description": "d", "prompt": prompt, "subagent_type": agent, **more}


def with_agent(**settings):
    return Config(agents={"a": AgentConfig(**settings)})


async def test_a_model_delegates_to_an_agent_that_reads_the_workspace(tmp_path):
    (tmp_path / "tides.txt").write_text("High at noon.")
    model = ScriptedModel(
        {
            "When": [Call("task", task("Look", "explore")), "At noon.", "You are welcome."],
            "Look": [Call("read_file", {"path": "tides.txt"}), "Noon"],
        }
    )
    config, seen = Config(limits=Limits(depth=2)), []
    async with open_host(
        config, model="m", workspace=".", observers=[seen.append], transport=model
    ) as host:
        assert await host.run("When?") == "At noon."
        assert await host.run("Thanks") == "You are welcome."
    assert "High at noon." in model.requests[2].last
    assert host.root.limits.depth == 2
    assert [event.name for event in of_kind(seen, events.Admitted)] == ["explore"]


async def test_a_coordinator_starts_the_writer_that_it_names_and_the_writer_starts_nothing():
    agents = {
        "lead": AgentConfig(access={"read"}, delegates=("writer",)),
        "writer": AgentConfig(access={"read", "write"}, delegates=()),
    }
    model = ScriptedModel(
        {"Lead": [Call("task", task("Write", "writer")), "Led."], "Write": ["Ok."]}
    )
    async with open_host(Config(agents=agents), model="m", transport=model) as host:
        await host.toolset.call(host.root, "task", task("Lead", "lead"))
    _, writer, lead = model.requests
    assert "Ok." in lead.last
    assert '"task"' not in json.dumps(writer.body.get("tools"))


async def test_the_config_allows_a_file_that_would_be_withheld(tmp_path):
    (tmp_path / ".gitignore").write_text("*.log\n")
    for name in ("a.log", "b.log"):
        (tmp_path / name).write_text("High at noon.")
    config = Config(workspace_allow=("a.log",))
    async with open_host(config, model="m", workspace=".", transport=ScriptedModel([])) as host:
        allowed = await host.toolset.call(host.root, "read_file", {"path": "a.log"})
        withheld = await host.toolset.call(host.root, "read_file", {"path": "b.log"})
    assert ("noon" in allowed.text, "noon" in withheld.text) == (True, False)


@pytest.mark.parametrize("cli", [None, "claude"])
async def test_a_program_gets_only_the_secrets_that_its_env_names(cli, tmp_path, monkeypatch):
    for name in ("WANTED_TOKEN", "OTHER_TOKEN", "ACME_LOGIN"):
        monkeypatch.setenv(name, "made-up")
    script = 'echo "$WANTED_TOKEN,$OTHER_TOKEN,$ACME_LOGIN" >got'
    config = with_agent(command=("sh", "-c", script, "sh"), cli=cli, env=("WANTED_TOKEN",))
    async with open_host(config, api_key_env="ACME_LOGIN") as host:
        await host.toolset.call(host.root, "task", task("Go", "a"))
    assert (tmp_path / "got").read_text() == "made-up,,\n"


@pytest.mark.parametrize("access", ["read", "write", "shell"])
async def test_a_coding_agent_without_write_or_shell_is_run_read_only(access, tmp_path):
    command = ("sh", "-c", 'echo "$@" >given', "sh")
    async with open_host(with_agent(cli="codex", command=command, access={access})) as host:
        await host.toolset.call(host.root, "task", task("Go", "a"))
    assert ("read-only" in (tmp_path / "given").read_text()) == (access == "read")


async def look_up(session):
    """Look something up."""
    return "found"


@pytest.mark.parametrize(
    ("tools", "agents"), [([], ["general"]), ([Tool(look_up, access={"network"})], ["researcher"])]
)
async def test_without_a_workspace_no_file_is_read_and_the_agents_fit_the_tools(tools, agents):
    model = ScriptedModel(["Fine."])
    async with open_host(model="m", tools=tools, transport=model) as host:
        await host.run("Go")
    assert list(host.toolset.agents) == agents
    offered = model.requests[0].tools
    assert ("read_file" in offered, "look_up" in offered) == (False, bool(tools))


async def test_the_same_id_finds_its_delegations_again():
    delegate = Call("delegate", {"prompt": "Dig", "agent": "general"})
    model = ScriptedModel(lambda request: delegate if request.last == "Go" else "Done.")
    for prompt in ("Go", "And now?"):
        async with open_host(model="m", store="store", id="monday", transport=model) as host:
            await host.run(prompt)
    (record,) = find_stores("store")[0].list().delegations
    assert record.id in model.requests[-1].messages[0]["content"]


@scheduled(count=1)
async def test_an_agents_timeout_ends_its_run():
    model = ScriptedModel([Hang("half")])
    async with open_host(with_agent(model="m", timeout=7), transport=model) as host:
        start = trio.current_time()
        result = await host.toolset.call(host.root, "task", task("Dig", "a"))
        assert (result.is_error, trio.current_time() - start) == (True, 7)


@scheduled(count=1)
async def test_each_agent_has_its_own_params_fallbacks_and_turns():
    def script(request):
        if request.body["model"] == "down":
            return HttpError(404)
        if request.prompt == "Go":
            return Call("task", task("Dig", "a")) if request.last == "Go" else "Done."
        return Call("delegation_list")

    agent = AgentConfig(model="down", params={"seed": 7}, fallback_models=("m",), max_turns=2)
    config = Config(agents={"a": agent}, models={"m": ModelConfig(params={"seed": 1, "top_p": 1})})
    model = ScriptedModel(script)
    async with open_host(config, model="m", transport=model) as host:
        await host.run("Go")
    sent = [(r.body["model"], r.body["seed"], r.body.get("top_p")) for r in model.requests]
    assert sent == [("m", 1, 1), ("down", 7, None), *[("m", 7, 1)] * 3, ("m", 1, 1)]


@scheduled(count=1)
async def test_the_configs_rates_bind_the_root_and_its_agents_together():
    times = []

    def script(request):
        times.append(trio.current_time())
        return Call("task", task("Dig", "general")) if request.last == "Go" else "Done."

    config = Config(rates={"acme": Rate(requests_per_minute=6)})
    async with open_host(config, model="acme/m", transport=ScriptedModel(script)) as host:
        await host.run("Go")
    assert [time - times[0] for time in times] == pytest.approx([0, 10, 20], abs=1)


async def test_each_subagent_gets_a_budget_of_its_own():
    seen = []

    async def look(session):
        """Note the budget."""
        seen.append(session.budget)
        return "ok"

    model = ScriptedModel([Call("look"), "Done."] * 2)
    config = with_agent(model="gpt-4o", budget=Budget(usd=2))
    async with open_host(config, tools=[Tool(look, access=())], transport=model) as host:
        for _ in range(2):
            await host.toolset.call(host.root, "task", task("Dig", "a"))
    assert [budget.usd for budget in seen] == [2, 2]
    assert seen[0] is not seen[1]


async def test_a_coding_agent_gets_its_arguments_instructions_folder_and_price(tmp_path):
    (tmp_path / "project").mkdir()
    stream = PROJECT / "tests/programs/commands/streams/codex-first.jsonl"
    agent = AgentConfig(
        cli="codex",
        command=("sh", "-c", 'echo "$@" >given; cat >>given; cat "$0"', str(stream)),
        args=("--sandbox", "read-only"),
        instructions="Be brief.",
        model="acme/m",
    )
    config = Config(agents={"a": agent}, prices={"acme/m": Price(1, 4, 0.5)})
    async with open_host(config, workspace="project") as host:
        result = await host.toolset.call(host.root, "task", task("When?", "a"))
    assert "High tide is at noon." in result.text
    given = (tmp_path / "project/given").read_text()
    assert re.search(r"--sandbox read-only.*Be brief\..*When\?", given, re.DOTALL)
    assert host.root.statistics().subtree == Usage(0.0021, 2100)


@pytest.mark.parametrize("cli", [None, "codex"])
async def test_a_program_takes_no_message_even_before_it_starts(cli):
    async with open_host(with_agent(command=("true",), cli=cli)) as host:
        host.root.capacity.resize(total=1)
        async with host.root.capacity.permit("other"):
            started = await host.toolset.call(host.root, "task", task("Go", "a", background=True))
            message = {"task_id": started.task_id, "message": "Hurry"}
            result = await host.toolset.call(host.root, "task_send", message)
            assert (result.is_error, "takes no message" in result.text) == (True, True)
            await host.toolset.call(host.root, "task_stop", {"task_id": started.task_id})


async def test_a_host_of_commands_has_no_file_tools_and_cannot_run_a_prompt():
    async with open_host(with_agent(command=("true",)), workspace=".") as host:
        assert "read_file" not in json.dumps(host.toolset.schemas(host.root))
        with pytest.raises(ValueError, match="no model of its own"):
            await host.run("Go")


@pytest.mark.parametrize(
    ("config", "said"),
    [(Config(), "no agents"), (with_agent(), "'a' has no command, cli or model")],
)
def test_nothing_to_run_on_is_refused_before_anything_opens(config, said):
    with pytest.raises(ConfigError, match=said):
        open_host(config)


async def ask():
    async with open_host(model="m", transport=ScriptedModel(["Fine."])) as host:
        return await host.run("Go"), signal.getsignal(signal.SIGTERM)


async def test_it_works_outside_the_main_thread_and_leaves_signals_alone():
    in_a_thread = await trio.to_thread.run_sync(trio.run, ask)
    assert in_a_thread == await ask() == ("Fine.", signal.getsignal(signal.SIGTERM))


def test_ctrl_c_anywhere_closes_the_host_and_leaves_a_whole_plan_or_none():
    plan = (
        (PROJECT / "tests/delegation/plan/plan.md")
        .read_text("utf-8")
        .replace("ref:calm-teal-heron", "me")
    )
    plan = plan.replace("→ `me`", "")
    opening = functools.partial(open_host, model="m", workspace=".", store="store")

    async def scenario(facts):
        calls = [Call("plan_save", {"content": plan}), Call("plan_read"), Call("list_files")]
        async with opening(transport=ScriptedModel([*calls, "Done."])) as host:
            facts["root"] = host.root
            await host.run("Go")
        await trio.sleep(1)  # a Ctrl-C that was held off during the closing arrives here

    def check(facts):
        if "root" in facts:
            assert_no_leaks(facts["root"])

    assert interrupt_everywhere(scenario, check, every=300) > 5
    assert {store.read_plan() for store in find_stores("store")} == {plan}


def test_under_asyncio_it_names_a_way_out_that_works():
    async def main():
        async with open_host(model="acme/small", transport=ScriptedModel(["Hi."])) as host:
            return await host.run("Hello")

    with pytest.raises(RuntimeError, match=r"needs trio.*aio\.enter\(open_host"):
        asyncio.run(main())
    assert asyncio.run(asyncio.to_thread(trio.run, main)) == "Hi."


@scheduled(count=3)
async def test_a_message_that_a_stopped_agent_had_taken_is_there_when_it_is_resumed():
    model = ScriptedModel({"hog": [Hang()], "first": ["Done."]})
    config = Config(agents={"a": AgentConfig()}, rates={"acme": Rate(concurrent=1)})
    async with open_host(config, model="acme/small", transport=model) as host:
        call = functools.partial(host.toolset.call, host.root)
        hog = await call("task", task("hog", "a", background=True))
        await trio.sleep(1)
        first = await host.toolset.agents.start(host.root, "a", "first")
        send(first, "Be brief.")
        await trio.sleep(1)  # it has taken the message, and waits behind the hog
        first.cancel()
        await first.wait()
        await call("task_stop", {"task_id": hog.task_id})
        assert "undelivered" not in [notice.type for notice in inbox_of(host.root).drain()]
        await (await host.toolset.agents.start(host.root, "a", "Go on", resume=first)).result()
    assert [str(request.messages).count("Be brief.") for request in model.requests] == [0, 1]
